"""The search's blueprints in PyTorch, with its own fused ops and optimizer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_OWN_WEIGHTS = ("running_mean", "running_var", "weight", "bias", "a", "b", "w", "u", "table")
_SIZES = {"out_features", "out_channels", "rank", "num_embeddings", "embedding_dim"}


def _rotary(x: Tensor, positions: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    angles = positions[:, None] * 10000.0 ** (torch.arange(a.shape[-1]) / -a.shape[-1])
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _top_k(x: Tensor, k: int) -> Tensor:
    # `topk` breaks ties in no stated order. The ties here are a ReLU's zeros, so none matters.
    kept, places = x.topk(k)
    return torch.full_like(x, -math.inf).scatter(-1, places, kept)


def _dynamic_conv(x: Tensor, filters: Tensor) -> Tensor:
    taps, length = filters.shape[-1], x.shape[1]
    padded = functional.pad(x, (0, 0, taps - 1, 0))
    y = padded[:, :length] * filters[..., :1]
    for n in range(1, taps):
        y = y.addcmul(padded[:, n : n + length], filters[..., n : n + 1])
    return y


def _stateful_update(x: Tensor, state: Tensor, w: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    following = torch.rnn_tanh_cell(x.flatten(0, -2), state.flatten(0, -2), w, u)
    return (following.view(state.shape),) * 2


OPS: dict[str, Callable[..., Any]] = {
    "linear": functional.linear,
    "matmul": torch.matmul,
    "add": torch.add,
    "multiply": torch.mul,
    "divide": torch.div,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "swish": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "subtract": torch.sub,
    "reduce_mean": lambda x, axis: x.mean(axis),
    "reduce_max": lambda x, axis: x.amax(axis),
    "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.permute(axes),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "split": lambda x, sections, axis: x.chunk(sections, axis),
    "getitem": lambda x, index: x[tuple(slice(*part) for part in index)],
    "pad": lambda x, pad_width: functional.pad(x, [n for pair in pad_width[::-1] for n in pair]),
    "embedding": functional.embedding,
    "convolution_1d": lambda *arrays, kernel_size: functional.conv1d(*arrays),
    "conv2d": lambda *arrays, kernel_size, **options: functional.conv2d(*arrays, **options),
    "max_pool2d": functional.max_pool2d,
    "avg_pool2d": functional.avg_pool2d,
    "batch_norm": lambda *arrays: functional.batch_norm(*arrays, training=True),
    "softmax": lambda x: x.softmax(-1),
    "arange": lambda start: torch.arange(start),
    "zeros": lambda shape: torch.zeros(shape),
    "rotary_pos_embedding": _rotary,
    "fused_add_norm": lambda x, y, w, b: functional.layer_norm(x + y, w.shape, w, b),
    "low_rank_matmul": lambda x, a, b: x + x @ a @ b,
    "top_k": _top_k,
    "group_norm": lambda x, w, b, num_groups: functional.group_norm(x, num_groups, w, b),
    "stateful_update": _stateful_update,
    "dynamic_conv": _dynamic_conv,
    "gate_by_metric": lambda a, b, metric, threshold: torch.where(metric > threshold, a, b),
    "fourier_transform": lambda x, axis: torch.fft.fft(x, dim=axis),
    "ifft": lambda x, axis: torch.fft.ifft(x, dim=axis),
    "real": torch.real,
}


class Network:
    """The nodes must be in order. A probe measures only the variance, which is all that is read."""

    def __init__(self, document: dict[str, Any], weights: dict[str, Any]) -> None:
        self.arrays = {
            name: torch.tensor(x, requires_grad=".running_" not in name)
            for name, x in weights.items()
        }
        self.weights = {name: x for name, x in self.arrays.items() if x.requires_grad}
        self.variances = {
            node["options"]["name"]: torch.zeros(())
            for node in document["nodes"]
            if node["op"] == "telemetry_probe"
        }
        self.steps = self._steps(document["nodes"])
        (self.input,), (self.output,) = document["inputs"], document["outputs"]

    def _steps(self, nodes: list[dict[str, Any]]) -> list[Any]:
        ops = OPS | {"telemetry_probe": self._probe, "telemetry_metric": self._metric}
        steps = []
        for node in nodes:
            own = [name for x in _OWN_WEIGHTS if (name := f"{node['id']}.{x}") in self.arrays]
            options = {key: x for key, x in node["options"].items() if key not in _SIZES}
            if body := node.get("body"):
                options = {"body": body, "steps": self._steps(body["nodes"])}
            steps.append((node["id"], ops.get(node["op"]), node["inputs"] + own, options))
        return steps

    def _probe(self, x: Tensor, name: str) -> Tensor:
        self.variances[name] = x.detach().var(correction=0)
        return x

    def _metric(self, name: str, field: str) -> Tensor:
        return self.variances[name]

    def scores(self, x: Tensor) -> Tensor:
        return self._run(self.steps, {self.input: x, **self.arrays})[self.output]

    def _run(self, steps: list[Any], values: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, op, inputs, options in steps:
            if "shape" in options:
                batch = len(values[self.input])
                options = {"shape": [batch if n == "batch" else n for n in options["shape"]]}
            if "body" in options:
                result = self._scan(values, **options)
            else:
                result = op(*[values[y] if isinstance(y, str) else y for y in inputs], **options)
            if isinstance(result, tuple):
                values.update({f"{name}.{n}": y for n, y in enumerate(result)})
            else:
                values[name] = result
        return values

    def _scan(self, values: dict[str, Tensor], body: Any, steps: list[Any]) -> tuple[Tensor, ...]:
        (rows,), (output,), stacked = body["slices"], body["outputs"], []
        carries = {x["id"]: values[x["start"]] for x in body["carries"]}
        for row in values[rows["of"]].unbind(1):
            found = self._run(steps, {**values, **carries, rows["id"]: row})
            carries = {x["id"]: found[x["next"]] for x in body["carries"]}
            stacked.append(found[output])
        return (*carries.values(), torch.stack(stacked, 1))

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.scores(x), labels)


def trainee(
    document: dict[str, Any], weights: dict[str, Any], rate: float, *, compiled: bool
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Its training step and its scores, both for NumPy arrays."""
    network = Network(document, weights)
    optimizer = torch.optim.Adam(network.weights.values(), rate, fused=True)
    loss_of = network.loss
    if compiled:
        # Or else every candidate would count as a recompilation of the first, up to a limit.
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, fullgraph=True, dynamic=False)

    def step(images: Any, labels: Any) -> Tensor:
        loss = loss_of(torch.from_numpy(images), torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def scores(images: Any) -> Any:
        # One call would never repay its compilation.
        return network.scores(torch.from_numpy(images)).numpy()

    return step, scores
