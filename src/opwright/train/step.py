"""One optimizer step, and one pass of validation."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright import data, distributed, nn, optim
from opwright.errors import ArgumentError

Measure = Callable[[Any, Any], Any]
"""Takes a model's outputs, and the targets."""


class Batch(NamedTuple):
    """This process's items, how many of them are real, and how many all processes have."""

    arrays: Sequence[Any]
    own: int
    total: int


def batches_of(loader: data.DataLoader) -> Iterator[Batch]:
    copies = 1 if loader.shard else distributed.get_world_size()
    for arrays in loader:
        if not isinstance(arrays, tuple | list) or len(arrays) < 2:
            raise ArgumentError("A Trainer needs items that are the model's inputs, then a target.")
        yield Batch(arrays, loader.counts.own, copies * loader.counts.total)


class Steps:
    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        loss: Measure,
        metrics: Mapping[str, Measure],
        max_grad_norm: float | None,
        precision: Any,
        jit: bool,
    ) -> None:
        self.model, self.optimizer, self._loss = model, optimizer, loss
        self._metrics, self._max_grad_norm, self._precision = metrics, max_grad_norm, precision
        self.scaler = ow.GradScaler(enabled=precision == ow.float16)
        compiled: Callable[[Any], Any] = ow.jit if jit else lambda function: function
        self._compiled_backward = compiled(self._backward)
        self._compiled_update = compiled(self._update)
        self._compiled_both = compiled(self._backward_and_update)
        self._compiled_score = compiled(self._score)

    def take(self, batches: list[Batch]) -> float:
        """Steps as if all processes' batches were one. Returns our part of that one's loss."""
        processes, items = distributed.get_world_size(), sum(batch.total for batch in batches)
        loss = 0.0
        for batch in batches:
            # In one process, the last backward pass and the update are a single program.
            is_all = processes == 1 and batch is batches[-1]
            run = self._compiled_both if is_all else self._compiled_backward
            loss += (
                float(run(self._placed(batch.arrays), processes * batch.own / items))
                * batch.own
                / items
            )
        if processes > 1:
            distributed.average_gradients(self.parameters())
            distributed.broadcast(self.model.buffers())
            self._compiled_update()
        return loss

    def parameters(self) -> list[ow.Tensor]:
        return [x for group in self.optimizer.param_groups for x in group["params"]]

    def _placed(self, arrays: Sequence[Any]) -> Any:
        device = self.parameters()[0].device
        return arrays if device == "cpu" else _on(device, arrays)

    def _forward(self, arrays: Sequence[Any]) -> tuple[Any, Any]:
        with ow.autocast(dtype=self._precision, enabled=self._precision != ow.float32):
            outputs = self.model(*arrays[:-1])
            loss = self._loss(outputs, arrays[-1])
        if np.shape(loss) != ():
            raise ow.ShapeError(
                f"The loss must be one number, the batch's mean, not {np.shape(loss)}."
            )
        return outputs, loss

    def _backward(self, arrays: Sequence[Any], share: float) -> Any:
        _, loss = self._forward(arrays)
        self.scaler.scale(loss * share).backward()
        return loss

    def _update(self) -> None:
        if self._max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters(), self._max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()
        self.model.zero_grad()

    def _backward_and_update(self, arrays: Sequence[Any], share: float) -> Any:
        loss = self._backward(arrays, share)
        self._update()
        return loss

    @ow.no_grad()
    def _score(self, arrays: Sequence[Any], keeps_outputs: bool) -> tuple[Any, Any]:
        outputs, loss = self._forward(arrays)
        return loss, outputs if keeps_outputs else None

    def evaluate(self, loader: data.DataLoader) -> dict[str, float]:
        # A copy, since the loader may be in the middle of an epoch that has to go on.
        loader = copy.copy(loader)
        loader.load_state_dict(loader.state_dict() | {"epoch": 0, "batches": 0})
        parts, metrics = [], self._metrics
        with _evaluating(self.model):
            for batch in batches_of(loader):
                loss, outputs = self._compiled_score(self._placed(batch.arrays), bool(metrics))
                pair = (outputs, batch.arrays[-1]) if metrics else None
                if batch.own:
                    parts.append((float(loss), batch.own, pair))
        losses, counts, pairs = zip(*chain(*distributed.gather(parts)), strict=True)
        scores = {"loss": math.fsum(np.multiply(losses, counts)) / sum(counts)}
        whole = _joined(pairs, pair)  # An F1 score is not the mean of its batches' scores.
        return scores | {name: float(metric(*whole)) for name, metric in metrics.items()}


def _on(device: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on(device, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(_on(device, part) for part in value)
    return value.to(device) if isinstance(value, ow.Tensor) else value


def _joined(pieces: Sequence[Any], like: Any) -> Any:
    """The batches as one, in the structure of `like`, whose named tuples no message keeps."""
    if like is None:
        return None
    if isinstance(like, Mapping):
        return {key: _joined([x[key] for x in pieces], part) for key, part in like.items()}
    if isinstance(like, tuple | list):
        parts = [_joined([x[n] for x in pieces], part) for n, part in enumerate(like)]
        return getattr(type(like), "_make", type(like))(parts)
    first, *others = arrays = [np.atleast_1d(np.asarray(x)) for x in pieces]
    if shapes := [x.shape for x in others if x.shape[1:] != first.shape[1:]]:
        raise ow.ShapeError(
            "Metrics see the batches joined along their first axis, which cannot be done for the "
            f"shapes {first.shape} and {shapes[0]}. Pad all batches alike."
        )
    return ow.tensor(np.concatenate(arrays))


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
