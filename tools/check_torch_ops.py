"""Holds both doors for PyTorch code against eager, on PyTorch's own `op_db` and `module_db`.

It compares values, dtypes, gradients and errors in float32, and counts what runs wholly fused.
"""

import argparse
import contextlib
import copy
import itertools
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import opwright as ow
from opwright.bridges.torch.backend import compile_graph
from opwright.frontend.tracing.traced import Traced

UNDEFINED = ("empty", "new_empty", "resize", "nn.functional.fractional_max_pool")
"""Their results hold whatever was in memory, or depend on draws that only shift windows."""


def through_the_backend(function):
    torch.compiler.reset()
    return torch.compile(function, backend=compile_graph)


DOORS = {"backend": through_the_backend, "from_torch": ow.from_torch}


def floats_of(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]


def direction(y, generator):
    """The same at every precision."""
    dtype = torch.complex64 if y.is_complex() else torch.float32
    return torch.randn(y.shape, dtype=dtype, generator=generator).to(y.dtype)


def outcome(function, arguments, state=()):
    """The results, the arguments afterwards, and the gradients along a fixed direction."""
    torch.manual_seed(0)
    results = function(*arguments[0], **arguments[1])
    sources, tracked = [*floats_of(arguments), *floats_of(state)], floats_of(results)
    tracked = [y for y in tracked if y.layout is torch.strided]
    if not (sources and tracked):
        return results, arguments, state
    generator = torch.Generator().manual_seed(1)
    seeds = [direction(y, generator) for y in tracked]
    gradients = torch.autograd.grad(tracked, sources, seeds, allow_unused=True)
    zeroed = [
        torch.zeros_like(x) if g is None else g for g, x in zip(gradients, sources, strict=True)
    ]
    return results, arguments, state, zeroed


def tensors_of(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor | int | float)]


def own_copy(arguments):
    def copied(x):
        if x.layout is not torch.strided:
            return x.detach().clone()
        storage = x.untyped_storage().clone()
        twin = x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
        return twin.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copied, arguments)


def difference(found, expected, only_forms=False, check_dtype=True):
    if len(tensors_of(found)) != len(tensors_of(expected)):
        return "other results or gradients"
    for ours, theirs in zip(tensors_of(found), tensors_of(expected), strict=True):
        if only_forms:
            ours, theirs = (torch.zeros_like(torch.as_tensor(x)) for x in (ours, theirs))
        values = torch.as_tensor(theirs).to_dense().detach()
        is_inexact = values.is_floating_point() or values.is_complex()
        size = max(values[values.isfinite()].abs().tolist() or [1]) if is_inexact else 1
        limits = {"rtol": 1e-4, "atol": 1e-4 * max(size, 1), "check_dtype": check_dtype}
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)
        except AssertionError as error:
            return " ".join(str(error).split())
    return None


def state_of(function):
    is_module = isinstance(function, torch.nn.Module)
    return list(function.state_dict(keep_vars=True).values()) if is_module else ()


