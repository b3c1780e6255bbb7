"""State that no plain name leads to: in caches, on tensors, in other threads and in libraries."""

import contextvars
import dataclasses
import functools
import gc
import multiprocessing
import operator
import os
import random
import threading
import weakref
from math import cos
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch
from torch import nn

import opwright as ow
from opwright import data, optim
from opwright import nn as onn
from opwright.train import Trainer

may_be_unfused = pytest.mark.filterwarnings("ignore:.*(unfused|has been compiled for)")


class Scale(nn.Module):
    def __init__(self, beta):
        super().__init__()
        self.beta = beta

    def forward(self, x):
        return x * self.beta


@pytest.mark.parametrize("old, new", [(1.0, 3.0), (torch.ones(1), torch.full((1,), 3.0))])
def test_setting_on_fused_module_under_torch_compile(old, new):
    torch._dynamo.reset()
    model = ow.from_torch(Scale(old))
    run = torch.compile(model, backend="aot_eager")
    run(torch.ones(1))
    model.beta = new
    assert run(torch.ones(1)).item() == 3


def test_setting_on_to_torch_module():
    class M(onn.Module):
        beta = 1.0

        def forward(self, x):
            return x * self.beta

    model = M().to_torch()
    model.beta = 3.0
    assert model(torch.ones(1)).item() == 3


def test_layer_built_on_first_call_trains():
    class M(nn.Module):
        def forward(self, x):
            if not self._modules:
                self.out = nn.Linear(x.shape[-1], 1)
            return self.out(x)

    model = ow.from_torch(M())
    x = torch.ones(3, requires_grad=True)
    model(x)
    model(x).sum().backward()
    assert [(type(p), p.grad is not None) for p in model.parameters()] == [(nn.Parameter, True)] * 2


def test_parameter_built_on_first_call_in_jit():
    s = SimpleNamespace(p=None)

    @ow.jit
    def f(x):
        if s.p is None:
            s.p = onn.Parameter(ow.ones(1))
        return (x * s.p).sum()

    f(ow.ones(1)).backward()
    assert s.p.grad.item() == 1


@pytest.mark.parametrize("how", ["grad", "retain_grad", "hook"])
def test_gradient_at_recorded_activation(how):
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
    model[1].register_forward_hook(lambda m, i, o: seen.append(o))
    y = ow.from_torch(model)(torch.ones(3)).sum()
    if how == "grad":
        (grad,) = torch.autograd.grad(y, seen[0], allow_unused=True)
    elif how == "retain_grad":
        seen[0].retain_grad()
        y.backward()
        grad = seen[0].grad
    else:
        got = [None]
        seen[0].register_hook(got.append)
        y.backward()
        grad = got[-1]
    assert grad is not None and torch.allclose(grad, model[2].weight[0])


@may_be_unfused
def test_scipy_draw_under_trainer():
    draws = []

    class Mixup(onn.Linear):
        def forward(self, x):
            draws.append(lam := float(scipy.stats.beta.rvs(1, 1)))
            return super().forward(x * lam)

    model = Mixup(2, 1)
    loader = data.DataLoader(data.TensorDataset(ow.randn(8, 2), ow.randn(8, 1)), 2)
    Trainer(model, optim.SGD(model.parameters()), ow.mse_loss).fit(loader, steps=8, progress=False)
    assert len(set(draws)) == 8


@may_be_unfused
def test_fresh_python_generator():
    f = ow.jit(lambda x: x * random.Random().random())
    assert len({f(ow.ones(1)).item() for _ in range(4)}) == 4


def test_type_of_scheduled_float():
    c = SimpleNamespace(beta=1.0)
    f = ow.jit(lambda x: x * c.beta if type(c.beta) is float else x * 0)
    f(ow.ones(1))
    c.beta = 2.0
    assert f(ow.ones(1)).item() == 2


def test_type_of_large_array():
    table = np.full(20_000, 2, "f")
    f = ow.jit(lambda x: x * table[:1] if type(table) is np.ndarray else x)
    assert f(ow.ones(1)).item() == 2


def test_lru_cache_keeps_its_entries():
    @functools.lru_cache
    def projection(n):
        return ow.randn(n)

    before = projection(3).tolist()
    ow.jit(lambda x: x * projection(3) * projection(1))(ow.ones(3))
    assert projection(3).tolist() == before


