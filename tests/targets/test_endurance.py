"""What is too large, too long or too deep."""

import signal
import threading
import time

import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal, run_python

import opwright as ow
from opwright import nn
from opwright.targets.llvm import team


def ones(*shape):
    """They take no memory."""
    return ow.broadcast_to(ow.ones(()), shape)


@ow.primitive
def through_a_square(a, b):
    return ((a @ b) @ (a @ b)).sum()


# The first is more than any machine has, and the second more than an address can count.
@pytest.mark.parametrize("n", [1 << 24, 1 << 32])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: ow.zeros((n, n)),
        lambda n: ow.randn(n, n),
        lambda n: ow.eye(n),
        lambda n: nn.Linear(n, n),
        lambda n: ones(n, 1) + ones(1, n),
        lambda n: ow.add(ones(n, 1).numpy(), ones(1, n).numpy()),
        lambda n: through_a_square(ones(n, 20), ones(20, n)),
    ],
)
def test_an_impossible_allocation_is_a_memory_error(make, n):
    with pytest.raises(MemoryError):
        make(n)
    assert_equal(through_a_square(ow.ones((3, 20)), ow.ones((20, 3))), 20 * 20 * 27)


@pytest.fixture
def alarm(monkeypatch):
    """Calls a function as a signal's handler, after some seconds."""
    monkeypatch.setattr(team, "_chosen_threads", None)
    usual = signal.getsignal(signal.SIGALRM)

    def start(handler, seconds, interval=0):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, seconds, interval)

    yield start
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, usual)


class Interrupt(BaseException):
    """A stray `KeyboardInterrupt` would end the whole session."""


def interrupt_once_it_runs(number, frame):
    if frame.f_code is team.run.__code__ or frame.f_code is team._Pool._lead.__code__:
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise Interrupt


def products(x, count):
    return ow.scan(lambda y, _: (ow.tanh(y @ x), ()), x, ones(count))[0]


def cosines(x, count):
    return ow.scan(lambda y, _: (ow.cos(y), ()), x, ones(count))[0]


