"""The kernels compile for real GPUs, which needs none."""

import functools
import re

import numpy as np
import pytest
from helpers import run_python

import opwright as ow
from bench.resources import SHARED_KIB, WORKLOADS, counts, needs


def blank(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape).copy()


def kernels(function, *args, **options):
    return ow.explain(function, *args, target="triton", **options).kernels


LAUNCHES = {
    "product3d": 3,
    "connected": 12,
    "attention16": 4,
    "capped16": 4,
    "recurrence": 4,
    "cumsum": 6,
    "conv2d": 5,
    "conv16": 5,
    "norm": 3,
}
STREAMING = ("product3d", "product2d", "snake", "conv", "swiglu", "softmax", "norm")
SAMPLE = ("attention16", "conv16", "mlp16", "recurrence", "norm")
reports_of = functools.cache(lambda row: WORKLOADS[row].reports())


@pytest.mark.parametrize("row", dict.fromkeys([*LAUNCHES, *STREAMING]))
def test_few_launches_fill_the_device(row):
    found = counts(reports_of(row))
    assert found.launches <= LAUNCHES.get(row, 3) and found.programs >= 132
    assert row not in STREAMING or found.least_bytes <= found.bytes <= 1.1 * found.least_bytes


@pytest.mark.parametrize(
    ("row", "arch"),
    [(row, "sm_90") for row in WORKLOADS if row not in ("gpt6", "gpt2")]
    + [(row, arch) for row in SAMPLE for arch in ("sm_80", "gfx942")]
    + [(row, arch) for row in ("mlp16", "norm") for arch in ("sm_75", "sm_100", "gfx1100")],
)
def test_each_workload_fits_its_gpu(row, arch):
    found = needs(reports := reports_of(row), arch)
    assert found.registers or row == "matmul"
    assert found.shared_bytes <= SHARED_KIB[arch] << 10
    assert found.spills == 0 or arch in ("sm_75", "gfx1100")
    if row.endswith("16") and arch != "sm_75":
        products = [x for x in reports[0].kernels if "tl.dot" in x.source]
        for kernel in products:
            assert kernel.source.count("tl.dot(") == kernel.source.count("tl.dot(bfloat16_operand")
            assert re.search("mma|mfma", kernel.assembly(arch))
        assert products


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (ow.cumsum, [(1 << 24,)], np.float32),
        (lambda a, b: ow.relu(a @ b), [(256, 65_536), (65_536, 256)], ow.bfloat16),
    ],
)
def test_a_long_sum_is_cut_into_blocks(function, shapes, dtype):
    found = kernels(ow.primitive(function), *(np.empty(x, dtype) for x in shapes))
    assert len(found) <= 3 and max(found, key=lambda x: x.bytes).programs >= 128


def test_the_weighted_product_needs_no_atomics():
    assert not any("atomic" in x.source for x in reports_of("product3d")[0].kernels)


def test_a_row_is_held_if_it_fits_and_is_read_in_whole_vectors():
    (held,), (looped,) = (kernels(ow.softmax, blank(64, n)) for n in (1024, 50_257))
    assert held.source.count("tl.load") == 1 and "for " not in held.source
    assert looped.source.count("for column") == 3
    ptx = held.assembly()
    assert f".entry {held.source.split()[1].partition('(')[0]}" in ptx
    assert "ld.global.v4" in ptx and "ld.global.b32" not in ptx and "st.global.v4" in ptx


def test_offsets_are_64_bits_only_where_they_must_be():
    far = np.lib.stride_tricks.as_strided(blank(2), (4, 2), (4 * 800_000_000, 4))
    assert "arange(0, 2).to(tl.int64)" in kernels(ow.exp, far)[0].source
    assert "tl.int64" not in kernels(ow.exp, blank(4, 2))[0].source


def test_plain_products_go_to_the_library_and_others_to_tl_dot():
    x, weight = blank(256, 128), blank(64, 128)
    (plain,), (fused,) = kernels(ow.linear, x, weight), kernels(ow.linear, x, weight, blank(64))
    assert plain.kind.endswith("in PyTorch") and not plain.source
    assert "mma" not in fused.assembly(), "float32 must not become TF32 unasked"
    q = blank(4, 4096, 64)
    products = [x for x in kernels(ow.attention, q, q, q, backward=True) if "matmul" in x.kind]
    assert products and all("tl.dot" in x.source for x in products)
    deep, _ = kernels(ow.linear, blank(256, 1024), blank(64, 1024), blank(64))
    assert deep.kind.endswith("in PyTorch")
    with ow.autocast():
        narrow = kernels(ow.linear, x, weight, blank(64))[-1]
    assert ".f32.bf16.bf16" in narrow.assembly() and not narrow.resources().spills


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize("dtype", [ow.float16, ow.float64], ids=str)
def test_the_rarer_ops_compile(arch, dtype):
    """The interpreter accepts more than the compiler does."""

    @ow.primitive
    def rare(x, ids, flags):
        y = ow.sin(x) ** x % ow.round(x).max(1, keepdims=True) + ow.cumsum(x, 1)
        counts = (
            ids // ids.min(0) + (flags.any(1, keepdims=True) < flags) + ids.astype(ow.uint8) * 3
        )
        return ow.scatter_add(y, ids[:, 0], ow.tanh(x @ x)) * ow.rand(x.shape), counts

    given = blank(32, 32, dtype=dtype), blank(32, 32, dtype=np.int64), blank(32, 32, dtype=bool)
    found = [x.resources(arch) for x in kernels(rare, *given) if x.source]
    assert len(found) > 3 and all(x.registers for x in found)


def test_explain_needs_neither_triton_nor_pytorch():
    code = """
        import sys
        sys.modules["triton"] = sys.modules["torch"] = None
        import numpy as np, opwright as ow

        (kernel,) = ow.explain(ow.exp, np.ones(3, "f"), target="triton").kernels
        assert "tl.store" in kernel.source
        for needs_it in (kernel.assembly, lambda: ow.ones(1, device="cuda")):
            try:
                needs_it()
            except ImportError as error:
                print(error.message)
    """
    assert run_python(code).count("pip install 'opwright[gpu]'") == 2
