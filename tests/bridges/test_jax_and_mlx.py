import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, f32, normal, run_python

import opwright as ow
from opwright.errors import TraceError

X, W = normal(5, 3, 7), normal(7, 7, seed=1) / 3


def definition(xp, x, w):
    h = xp.sin(x @ w) * x
    return h / (1 + (h * h).mean(-1, keepdims=True)), h.sum()


fused = ow.primitive(lambda x, w: definition(ow, x, w))


def loss(f):
    return lambda x, w: (f(x, w)[0] ** 3).sum()


def in_a_scan(f, x, w):
    return jax.lax.scan(lambda w, x: (w + f(x, w)[1] / 99, f(x, w)[0]), w, x)[1].sum()


JAX_USES = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(loss(f), (0, 1)),
    "jit of grad": lambda f: jax.jit(jax.grad(loss(f), 1)),
    "vmap": lambda f: jax.vmap(f, (1, None)),
    "vmap of weights": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, -w])),
    "per-sample gradients": lambda f: jax.vmap(jax.grad(loss(f), 1), (0, None)),
    "grad of vmap": lambda f: jax.grad(
        loss(jax.jit(jax.vmap(jax.vmap(f, (0, None)), (0, None)))), 1
    ),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x * x, w.T)),
    "jvp of jvp": lambda f: jax.jacfwd(jax.jacfwd(lambda x, w: f(x[0, 0], w)[0])),
    "hessian": lambda f: jax.jit(jax.hessian(loss(f), 1)),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(loss(f), 1), 1),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(loss(f), 1), 1),
    "scan": lambda f: jax.value_and_grad(lambda x, w: in_a_scan(f, x, w), (0, 1)),
    "checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f))),
}