def in_float64(make, arguments):
    def widened(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    function = make()
    function = function.double() if isinstance(function, torch.nn.Module) else function
    with contextlib.suppress(RuntimeError):
        wide = tree_map_only(torch.Tensor, widened, own_copy(arguments))
        return outcome(function, wide, state_of(function))
    return None


def verdict(door, make, arguments, is_undefined=False):
    """`make` gives a new function or module. One of "fused", "partly" or "unfused", or a fault."""

    def run(compile_with):
        function = make()
        return outcome(compile_with(function), own_copy(arguments), state_of(function))

    try:
        expected = run(lambda function: function)
        is_random = not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    except Exception:
        expected = None
    runs, run_traced = [], Traced.run

    def noted(self, *args):
        runs.append("partly" if self.stages else "fused")
        return run_traced(self, *args)

    with warnings.catch_warnings(record=True) as caught, mock.patch.object(Traced, "run", noted):
        warnings.simplefilter("always")
        try:
            found = run(door)
        except Exception as error:
            return "raises" if expected is None else f"REFUSED {type(error).__name__}: {error}"
    if expected is None:
        return "WRONG: no error"
    if len(found) == len(expected) == 4:
        # Our chain rule takes 0 times anything as 0, where PyTorch's gives NaN.
        for n, (ours, theirs) in enumerate(zip(found[3], expected[3], strict=True)):
            if theirs.layout is torch.strided:
                found[3][n] = torch.where(theirs.isnan(), theirs, ours)
    fault = difference(found, expected, only_forms=is_undefined or is_random)
    # In float32, PyTorch may be the less accurate side.
    if fault and difference(found, in_float64(make, arguments), check_dtype="dtype" in fault):
        return f"WRONG: {fault}"
    if cause := next((str(x.message) for x in caught if "unfused" in str(x.message)), None):
        return f"unfused: {cause.splitlines()[0]}"
    if not runs:
        return "unfused"
    return "partly" if "partly" in runs else "fused"


def spread(items, count):
    items = list(itertools.islice(items, 60))
    return items[:: max(len(items) // count, 1)][:count]


def maker(op):
    return lambda: lambda *args, **kwargs: op.op(*args, **kwargs)


def op_cases(op, count):
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
    errors = [x.sample_input for x in op.error_inputs("cpu")] if op.error_inputs_func else []
    for sample in [*spread(samples, count), *spread(errors, count)]:
        yield maker(op), ((sample.input, *sample.args), sample.kwargs)


def out_cases(op):
    """These must be right, but need not be fused."""
    for sample in spread(op.sample_inputs("cpu", torch.float32), 1) * op.supports_out:
        with contextlib.suppress(RuntimeError):
            results = op.op(sample.input, *sample.args, **sample.kwargs)
            results = tuple(results) if isinstance(results, tuple) else results
            out = tree_map_only(torch.Tensor, torch.zeros_like, results)
            yield maker(op), ((sample.input, *sample.args), sample.kwargs | {"out": out})


def module_cases(info, count):
    for training in (True, False):
        given = info.module_inputs_func(info, "cpu", torch.float32, True, training)
        for case in spread((x for x in given if x.forward_input), max(count // 2, 1)):
            made, called = case.constructor_input, case.forward_input
            module = info.module_cls(*made.args, **made.kwargs).train(training)
            yield (lambda module=module: copy.deepcopy(module)), (called.args, called.kwargs)


def subjects():
    # Imported here, since they take seconds and change PyTorch's global settings.
    from torch.testing._internal import common_methods_invocations as invocations
    from torch.testing._internal.common_modules import module_db

    # It would hide that an op draws, and our draws are not PyTorch's.
    invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    for op in invocations.op_db:
        if torch.float32 in op.supported_dtypes("cpu"):
            yield "op", op.full_name, op, op_cases
    for info in module_db:
        if not info.is_lazy:
            yield "module", info.name, info, module_cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=list(DOORS))
    parser.add_argument("--names", nargs="+", help="only these ops and modules")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th of them")
    parser.add_argument("--first", type=int, default=0, help="the one to begin with")
    parser.add_argument("--samples", type=int, default=8, help="the most for each")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = Counter()
    for kind, name, subject, cases in list(subjects())[options.first :: options.every]:
        for door in options.doors if name in (options.names or [name]) else ():
            torch.manual_seed(0)
            groups = cases(subject, options.samples), out_cases(subject) if kind == "op" else ()
            found, with_out = (
                [verdict(DOORS[door], *case, name.startswith(UNDEFINED)) for case in group]
                for group in groups
            )
            fault = next((x for x in found + with_out if x.startswith(("WRONG", "REFUSED"))), None)
            slower = (x for how in ("unfused", "partly") for x in found if x.startswith(how))
            worst = fault or next(slower, "fused")
            counts[kind, door, "faulty" if fault else worst.partition(":")[0]] += 1
            if worst != "fused":
                print(f"{door} {name}: {worst[:240]!r}", flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count)
    sys.exit(any(key[2] == "faulty" for key in counts))


if __name__ == "__main__":
    main()
