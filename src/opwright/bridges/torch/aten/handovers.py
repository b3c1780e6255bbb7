"""Leaves an op to PyTorch, between two of our fused parts."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opwright.bridges.torch.aten import layouts, sizes
from opwright.bridges.torch.aten.fakes import Fakes
from opwright.bridges.torch.aten.float8 import FORMATS, HELD_AS
from opwright.bridges.torch.eager import modes
from opwright.errors import TraceError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.tracing.trace import node_of, source_line, wrap
from opwright.ir.node import next_serial, placeholder
from opwright.ir.sizes import is_symbolic
from opwright.ops.sort import MOST_PICKED
from opwright.runtime.stages import Handover

_TUNED = "PyTorch's kernel is faster"
_ALWAYS_FASTER = "_adaptive_avg_pool3d sort kthvalue median nanmedian _fft_c2c _fft_c2r _fft_r2c"
_FASTER_IN_PYTORCH: dict[str, Callable[..., bool]] = {
    **{f"adaptive_max_pool{n}d": lambda x, lengths: set(lengths) != {1} for n in (2, 3)},
    **{f"grid_sampler_{n}d": lambda x, grid, mode, *_: mode == 2 for n in (2, 3)},
    "topk": lambda x, k, *_: k > MOST_PICKED or not x.is_floating_point(),
    **dict.fromkeys(_ALWAYS_FASTER.split(), lambda *_: True),
}
_SMALLEST_WORTH_A_CUT = 2**14
"""Below this many elements, the calls that a cut adds cost more than any kernel saves."""


def reason_to_leave(func: Any, args: Any, kwargs: Any) -> str | None:
    """Why an op that we could translate is better left to PyTorch."""
    name = func.overloadpacket.__name__
    if kwargs.get("generator") is not None:
        return "it draws from a generator of its own"
    if name == "embedding" and len(args) > 4 and args[4]:
        return "its gradient is sparse"
    is_slower = _FASTER_IN_PYTORCH.get(name)
    if is_slower and args[0].numel() >= _SMALLEST_WORTH_A_CUT and is_slower(*args):
        return _TUNED
    return None


class _Argument:
    def __init__(self, position: int, finish: Callable[[Any], Any], is_written: bool) -> None:
        self.position, self.finish, self.is_written = position, finish, is_written


class _Call:
    """Runs a function on real tensors, as it was called on fakes."""

    def __init__(
        self,
        function: Callable[..., Any],
        given: Any,
        switches: modes.Switches,
        results: Sequence[torch.Tensor],
        returned: Sequence[int],
    ) -> None:
        self._function, self._given, self._switches = function, given, switches
        self._returned = returned
        self._layouts = [(sizes.shape_of(y), tuple(map(sizes.ours, y.stride()))) for y in results]

    def with_sizes(self, change: Callable[[Any], Any]) -> "_Call":
        def changed(x: Any) -> Any:
            return change(x.terms) if is_symbolic(x) else x

        twin = copy.copy(self)
        twin._given, twin._layouts = map_leaves(changed, (self._given, self._layouts))
        return twin

    def __call__(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        written = []

        def real(x: Any) -> Any:
            if type(x) is torch.device and arrays:
                # Fakes for the tensors of any other device are on the CPU.
                return next((y.device for y in arrays if not (y.is_cpu or y.is_cuda)), x)
            if type(x) is not _Argument:
                return x
            tensor = x.finish(arrays[x.position])
            if x.is_written:
                written.append(tensor := tensor.clone())
            return tensor

        wanted = self._switches
        switches = wanted._replace(grad=wanted.grad and torch.is_grad_enabled())
        with modes.restored(switches):
            args, kwargs = map_leaves(real, self._given)
            returned = self._function(*args, **kwargs)
            found = [returned] if isinstance(returned, torch.Tensor) else tree_leaves(returned)
            results = [*(found[n] for n in self._returned), *written]
            if [x.shape for x in written] != [x for x, _ in self._layouts[len(self._returned) :]]:
                raise TraceError(
                    f"{self._function} has resized a tensor that it writes to. Call it from code "
                    "that is decorated with torch.compiler.disable."
                )
            laid_out = map(_laid_out, results, self._layouts)
            return [y.float() if y.dtype in FORMATS else y for y in laid_out]


def _laid_out(y: torch.Tensor | None, layout: tuple[Any, tuple[int, ...]]) -> Any:
    """A fake may promise other strides than the kernel gives, and views of it rely on them."""
    shape, strides = layout
    if y is None or y.shape != shape:  # Such as a workspace, which only a backward op reads.
        return torch.empty(0) if y is None else y
    if (
        y.stride() == strides
        or 0 in strides
        or (y.is_contiguous() and _is_contiguous(shape, strides))
    ):
        return y
    return torch.empty_strided(shape, strides, dtype=y.dtype, device=y.device).copy_(y)


def _is_contiguous(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return bool(torch.empty_strided(shape, strides, device="meta").is_contiguous())


def hand_over(
    fakes: Fakes,
    name: str,
    reason: str,
    function: Callable[..., Any],
    given: tuple[Any, Any],
    result: Any,
    switches: modes.Switches,
    written: Sequence[torch.Tensor] = (),
) -> list[tuple[torch.Tensor, Tensor]]:
    """`function` gave `result` for the fakes in `given`. Returns its new fakes, each with ours."""
    inputs = []
    changed = {id(x) for x in written}

    def argument(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return sizes.ours(x)
        leaving = layouts.for_handover(fakes, fakes.for_real(x))
        inputs.append(node_of(leaving.ours))
        return _Argument(len(inputs) - 1, leaving.finisher(), id(x) in changed)

    with fakes.in_trace(True):
        template = map_leaves(argument, given)
        found = tree_leaves(result)
        returned = [
            n for n, y in enumerate(found) if isinstance(y, torch.Tensor) and id(y) not in changed
        ]
        targets = [x for x in leaves(given) if id(x) in changed]
        results = [*(found[n] for n in returned), *targets]
        serial, origin = next_serial(), source_line()
        outputs = [placeholder(sizes.shape_of(y), HELD_AS[y.dtype]) for y in results]
        action = _Call(function, template, switches, results, returned)
        fakes.trace.handovers.append(
            Handover(name, reason, origin, action, inputs, outputs, serial)
        )
        ours = list(map(wrap, outputs))
    with fakes.in_trace(switches.grad):
        for target, value in zip(targets, ours[len(returned) :], strict=True):
            fakes.ours(target).copy_(value)
    return list(zip(results, ours[: len(returned)], strict=False))
