"""Running a layer on an example without changing it, and comparing what two layers give."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright.frontend.tensor.trees import leaves
from opwright.ir.dtypes import is_inexact
from opwright.networks.random_stream import keeping_the_random_stream
from opwright.nn import Module
from opwright.registry.errors import RegistryError

Arrays: TypeAlias = list[NDArray[Any]]
_LENGTHS = (4, 6, 8)


def made_up(inputs: Mapping[str, Any], lengths: Mapping[str, Sequence[int]]) -> Arrays:
    """Normal floats, and 0 or 1 for whole numbers, which any table of two rows can look up."""
    random, named, found = np.random.default_rng(0), dict[str, int](), []
    for name, spec in inputs.items():
        if spec["shape"] is None or None in spec["shape"]:
            raise RegistryError(f"The input {name!r} needs a number or a name for each length.")
        for axis in (x for x in spec["shape"] if isinstance(x, str) and x not in named):
            choices = np.atleast_1d(lengths.get(axis, _LENGTHS)).tolist()
            named[axis] = choices[(1 + len(named) % 2) % len(choices)]
        shape, dtype = [named.get(x, x) for x in spec["shape"]], np.dtype(spec["dtype"])
        values = random.standard_normal(shape) if is_inexact(dtype) else random.random(shape) < 0.5
        found.append(np.asarray(values, dtype))
    return found


@contextmanager
def _borrowed(module: Module, training: bool) -> Iterator[None]:
    modes = {x: x.training for x in module.modules()}
    buffers = [(x, x.numpy().copy()) for x in module.buffers()]
    with ow.no_grad(), keeping_the_random_stream():
        try:
            module.train(training)
            yield
        finally:
            for x, mode in modes.items():
                x.training = mode
            for buffer, before in buffers:
                if buffer.numpy().tobytes() != before.tobytes():
                    buffer.copy_(ow.tensor(before, device=buffer.device))


def results(module: Module, inputs: Sequence[ow.Tensor]) -> list[ow.Tensor]:
    return [x for x in leaves(module(*inputs)) if isinstance(x, ow.Tensor)]


def outputs(module: Module, example: Arrays, *, training: bool = False, seed: int = 0) -> Arrays:
    device = next((x.device for x in module.state_dict().values()), "cpu")
    with _borrowed(module, training):
        ow.seed(seed)
        inputs = [ow.tensor(x, device=device) for x in example]
        return [x.numpy().copy() for x in results(module, inputs)]


def identical(first: Arrays, second: Arrays) -> bool:
    return [x.tobytes() for x in first] == [x.tobytes() for x in second]


def disagreement(module: Module, other: Module, example: Arrays) -> str | None:
    """In evaluation, and in training too unless that draws random numbers."""
    narrow = [x.dtype for x in module.parameters()] + [x.dtype for x in example]
    if found := _difference(outputs(module, example), outputs(other, example), narrow):
        return found
    expected, again = (outputs(module, example, training=True, seed=n) for n in (0, 1))
    if identical(expected, again):
        found = _difference(expected, outputs(other, example, training=True), narrow)
    return found and f"{found}, in training mode"


def _epsilon(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


def _difference(expected: Arrays, got: Arrays, dtypes: list[Any]) -> str | None:
    """Fused kernels round differently, so half of the narrowest float's digits must agree."""
    forms = [[f"{x.dtype}{list(x.shape)}" for x in side] for side in (expected, got)]
    if forms[0] != forms[1]:
        return f"it gives {', '.join(forms[1])} for {', '.join(forms[0])}"
    for n, (x, y) in enumerate(zip(expected, got, strict=True)):
        if is_inexact(x.dtype):
            eps = max(_epsilon(t) for t in (x.dtype, *dtypes) if is_inexact(t))
            x, y = (np.asarray(z, complex if z.dtype.kind == "c" else float) for z in (x, y))
            sizes = np.abs(x[np.isfinite(x)])
            allowed = eps**0.5 * sizes.mean() + eps if sizes.size else 0.0
            wrong = ~np.isclose(y, x, eps**0.5, allowed, equal_nan=True)
        else:
            wrong = x != y
        if wrong.any():
            return f"output {n} has {y[wrong].flat[0]:.7g} for {x[wrong].flat[0]:.7g}"
    return None
