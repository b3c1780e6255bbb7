"""Primitives under PyTorch's own transforms, compilers and distributed tools."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal, run_python
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import opwright as ow
from opwright import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def definition(xp, x, w, scale=2.0):
    h = xp.sin(x @ w) * scale
    return h / (1 + (h * h).mean(-1, keepdims=True)), h.reshape(-1), h.argmax(-1)


fused = ow.primitive(lambda x, w, scale=2.0: definition(ow, x, w, scale))


def plain(*args):
    return definition(torch, *args)


def inputs(batch=5, requires_grad=False):
    return [
        torch.tensor(normal(*s, dtype=float), requires_grad=requires_grad)
        for s in ((batch, 7), (7, 3))
    ]


def loss(f):
    return lambda x, w: (f(x, w)[0] ** 3).sum()


def dual(f):
    def run(x, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x * x), w)[0]).tangent

    return run


USES = {
    "grad": lambda f: func.grad(loss(f), (0, 1)),
    "vmap": lambda f: func.vmap(f, (0, None)),
    "per-sample gradients": lambda f: func.vmap(func.grad(loss(f), 1), (0, None)),
    "grad of vmap": lambda f: func.grad(loss(func.vmap(f, (0, None))), 1),
    "jvp": lambda f: lambda x, w: func.jvp(lambda *a: f(*a)[:2], (x, w), (x * x, w + 1)),
    "hessian": lambda f: func.hessian(loss(f), 1),
    "reverse over reverse": lambda f: func.jacrev(func.grad(loss(f), 1), 1),
    "reverse over forward": lambda f: func.jacrev(func.jacfwd(loss(f), 1), 1),
    "dual numbers": dual,
    "make_fx": lambda f: lambda x, w: make_fx(lambda x, w: f(x, w))(x * 0, w)(x, w),
    "compile of grad": lambda f: torch.compile(func.grad(loss(f), 1), backend="aot_eager"),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_transforms(use):
    found, expected = (torch.utils._pytree.tree_leaves(use(f)(*inputs())) for f in (fused, plain))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-12)


def test_forward_over_forward_is_refused_rather_than_zero():
    with pytest.raises(RuntimeError, match="jvp of a jvp"):
        func.jacfwd(func.jacfwd(loss(fused)))(*inputs())


def test_vmap_draws_anew_for_each_item_when_asked():
    rows = func.vmap(ow.dropout, randomness="different")(torch.ones(4, 99))
    assert len({tuple(row.tolist()) for row in rows}) == 4


def model(f):
    def run(x, w, scale):
        first, flat, best = f(x.cos(), w, scale)
        return (first.sum(1) * best).sum() + (flat * torch.arange(len(flat))).sum()

    return run


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_batch_size(backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model(fused), fullgraph=True, backend=counter)
    for batch in range(10, 22):
        found, expected = inputs(batch, True), inputs(batch, True)
        for function, args in ((compiled, found), (model(plain), expected)):
            function(*args, 1.5).backward()
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours.grad, theirs.grad, 1e-12)
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: ow.dropout(x, 0.5).ne(1).sum() + ow.power(x, 2.0).sum(),
        lambda x, n: ow.multiply(x, n / 8) + ow.add(x, np.ones(6)),
        lambda x, n: ow.concat([ow.reshape(x, (-1, 3)), ow.transpose(x[:3])]),
        lambda x, n: ow.max_pool2d(x[None], 2),
        lambda x, n: ow.attention(x, x, x, causal=True),
        lambda x, n: ow.scan(lambda c, row: (c + row, c), x[0], x)[1],
        lambda x, n: ow.jit(lambda x: ow.exp(x) + 1)(x),
    ],
)
def test_library_ops_compile_for_changing_sizes_and_floats(function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager")
    for n in (8, 9, 10, 13):
        x = torch.tensor(normal(n, 6))
        assert_close(compiled(x, n), function(x, n))


def test_a_compiled_draw_follows_the_seed_and_its_gradient():
    drop, x = (
        torch.compile(lambda x: ow.dropout(x), fullgraph=True, backend="aot_eager"),
        torch.ones(99, requires_grad=True),
    )
    torch.manual_seed(0)
    y = drop(x)
    y.sum().backward()
    assert_equal(x.grad, y)
    assert not torch.equal(drop(x), y)
    torch.manual_seed(0)
    assert_equal(drop(x), y)


def test_the_first_call_may_be_a_compiled_one():
    code = """
        import torch, opwright as ow
        op = ow.primitive(lambda x: x * 2)
        compiled = torch.compile(lambda x: op(x) + 1, fullgraph=True, backend="aot_eager")
        print(compiled(torch.ones(1)).item())
    """
    assert run_python(code) == "3.0"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.table = (torch.nn.Parameter(x) for x in inputs()[::-1])

    def forward(self, ids):
        x = ow.dropout(ow.embedding(ids, self.table), key=5)
        return ow.cumprod(fused(x, self.w, 0.5)[0], 0)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block, ids = Block(), torch.tensor([4, 0, 2])
    program = torch.export.export(
        block, (ids,), dynamic_shapes=[{0: torch.export.Dim("n", max=99)}], strict=strict
    )
    assert_close(program.module()(ids.repeat(3)), block(ids.repeat(3)), 1e-12)


def test_a_portable_export_runs_where_opwright_is_not_installed(tmp_path):
    block, ids, path = Block(), torch.tensor([4, 0, 2]), tmp_path / "block.pt2"
    with ow.portable():
        torch.export.save(torch.export.export(block, (ids,)), path)
    code = f"""
        import sys
        sys.modules["opwright"] = None
        import torch
        module = torch.export.load({str(path)!r}).module()
        print(*module(torch.tensor([1, 1, 3])).flatten().tolist())
    """
    assert_close(
        np.array(run_python(code).split(), float), block(torch.tensor([1, 1, 3])).flatten(), 1e-12
    )


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_opcheck_and_gradgradcheck():
    """Since PyTorch 2.14, `opcheck` sets off that warning with its own copies of the inputs."""
    x, w = inputs(requires_grad=True)
    graph = make_fx(lambda x, w: fused(x, w))(x, w).graph
    (call,) = (node for node in graph.nodes if node.target is torch.ops.opwright.call.default)
    torch.library.opcheck(
        call.target,
        (call.args[0], [x, w]),
        test_utils=(
            "test_schema",
            "test_autograd_registration",
            "test_faketensor",
            "test_aot_dispatch_dynamic",
        ),
    )
    assert torch.autograd.gradgradcheck(lambda *a: fused(*a)[:2], (x, w), check_fwd_over_rev=True)


def test_modes_and_meta_tensors():
    x, w = inputs(requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = fused(x * 1, w)[0]
        assert not y.requires_grad
        assert_close(y, plain(x, w)[0], 1e-12)
    meta = x.detach().to("meta").requires_grad_()
    y = fused(meta, w.detach().numpy(), 3.0)[0]
    y.sum().backward()
    assert (y.shape, y.device.type, meta.grad.shape) == ((5, 3), "meta", (5, 7))
    with pytest.raises(TypeError, match=r"devices \['cpu', 'meta'\]"):
        fused(meta, w)


@pytest.mark.parametrize("portable", [False, True])
def test_under_autocast_an_op_keeps_the_dtypes_of_its_inputs(portable):
    layer, x = torch.nn.Linear(7, 7), torch.tensor(normal(5, 7))
    with torch.autocast("cpu"), ow.portable() if portable else np.errstate():
        hidden, exact = ow.gelu(layer(x)), ow.matmul(x, layer.weight)
    assert (hidden.dtype, exact.dtype) == (torch.bfloat16, torch.float32)
    assert_close(exact, x @ layer.weight)
    hidden.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


DISTRIBUTED = """
import sys, torch, opwright as ow
from torch import distributed
from torch.distributed.tensor import Shard, Replicate, distribute_tensor, init_device_mesh

rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
x, layer = torch.randn(8, 6), ow.nn.Sequential(ow.nn.Linear(6, 5), ow.nn.GELU()).to_torch()
parallel = torch.nn.parallel.DistributedDataParallel(layer)
expected = torch.autograd.grad(layer(x).mean(), list(layer.parameters()))
parallel(x[4 * rank :][:4]).mean().backward()
torch.testing.assert_close([p.grad for p in layer.parameters()], list(expected))

mesh = init_device_mesh("cpu", (2,))
leaves = [x.requires_grad_(), torch.randn(6, requires_grad=True)]
shared = [distribute_tensor(x, mesh, [how]) for x, how in zip(leaves, (Shard(0), Replicate()))]
results = []
for given in (shared, leaves):
    y = ow.rms_norm(*given)
    results.append([y, *torch.autograd.grad((y**3).sum(), given)])
assert results[0][0].placements == (Shard(0),)
torch.testing.assert_close([y.full_tensor() for y in results[0]], results[1])
distributed.destroy_process_group()
"""


def test_distributed_data_parallel_and_dtensor(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    code = "import opwright.nn\n" + DISTRIBUTED
    command = [sys.executable, "-c", code]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store"], env=environment) for rank in "01"
    ]
    try:
        assert [process.wait(200) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def test_one_of_our_modules_trains_with_a_pytorch_optimizer():
    ow.seed(0)
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout(0.01), nn.Linear(4, 4))
    ours[3].weight = ours[0].weight
    module, x = ours.to_torch(), torch.tensor(normal(64, 4))
    assert (
        list(module.state_dict()) == list(ours.state_dict()) and len(list(module.parameters())) == 3
    )
    optimizer, losses = torch.optim.Adam(module.parameters(), 0.05), []
    for _ in range(150):
        losses.append((module(x) - x).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10
    twin = copy.deepcopy(module.eval()).double()
    assert_close(module(x), ours(x.numpy()))
    assert_close(twin(x.double()), module(x))
    assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


def test_an_eager_call_does_not_load_pytorchs_compiler():
    code = """
        import sys, torch, opwright as ow
        ow.primitive(lambda x: x * 2)(torch.ones(1))
        print("torch._dynamo" in sys.modules)
    """
    assert run_python(code) == "False"


@pytest.mark.parametrize("requires_grad", [False, True])
def test_make_fx_records_an_op_that_has_run_before(requires_grad):
    op, x = ow.primitive(lambda x: ow.tanh(x) * x), torch.randn(5, requires_grad=requires_grad)
    for _ in range(4):
        op(x)
    assert_close(make_fx(lambda x: op(x))(x)(2 * x), (2 * x).tanh() * 2 * x, 1e-6)


def test_a_sparse_gradient_reaches_an_op():
    x = torch.ones(4, 3, requires_grad=True)
    table = ow.primitive(lambda x: x * x)(x)
    torch.nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum().backward()
    assert x.grad.sum(1).tolist() == [0, 6, 0, 0]


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_an_op_that_has_run_before():
    op, x = ow.primitive(lambda x: ow.tanh(x @ x)), torch.randn(4, 4)
    op(x), op(x)
    assert_close(torch.jit.trace(lambda x: op(x), x)(2 * x), (4 * x @ x).tanh(), 1e-5)


def test_the_first_call_of_a_process_counts_its_flops():
    code = """
        import torch, opwright as ow
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            ow.primitive(lambda x: x @ x)(torch.ones(4, 4))
        print(counter.get_total_flops())
    """
    assert run_python(code) == "128"