def test_lru_cached_draw_is_drawn_once():
    @functools.lru_cache
    def features(n):
        return torch.randn(n)

    f = ow.from_torch(lambda x: x + features(3))
    assert torch.equal(f(torch.ones(3)), f(torch.ones(3)))


def test_lru_cache_cleared():
    c = SimpleNamespace(beta=1.0)
    beta = functools.lru_cache(lambda: c.beta)
    beta()
    f = ow.jit(lambda x: x * beta())
    f(ow.ones(1))
    c.beta = 2.0
    beta.cache_clear()
    assert f(ow.ones(1)).item() == 2


def test_attribute_of_a_parameter_is_read():
    p = nn.Parameter(torch.ones(1))
    p.mask = torch.ones(1)
    f = ow.from_torch(lambda x: x * p * p.mask)
    f(torch.ones(1))
    p.mask = torch.zeros(1)
    assert f(torch.ones(1)).item() == 0


def test_attribute_of_a_parameter_is_written():
    p = nn.Parameter(torch.ones(1))

    def f(x):
        p.last = x * 2
        return x * p

    ow.from_torch(f)(torch.ones(1))
    assert type(p.last) is torch.Tensor and p.last.item() == 2


@pytest.mark.parametrize("which", ["twice", "attribute", "class", "key"])
def test_identity_of_arguments(which):
    p = nn.Parameter(torch.ones(1))
    p.scale, state = 2.0, {p: 2.0}
    f = {
        "twice": lambda q, k: q * (2 if q is k else 1),
        "attribute": lambda q, k: q * getattr(q, "scale", 1),
        "class": lambda q, k: q * (2 if isinstance(q, nn.Parameter) else 1),
        "key": lambda q, k: q * state.get(q, 1),
    }[which]
    assert ow.from_torch(f)(p, p).item() == 2


def test_other_threads_append_is_not_replayed():
    log = []

    def g(x):
        log.append("mine")
        for _ in range(10_000_000):  # Stands for a model that takes a while to trace.
            pass
        return x * 2

    f, other = ow.jit(g), threading.Timer(0.05, lambda: log.append("other"))
    other.start()
    f(ow.ones(1))
    other.join()
    f(ow.ones(1))
    assert log.count("other") == 1


def test_other_threads_item_is_not_replayed():
    shared = {"progress": 0, "k": 2.0}

    def g(x):
        k = shared["k"]
        for _ in range(10_000_000):
            pass
        return x * k

    f, other = ow.primitive(g), threading.Timer(0.05, lambda: shared.update(progress=1))
    other.start()
    f(ow.ones(1))
    other.join()
    shared["progress"] = 7
    f(ow.ones(1))
    assert shared["progress"] == 7


@pytest.mark.parametrize(
    "which", ["getenv", "event", "value", "sparse", "match", "attrgetter", "view", "load", "next"]
)
def test_unseen_reads(which, monkeypatch, tmp_path):
    @dataclasses.dataclass
    class Config:
        beta: float = 1.0

    def matched():
        match config:
            case Config(beta=b):
                return b

    config, event, value = Config(), threading.Event(), multiprocessing.Value("d", 1.0)
    matrix, get, d = (
        scipy.sparse.csr_matrix(np.ones((1, 1))),
        operator.attrgetter("beta"),
        {"a": 1.0},
    )
    view, path, take = d.values(), str(tmp_path / "a.npy"), iter([1.0, 2.0, 3.0]).__next__
    monkeypatch.setenv("BETA", "1")
    np.save(path, 1.0)
    read = {
        "getenv": lambda: float(os.getenv("BETA")),
        "event": lambda: 2.0 if event.is_set() else 1.0,
        "value": lambda: value.value,
        "sparse": lambda: float(matrix.toarray()[0, 0]),
        "match": matched,
        "attrgetter": lambda: get(config),
        "view": lambda: sum(view),
        "load": lambda: float(np.load(path)),
        "next": lambda: take(),
    }[which]
    f = ow.jit(lambda x: x * read())
    assert f(ow.ones(1)).item() == 1
    monkeypatch.setenv("BETA", "2")
    event.set()
    np.save(path, 2.0)
    config.beta = value.value = matrix.data[0] = d["a"] = 2.0
    assert f(ow.ones(1)).item() == 2


