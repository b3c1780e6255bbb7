"""One optimizer step, and one pass of validation."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright import data, distributed, nn, optim
from opwright.errors import ArgumentError
from opwright.nn import means
from opwright.signals import uninterrupted
from opwright.train.tally import Tally

Measure = Callable[[Any, Any], Any]
"""Takes a model's outputs, and the targets."""
_Gradients = dict[tuple[int, int], ow.Tensor]
"""By the number of a term in the `Tally`, and that of a parameter."""


class Batch(NamedTuple):
    """This process's items, and how many of them are real."""

    arrays: Sequence[Any]
    own: int


def batches_of(loader: data.DataLoader) -> Iterator[Batch]:
    for arrays in loader:
        if not isinstance(arrays, tuple | list) or len(arrays) < 2:
            raise ArgumentError("A Trainer needs items that are the model's inputs, then a target.")
        yield Batch(arrays, loader.counts.own)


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
        self.tally: Tally | None = None
        """If it is set, each step adds its batches to it."""
        self._jit = jit
        # A resumed run has met other shapes before, and must give the same bits.
        compiled: Callable[[Any], Any] = (
            partial(ow.jit, dynamic=False) if jit else lambda function: function
        )
        self._compiled_step = compiled(self._step)
        self._compiled_backward = compiled(self._backward)
        self._compiled_join = compiled(self._join)
        self._compiled_update = compiled(self._update)
        self._compiled_score = compiled(self._score)

    def take(self, batches: list[Batch]) -> float:
        """Steps as if all processes' batches were one, and returns that one's loss."""
        processes, tally = distributed.get_world_size(), Tally()
        if processes == len(batches) == 1:
            (batch,) = batches
            loss, numbers = self._compiled_step(self._placed(batch.arrays), bool(self.tally))
            if self.tally:
                self.tally.add_batch(batch.own, numbers.tolist())
            return float(loss)
        are_alike = self._jit and _are_alike(batches)
        sums: _Gradients = {}
        for batch in batches:
            arrays = self._placed(batch.arrays)
            sums, numbers = self._compiled_backward(arrays, float(batch.own), sums, are_alike)
            tally.add_batch(batch.own, numbers.tolist())
        tally = Tally.joined(distributed.gather(tally.terms))
        self._compiled_join(sums, [processes * x for x in tally.factors])
        distributed.average_gradients(self.parameters())
        distributed.broadcast(self.model.buffers())
        self._compiled_update()
        if self.tally:
            self.tally.add(tally.terms)
        return tally.loss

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

    def _terms(self, arrays: Sequence[Any]) -> tuple[Any, means.Terms]:
        return means.split(lambda: self._forward(arrays), arrays)

    def _step(self, arrays: Sequence[Any], counts: bool) -> tuple[Any, Any]:
        """A whole step on one batch, which compiles to a single program."""
        terms = self._terms(arrays)[1] if counts else means.Terms(self._forward(arrays)[1], [])
        first, *others = [x for x in (terms.rest, *(x.value for x in terms.means)) if x is not None]
        loss = sum(others, first)
        self.scaler.scale(loss).backward()
        self._update()
        return loss, _numbers(terms) if counts else None

    def _backward(
        self, arrays: Sequence[Any], items: float, sums: _Gradients, are_alike: bool
    ) -> tuple[_Gradients, Any]:
        """Adds the gradient of each term's numerator to `sums`, as its whole count is not known."""
        _, terms = self._terms(arrays)
        parts = {} if terms.rest is None else {0: (terms.rest, items)}
        for n, mean in enumerate(terms.means, 1):
            if are_alike and mean.is_fixed:  # It follows the items, so it needs no pass of its own.
                parts[0] = (parts[0][0] + mean.value if 0 in parts else mean.value), items
            else:
                parts[n] = mean.value, mean.divisor
        tracked = [n for n, (value, _) in parts.items() if value.requires_grad] or list(parts)
        sums = dict(sums)
        for n in tracked:
            value, divisor = parts[n]
            self.scaler.scale(value).backward(retain_graph=n != tracked[-1])
            with ow.no_grad():
                for m, weight in enumerate(self.parameters()):
                    if weight.grad is not None:
                        sums[n, m] = _added(sums.get((n, m)), weight.grad, divisor, items)
            self.clear_gradients()
        return sums, _numbers(terms)

    @ow.no_grad()
    def _join(self, sums: _Gradients, factors: list[float]) -> None:
        gradients: dict[int, ow.Tensor] = {}
        for (n, m), total in sums.items():
            part = total * (factors[n] if n < len(factors) else 0.0)  # Only a filler had this term.
            gradients[m] = gradients[m] + part if m in gradients else part
        for m, weight in enumerate(self.parameters()):
            weight.grad = gradients[m].astype(weight.dtype) if m in gradients else None

    @uninterrupted()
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

    @ow.no_grad()
    def _score(self, arrays: Sequence[Any], keeps_outputs: bool) -> tuple[Any, Any]:
        outputs, terms = self._terms(arrays)
        return _numbers(terms), outputs if keeps_outputs else None

    def evaluate(self, loader: data.DataLoader) -> dict[str, float]:
        # A copy, since the loader may be in the middle of an epoch that has to go on.
        loader = copy.copy(loader)
        loader.load_state_dict(loader.state_dict() | {"epoch": 0, "batches": 0})
        tally, pairs, metrics = Tally(), [], self._metrics
        with _evaluating(self.model):
            for batch in batches_of(loader):
                numbers, outputs = self._compiled_score(self._placed(batch.arrays), bool(metrics))
                pair = (outputs, batch.arrays[-1]) if metrics else None
                tally.add_batch(batch.own, numbers.tolist())
                pairs.append(pair if batch.own else None)
        terms, each = zip(*distributed.gather((tally.terms, pairs)), strict=True)
        # An F1 score is not the mean of its batches' scores.
        whole = _joined([x for x in chain(*zip(*each, strict=True)) if x], pair)
        scores = {name: float(metric(*whole)) for name, metric in metrics.items()}
        return {"loss": Tally.joined(terms).loss} | scores


@ow.no_grad()
def _numbers(terms: means.Terms) -> Any:
    """What `Tally.add_batch` takes."""
    rest = 0.0 if terms.rest is None else terms.rest
    each = [rest, *(x for mean in terms.means for x in (mean.value, mean.count, mean.divisor))]
    tensors = [x if isinstance(x, ow.Tensor) else np.asarray(float(x)) for x in each]
    return ow.stack([x.astype(ow.float64) for x in tensors])


@ow.primitive
def _added(total: Any, gradient: Any, divisor: Any, items: float) -> Any:
    """A filler and a mean over nothing add 0, even where their gradient is NaN."""
    dtype = gradient.dtype if gradient.dtype.itemsize > 2 else ow.float32
    part = ow.where(
        (items == 0) | (divisor == 0), 0, gradient.astype(dtype) * divisor.astype(dtype)
    )
    return part if total is None else total + part


def _are_alike(batches: list[Batch]) -> bool:
    """Whether the batches of all processes have the same shapes."""
    forms = [[batch.own, *_shapes(batch.arrays)] for batch in batches]
    return all(form == forms[0] for form in chain(*distributed.gather(forms)))


def _shapes(value: Any) -> list[Any]:
    if isinstance(value, Mapping | tuple | list):
        return [*chain(*map(_shapes, value.values() if isinstance(value, Mapping) else value))]
    return [value if isinstance(value, int) else tuple(getattr(value, "shape", ()))]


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