LONG_RUNS = {
    "one kernel": lambda x: ow.sin(x.reshape(-1, 1, 1) * x[0, :, None] + x[1]).sum(),
    "one product": lambda x: (ow.broadcast_to(x[0, :1], (20_000, 10**5)) @ ones(10**5, 600)).max(),
    "a loop of large steps": lambda x: products(x, 10**6).sum(),
    "a loop of small steps": lambda x: cosines(x[0, 0], 10**10),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", LONG_RUNS)
def test_ctrl_c_stops_a_long_run_and_leaves_the_state_as_it_was(name, threads, alarm):
    x, total, steps = ow.tensor(normal(600, 600) / 25), ow.zeros(()), ow.zeros(())

    @ow.jit
    def step(x):
        result = LONG_RUNS[name](x)
        total.copy_(result)
        steps.add_(result == result)

    ow.explain(step, x)
    ow.set_num_threads(threads)
    started = time.monotonic()
    alarm(interrupt_once_it_runs, 0.1, 0.1)
    with pytest.raises(Interrupt):
        step(x)
    assert time.monotonic() - started < 8  # The whole would take ten seconds to hours.
    assert total.item() == steps.item() == 0
    assert_close(ow.matmul(x, x), x.numpy() @ x.numpy())


@pytest.mark.parametrize("last_op", [ow.abs, ow.sort])
def test_an_interrupted_step_is_taken_whole_or_not_at_all(last_op, alarm):
    x, early = ow.tensor(normal(600, 600) / 25), ow.zeros((600, 600))
    late, weight = ow.zeros(()), ow.zeros((), requires_grad=True)

    @ow.jit
    def step(x):
        early.add_(1)
        late.add_(last_op(products(x * early, 100)[0]).sum() < np.inf)
        weight.grad = None
        (weight * late).backward()

    step(x)
    stale = (weight * early).sum()
    alarm(interrupt_once_it_runs, 0.02, 0.02)
    with pytest.raises(Interrupt):
        step(x)
    # Writes wait for a sort, which can fail. Without one, the first write comes at once.
    steps = 1 if last_op is ow.sort else 2
    assert early.max().item() == late.item() == weight.grad.item() == steps
    with pytest.raises(ow.Error, match="changed in place"):
        stale.backward()


def test_a_signals_handler_may_wait_for_a_thread_that_runs_ops(alarm):
    x, long = ow.tensor(normal(400, 400) / 15), ow.primitive(lambda x: products(x, 300))
    ow.set_num_threads(2)
    expected, found = (long(x), x @ x), []

    def handler(number, frame):
        if frame.f_code is team._Pool._lead.__code__:
            signal.setitimer(signal.ITIMER_REAL, 0)
            (worker := threading.Thread(target=lambda: found.append(x @ x))).start()
            worker.join(20)
            assert found

    alarm(handler, 0.02, 0.02)
    assert_equal(long(x), expected[0])
    assert_equal(found[0], expected[1])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signals_handler_may_run_ops_in_the_middle_of_another(threads, alarm):
    x, inside = ow.tensor(normal(400, 400) / 15), []
    long, short = ow.primitive(lambda x: products(x, 300)), ow.primitive(lambda x: products(x, 2))
    ow.set_num_threads(threads)
    expected = long(x), short(-x)

    def handler(number, frame):
        if frame.f_code.co_filename == team.__file__ and len(inside) < 3:
            inside.append(None)
            inside[-1] = short(-x)

    alarm(handler, 0.02, 0.1)
    assert_equal(long(x), expected[0])
    assert inside
    for found in filter(lambda y: y is not None, inside):
        assert_equal(found, expected[1])


MEASURING = """
        import gc, numpy as np, opwright as ow
        from pathlib import Path
        from opwright import nn, optim

        def in_use():
            gc.collect()
            kilobytes = Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]
            return np.array([int(kilobytes), Path("/proc/self/maps").read_text().count("\\n")])
"""


@pytest.mark.parametrize("compiled", ["", "@ow.jit"])
def test_memory_stays_flat_over_ten_thousand_steps(compiled):
    code = f"""{MEASURING}
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1))
        optimizer = optim.AdamW(model.parameters())

        {compiled}
        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        for n in range(10_500):
            before = in_use() if n == 500 else before if n else None
            optimizer.param_groups[0]["lr"] = 1 / (1000 + n)
            step(ow.randn(4, 8))
        print(*(in_use() - before))
    """
    kilobytes, mappings = map(int, run_python(code).split())
    assert kilobytes < 500 and mappings < 10  # 50 bytes a step


def test_memory_stays_flat_over_a_thousand_shapes():
    """The caches are made small, so that they are full before the count begins."""
    code = f"""{MEASURING}
        import sys
        sys.modules["opwright.frontend.tracing.compiled"]._MOST_KEYS = 16
        sys.modules["opwright.targets.llvm.cache"]._MOST_RECENT = 16
        sys.modules["opwright.targets.llvm.machine"]._LIBRARIES_PER_LINKER = 16
        sys.modules["opwright.runtime.operation"]._MOST_LAYOUTS = 16
        op = ow.primitive(lambda x: x - x.sum(-1, keepdims=True))
        for n in range(1100):
            before = in_use() if n == 100 else before if n else None
            width = 20 + n // 4
            assert (op(np.ones((2 + n % 4, width))) == 1 - width).all()
            assert (ow.negative(np.ones((2, n + 9))[:, :9]) == -1).all()
        print(*(in_use() - before), ow.stats().compiles + ow.stats().cache_hits)
    """
    kilobytes, mappings, kernels = map(int, run_python(code).split())
    assert kilobytes < 4000 and mappings < 20 and kernels > 1000


def decay(x, depth):
    for _ in range(depth // 2):
        x = x * 0.99999 + 0.00001
    return x


def test_a_tape_of_a_hundred_thousand_ops():
    x = ow.zeros(2, ow.float64, requires_grad=True)
    (y := decay(x, 100_000)).sum().backward()
    assert_close(y, [1 - 0.99999**50_000] * 2, 1e-10)
    assert_close(x.grad, [0.99999**50_000] * 2, 1e-10)


def test_a_primitive_of_a_hundred_thousand_ops():
    assert_close(ow.primitive(decay)(np.zeros(2), 100_000), [1 - 0.99999**50_000] * 2, 1e-10)


@pytest.mark.parametrize("compiled", [lambda f: f, ow.jit], ids=["eager", "jit"])
def test_a_long_chain_of_views_stays_one_short_view(compiled):
    def walk(x):
        for n in range(600):
            x = (x[1:] if n % 7 == 0 else x[:, ::-1].T)[None][0]
            x = x[::2] if n == 400 else x
        return x

    def step(x, y):
        walk(y)[...] = 0
        (walk(x) ** 2).sum().backward()

    values = normal(170, 190)
    x, y = ow.tensor(values, requires_grad=True), ow.tensor(values)
    compiled(step)(x, y)
    assert len(walk(x)._steps) <= 16 and walk(x).size > 100
    assert not walk(x.detach()).requires_grad
    kept = values.copy()
    walk(kept)[...] = 0
    assert_equal(y, kept)
    assert_equal(x.grad, 2 * (values - kept))
