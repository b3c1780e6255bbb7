"""One trace and one plan for many sizes, and a later process that needs neither plan nor code."""

import copy
import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import assert_close, counted, normal, run_python
from torch.nn import functional

import opwright as ow
from opwright.runtime import sized, versions

LENGTHS = (20, 23, 31, 21, 40, 37)


@pytest.fixture
def plans(monkeypatch):
    made, make = [], sized.plan_without_arena
    monkeypatch.setattr(sized, "plan_without_arena", lambda *x: made.append(x) or make(*x))
    return made


def centred(x):
    rows, width = x.shape
    return (x - x.sum(0) / rows).reshape(rows * 2, width // 2)[1:] / math.sqrt(width)


@pytest.mark.parametrize("door", [ow.primitive, ow.jit, ow.from_torch])
def test_the_second_trace_and_its_plan_serve_all_later_sizes(door, plans):
    op, traces = counted(door, centred)
    for n in LENGTHS:
        x = normal(n, 40)
        assert_close(op(ow.tensor(x)), centred(x), 1e-6)
    assert (len(traces), len(plans)) == (2, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:1].expand(x.shape[0], -1) + torch.zeros(*x.shape),
        lambda x: torch.ones(x.size(0), x.size(0)).tril() @ x,
        lambda x: torch.full((x.shape[0], 1), x.shape[0]) * x * x.shape[0] ** -0.5,
        lambda x: functional.conv1d(x[:, None], torch.ones(2, 1, 2)),
        lambda x: functional.pad(x.T, (2, 3), "reflect") + functional.pad(x.T, (4, 1), "circular"),
        lambda x: functional.pad(x.T, (1, 2), "replicate"),
        lambda x: functional.pad(x, (0, 0, 0, 50 - x.shape[0])),
        lambda x: functional.binary_cross_entropy_with_logits(x, x.sigmoid()),
        lambda x: torch.fft.ifft(x, dim=0).real,
        lambda x: x.roll(x.shape[0] - 3, 0) + x.chunk(2, 1)[1],
        lambda x: functional.interpolate(x.T[None], scale_factor=2),
        lambda x: functional.interpolate(x[:, None], size=5, mode="linear"),
        lambda x: x.unflatten(1, (3, 1)) * 2,
    ],
)
def test_pytorch_code_that_uses_a_length_does_not_fix_it(function):
    op, traces = counted(ow.from_torch, function)
    for n in LENGTHS:
        assert_close(op(x := torch.randn(n, 3)), function(x), 1e-5)
    assert len(traces) == 2


def test_lengths_that_were_equal_by_chance_may_part():
    def function(a, b):
        return (a[:, None] * b).sum(1) + (a if a.shape == b.shape else 0) + (a.shape[0] == 7)

    op = ow.primitive(function)
    for m, n in [(3, 3), (5, 5), (6, 6), (7, 7), (5, 6), (9, 4), (4, 4), (1, 4), (4, 1), (0, 3)]:
        assert_close(op(normal(m), normal(n)), function(normal(m), normal(n)), 1e-6)


def test_an_error_that_only_symbols_cause_is_not_left_to_the_code(monkeypatch):
    def function(x):
        try:
            return x.flip(0)
        except RuntimeError:
            return x

    from opwright.bridges.torch.aten import sizes

    def failing():
        if sizes.twins():
            raise RuntimeError("takes no symbols")
        return rules()

    rules, op = sizes.shape_rules, ow.from_torch(function)
    monkeypatch.setattr(sizes, "shape_rules", failing)
    for n in LENGTHS[:3]:
        assert_close(op(x := torch.randn(n)), x.flip(0))


def test_what_the_code_keeps_of_a_size_is_its_value():
    class Keeper(torch.nn.Module):
        def forward(self, x):
            self.last, self.seen[x.shape] = x.shape[0] + 1, True
            return x * 2, x.shape[0] // 2

    model = Keeper()
    model.seen = {}
    fused = ow.from_torch(model)
    for n in LENGTHS:
        assert (fused(torch.ones(n))[1], fused.last) == (n // 2, n + 1)
        assert type(fused.last) is int
    for seen in (copy.deepcopy(fused.seen), pickle.loads(pickle.dumps(fused.seen))):
        assert list(seen) == [torch.Size([n]) for n in LENGTHS]


def test_memory_levels_off_over_ten_thousand_shapes():
    op, x = ow.primitive(lambda x: (x * x).sum(1)), np.ones((102, 102), np.float32)
    shapes = [(m, n) for n in range(2, 102) for m in range(2, 102)]
    for m, n in shapes[:8000]:
        op(x[:m, :n])
    tracemalloc.start()
    used = []
    for part in (shapes[8000:9000], shapes[9000:]):
        for m, n in part:
            assert op(x[:m, :n])[0] == n
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] < 1.2 * used[0]


def test_a_warm_start_makes_no_plan_and_damage_is_harmless(tmp_path):
    code = """
        import numpy as np, opwright as ow
        from opwright.runtime import operation
        made, make = [], operation.make_plan
        operation.make_plan = lambda *x: made.append(x) or make(*x)
        def function(x, tanh=ow.tanh):
            for n in range(60):
                x = tanh(x @ (np.eye(4) + n / 99)) + x / 2
            return x
        x = np.linspace(-1, 1, 12).reshape(3, 4)
        assert np.allclose(ow.primitive(function)(x), function(x, np.tanh))
        print(len(made), ow.stats().compiles > 0)
    """
    runs = [run_python(code, OPWRIGHT_CACHE_DIR=tmp_path) for _ in range(2)]
    for path in (x for x in tmp_path.rglob("*") if x.is_file()):
        path.write_bytes(path.read_bytes()[:-9] + b"different")
    runs.append(run_python(code, OPWRIGHT_CACHE_DIR=tmp_path))
    assert runs == ["1 True", "0 False", "1 True"]


@pytest.mark.parametrize(
    "width",
    [lambda n, m: (n + 1) % 4, lambda n, m: n % 3, lambda n, m: m // n, lambda n, m: m % n],
)
def test_a_remainder_or_a_quotient_of_lengths_is_a_length(width, monkeypatch):
    monkeypatch.setattr(versions, "_UNPROVED", ())

    def function(xp, x):
        return x[:, :1] * xp.arange(width(*x.shape))

    op = ow.primitive(lambda x: function(ow, x))
    for n in (17, 18, 22, 25, 26, 30):
        x = normal(n, 3 * n + 2)
        assert_close(op(x), function(np, x), 1e-6)