@pytest.mark.parametrize("use", JAX_USES.values(), ids=JAX_USES)
def test_jax_transforms(use):
    found, expected = (
        use(f)(jnp.array(X), jnp.array(W)) for f in (fused, lambda *x: definition(jnp, *x))
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert isinstance(ours, jax.Array) and ours.dtype == theirs.dtype
        assert_close(ours, theirs, 2e-5)


def test_jax_runs_our_kernels_on_the_cpu_and_its_own_ops_elsewhere():
    traced = jax.jit(jax.grad(loss(fused))).trace(X, W)
    assert (
        "callback" in traced.lower().as_text() and "stablehlo.sine" not in traced.lower().as_text()
    )
    elsewhere = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "callback" not in elsewhere and "stablehlo.sine" in elsewhere


def test_jax_dtypes():
    assert ow.argmax(jnp.array(X)).dtype == jax.jit(ow.argmax)(X).dtype == jnp.int32
    assert (
        jax.jit(lambda x, s: ow.multiply(x, s) + ow.add(x, 0.5))(
            jnp.ones(3, jnp.bfloat16), 2.0
        ).dtype
        == jnp.bfloat16
    )
    with jax.enable_x64(True):
        assert_close(
            jax.jit(jax.grad(lambda x: ow.exp(x).sum()))(X.astype(float)),
            np.exp(X.astype(float)),
            1e-14,
        )
    z = jnp.array(X[0] + 1j * X[1])
    for transform in (jax.grad, lambda f: lambda z: jax.jvp(f, (z,), (z * 1j + 1,))[1]):
        ours, theirs = (
            transform(lambda z, f=f: (f(z * z) * (1 + 2j)).real.max())(z)
            for f in (ow.fft, jnp.fft.fft)
        )
        assert_close(ours, theirs, 1e-5)


def test_jax_tracers_need_a_key():
    x = jnp.ones(500)
    assert not np.array_equal(ow.dropout(x), ow.dropout(x))
    with pytest.raises(RuntimeError, match="Pass key="):
        jax.jit(ow.dropout)(x)
    drop = jax.jit(lambda x, key: ow.dropout(x, key=key))
    for key in (jax.random.key(3), jax.random.PRNGKey(3)):
        assert_equal(drop(x, key), ow.dropout(np.ones(500), key=3))
        assert_equal(jax.grad(lambda x, key=key: drop(x, key).sum())(x), drop(x, key))
    rows = jax.vmap(drop, (None, 0))(x, jax.random.split(key, 4))
    assert len({tuple(row) for row in np.array(rows)}) == 4


@pytest.mark.parametrize("portable", [False, True])
def test_a_bad_index_raises_in_jax(portable):
    table, ids = jnp.ones((4, 2)), jnp.array([4])
    with ow.portable() if portable else np.errstate():
        with pytest.raises(IndexError, match="id 4"):
            ow.embedding(ids, table)
        with pytest.raises(Exception, match="id 4 is out of range"):
            jax.jit(lambda *x: ow.embedding(*x))(ids, table).block_until_ready()


def test_two_jax_devices_in_one_call_are_refused():
    code = """
        import jax, opwright as ow
        a, b = (jax.device_put(jax.numpy.ones(2), device) for device in jax.devices())
        print(ow.exp(b).device == b.device)
        try:
            ow.add(a, b)
        except ow.Error as error:
            print(error.message)
    """
    output = run_python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert output.startswith("True\nA primitive got arrays on the devices")


def test_gradients_under_shard_map_add_up_over_the_devices():
    code = """
        import contextlib, jax, jax.numpy as jnp, opwright as ow
        mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
        specs = {"in_specs": (jax.P(), jax.P("i")), "out_specs": jax.P()}
        spread = jax.shard_map(mesh=mesh, **specs)

        def slopes(op):
            loss = lambda w, x: jax.lax.pmean(op(w, x), "i")
            ways = spread(jax.grad(loss)), jax.grad(spread(loss)), spread(jax.hessian(loss))
            return [float(jax.jit(way)(2.0, jnp.arange(1.0, 7))) for way in ways]

        print(slopes(lambda w, x: x[0] * w * w + x[1] * w + x[2]))
        horner = lambda w, x: ow.scan(lambda y, c: (y * w + c, ()), ow.zeros(()), x)[0]
        for way in (contextlib.nullcontext, ow.portable):
            with way():
                print(slopes(ow.primitive(horner)))
    """
    output = run_python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert output.splitlines() == ["[13.5, 13.5, 5.0]"] * 3


MLX_USES = {
    "compile": mx.compile,
    "grad": lambda f: mx.grad(loss(f), (0, 1)),
    "compile of grad": lambda f: mx.compile(mx.grad(loss(f), 1)),
    "vmap": lambda f: mx.vmap(f, (1, None)),
    "per-sample gradients": lambda f: mx.vmap(mx.grad(loss(f), 1), (0, None)),
    "grad of vmap": lambda f: mx.grad(loss(mx.vmap(f, (0, None))), 1),
    "second": lambda f: mx.grad(lambda x, w: (mx.grad(loss(f))(x, w) ** 2).sum(), 1),
    "jvp": lambda f: lambda x, w: mx.jvp(f, [x, w], [x * x, w.T])[1],
}


@pytest.mark.parametrize("use", MLX_USES.values(), ids=MLX_USES)
def test_mlx_transforms(use):
    found, expected = (
        use(f)(mx.array(X), mx.array(W)) for f in (fused, lambda *x: definition(mx, *x))
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_close(np.array(ours), np.array(theirs), 2e-5)


def test_mlx_draws_dtypes_and_indices():
    mx.random.seed(0)
    first, second = (ow.dropout(mx.ones(99)) for _ in range(2))
    mx.random.seed(0)
    assert ow.dropout(mx.ones(99)).tolist() == first.tolist() != second.tolist()
    assert ow.multiply(mx.ones(2, mx.bfloat16), 1.5).dtype == mx.bfloat16
    with pytest.raises(IndexError, match="id 4"):
        ow.embedding(mx.array([4]), mx.ones((4, 2)))


LIBRARIES = {
    "jax": (jnp.array, jax.grad),
    "mlx": (mx.array, mx.grad),
    "torch": (torch.tensor, torch.func.grad),
}


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("make", "grad"), LIBRARIES.values(), ids=LIBRARIES)
def test_edge_cases_hold_on_every_bridge(make, grad, portable):
    def slope(function, *values):
        op = ow.primitive(function)
        return np.array(grad(lambda x: op(x).sum())(make(f32(*values))).tolist())

    straight_through = ow.primitive(lambda x: ow.round(x))
    straight_through.defvjp(lambda g, y, x: g)
    with ow.portable() if portable else np.errstate():
        assert_close(slope(lambda x: ow.where(x > 0, ow.sqrt(x), 2 * x), -4, 0, 9), [2, 2, 1 / 6])
        assert_close(slope(lambda x: 1 / (1 + ow.exp(-x)), -120, 0, 120), [0, 0.25, 0])
        assert_close(slope(ow.max, 5, 2, 5, 5), [1 / 3, 0, 1 / 3, 1 / 3])
        assert_close(slope(straight_through, 0.3), [1])
        a, b = make(np.int32([-11, 11, -11, -(2**31), 7])), make(np.int32([4, -4, -4, -1, 0]))
        assert ow.floor_divide(a, b).tolist() == [-3, -3, 2, -(2**31), 0]
        assert ow.remainder(a, b).tolist() == [1, -1, -3, 0, 0]
        x = make(f32(np.nan, 2, -3))
        assert_equal(ow.maximum(x, make(f32(1, np.nan, 4))).tolist(), [np.nan, np.nan, 4])
        assert np.isnan(ow.max(x).item()) and ow.argsort(x).tolist() == [2, 1, 0]
        assert ow.primitive(lambda x: ow.randint(-5, 2**30, 9, key=1))(x).tolist() == DRAWS


DRAWS = ow.randint(-5, 2**30, 9, key=1).tolist()


@pytest.mark.parametrize(("make", "grad"), LIBRARIES.values(), ids=LIBRARIES)
def test_loops_and_transforms_take_any_librarys_closures(make, grad):
    def power(w):
        return ow.scan(lambda total, x: (total * w + x, None), 0.0, make(f32(1, 0, 0, 0)))[0]

    assert grad(power)(make(np.float32(2))).item() == 12
    assert grad(lambda x: ow.jit(ow.grad(lambda x: x**3))(x))(make(np.float32(2))).item() == 12


def test_a_backend_may_have_its_own_implementation():
    op = ow.primitive(lambda x, *, by=1: x + by)
    op.register("jax")(lambda x, *, by=1: x + 10 * by)
    op.register("numpy")(lambda x, *, by=1: x + 20 * by)
    results = [
        op(make([0.0]), by=2).item()
        for make in (jnp.array, np.array, torch.tensor, mx.array, ow.tensor)
    ]
    assert results == [20, 40, 2, 2, 2]
    with pytest.raises(ValueError, match="torch, jax, mlx, numpy"):
        op.register("tensorflow")


def test_libraries_do_not_mix_but_numpy_goes_with_all():
    with pytest.raises(TypeError, match="both JAX and MLX"):
        ow.add(jnp.ones(2), mx.ones(2))
    with pytest.raises(TypeError, match="both PyTorch and JAX"):
        ow.add(torch.ones(2), jnp.ones(2))
    for make, _ in LIBRARIES.values():
        assert type(ow.add(f32(1), make([1.0]))) is type(make([1.0]))


def test_a_missing_extra_says_what_to_install():
    code = """
        import sys
        sys.modules["torch"] = None
        import opwright as ow
        from opwright import nn
        for call in (lambda: ow.from_torch(abs), nn.ReLU().to_torch):
            try:
                call()
            except ImportError as error:
                print(error.message)
    """
    assert run_python(code).count("pip install 'opwright[torch]'") == 2


def test_mlx_refuses_a_captured_array_that_is_being_differentiated():
    def scaled(x, w):
        return ow.primitive(lambda x: x * w)(x).sum()

    x, w = mx.ones(2), mx.full(2, 3.0)
    assert mx.grad(lambda x: scaled(x, w))(x).tolist() == [3, 3]
    with pytest.raises(TraceError, match="pass it as an argument"):
        mx.grad(scaled, argnums=1)(x, w)


def test_sharded_inputs_stay_sharded_under_jit():
    code = """
        import jax, jax.numpy as jnp, numpy as np, opwright as ow

        def loss(xp, w, x):
            h = xp.sin(x.reshape(16, 4) @ w).reshape(8, 2, 4).swapaxes(0, 1)
            return (h / (1 + (h * h).mean(-1, keepdims=True))).sum(0)

        op = ow.primitive(lambda w, x: loss(ow, w, x))
        uses = (
            lambda f: f,
            lambda f: lambda w, x: jax.grad(lambda *a: f(*a).sum(), (0, 1))(w, x)[::-1],
        )
        random = np.random.default_rng(0)
        w, x = random.normal(size=(4, 4)).astype("f"), random.normal(size=(8, 8)).astype("f")
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(kind,))):
                given = jax.device_put(w, jax.P()), jax.device_put(x, jax.P("i"))
                for use in uses:
                    compiled = jax.jit(use(op)).lower(*given).compile()
                    found = jax.tree.leaves(compiled(*given))
                    print("all-gather" in compiled.as_text(), found[0].sharding.spec[0])
                    expected = jax.tree.leaves(use(lambda *a: loss(jnp, *a))(w, x))
                    for ours, theirs in zip(found, expected, strict=True):
                        np.testing.assert_allclose(ours, theirs, atol=1e-5)
                eager = jax.grad(lambda x: ow.multiply(x, x).sum())(given[1])
                np.testing.assert_array_equal(eager, 2 * x)
    """
    output = run_python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert output.splitlines() == ["False i"] * 4


def test_jaxs_persistent_cache_keeps_a_portable_function(tmp_path):
    code = """
        import jax, numpy as np, opwright as ow

        @jax.jit
        def ours(x):
            return ow.softmax(x)

        jax.monitoring.register_event_listener(lambda name, **_: "hits" in name and print("hit"))
        with ow.portable():
            ours(np.ones(3, "f"))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert [run_python(code, **settings) for _ in range(2)] == ["", "hit"]


def test_mlx_cannot_freeze_a_metric():
    ow.telemetry.reset()
    op, x = ow.primitive(lambda x: x + ow.telemetry.metric("frozen", "max")), mx.ones((2, 1))
    assert np.isnan(np.array(mx.compile(lambda x: op(x))(x))).all()
    assert op(x).tolist() == mx.vmap(lambda x: op(x))(x).tolist() == [[1], [1]]