def test_counter_on_a_function():
    def helper(x):
        helper.calls = getattr(helper, "calls", 0) + 1
        return x * helper.calls

    f = ow.jit(lambda x: helper(x))
    assert [f(ow.ones(1)).item() for _ in range(3)] == [1, 2, 3]


def test_counter_in_an_attrdict():
    class AttrDict(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    c = AttrDict(beta=1.0, steps=0)

    @ow.jit
    def f(x):
        c.steps += 1
        return x * c.beta

    for c.beta in (1.0, 2.0, 3.0, 4.0):
        f(ow.ones(1))
    assert c.steps == 4


@may_be_unfused
def test_write_through_from_numpy():
    counts = np.zeros(1, "f")

    def f(x):
        torch.from_numpy(counts).add_(1)
        return x * 2

    ow.from_torch(f)(torch.ones(1))
    assert counts[0] == 1


def test_no_stand_in_left_in_a_context_variable():
    v = contextvars.ContextVar("v")
    ow.jit(lambda x: (v.set(x * 2), x + 1)[1])(ow.ones(1))
    assert v.get().item() == 2


def test_no_stand_in_left_in_a_closure():
    c = SimpleNamespace(beta=1.0)

    @ow.jit
    def f(x):
        beta = c.beta
        c.report = lambda: beta
        return x * beta

    for c.beta in (1.0, 2.0, 3.0):
        f(ow.ones(1))
    assert type(c.report()) is float and c.report() == 3


@may_be_unfused
def test_finished_caches_are_freed():
    class Cache:
        keys = None

    def f(x, cache):
        cache.keys = x * 2
        return x + 1

    f, refs = ow.from_torch(f), []
    for _ in range(40):
        f(torch.ones(1), cache := Cache())
        refs.append(weakref.ref(cache.keys))
    del cache
    gc.collect()
    assert sum(r() is not None for r in refs) <= 1


def test_old_models_are_freed():
    @ow.jit
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    refs = []
    for _ in range(6):
        model = onn.Linear(3, 3)
        optimizer = optim.Adam(model.parameters())
        step(ow.ones(3))
        refs.append(weakref.ref(model))
    gc.collect()
    assert sum(r() is not None for r in refs) <= 2


@pytest.mark.parametrize("where", ["torch.compile", "defvjp"])
def test_table_filled_on_first_call(where):
    cache = {}

    def table():
        if "k" not in cache:
            cache["k"] = 2.0
        return cache["k"]

    x = torch.ones(1, requires_grad=True)
    if where == "defvjp":
        f = ow.primitive(lambda x: x * 2)
        f.defvjp(lambda g, y, x: g * table())
    else:
        op = ow.primitive(lambda x: x * table())
        f = torch.compile(lambda x: op(x) + 1, backend="aot_eager")
    f(x).sum().backward()
    assert x.grad.item() == 2


def test_the_length_of_a_long_list_stays_fused():
    rows = [{"label": n} for n in range(60_000)]
    f = ow.jit(lambda x: x * len(rows))
    for n in range(4):
        assert f(ow.ones(1)).item() == 60_000 + n
        rows.append({})


@pytest.mark.parametrize("which", ["clamp", "pow", "alpha", "from math"])
def test_scheduled_float_stays_fused(which):
    c = SimpleNamespace(t=1.0)
    f = {
        "clamp": lambda x: x.clamp(-c.t, c.t),
        "pow": lambda x: x**c.t,
        "alpha": lambda x: x.add(x, alpha=1 - c.t),
        "from math": lambda x: x * cos(c.t),
    }[which]
    fused, x = ow.from_torch(f), torch.tensor([0.5, 1.5])
    for n in range(40):
        c.t = 1 + n / 40
        torch.testing.assert_close(fused(x), f(x))


def test_lazy_module():
    model = ow.from_torch(nn.Sequential(nn.LazyLinear(2)))
    assert model(torch.ones(3)).shape == (2,)


@may_be_unfused
def test_inference_mode_branch():
    f = ow.from_torch(lambda x: x * (2 if torch.is_inference_mode_enabled() else 1))
    with torch.inference_mode():
        assert f(torch.ones(1)).item() == 2
