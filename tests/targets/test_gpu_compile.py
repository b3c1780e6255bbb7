"""The kernels compile for real GPUs, which needs none."""

import numpy as np
import pytest
from helpers import run_python

import opwright as ow
from bench.resources import SHARED_BYTES, needs
from bench.workloads import WORKLOADS


def blank(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape).copy()


def kernels(function, *args, **options):
    return ow.explain(function, *args, target="triton", **options).kernels


@pytest.mark.parametrize(
    ("row", "arch"),
    [(row, "sm_90") for row in WORKLOADS]
    + [(row, arch) for row in ("snake", "norm", "mlp") for arch in ("sm_80", "gfx942")],
)
def test_each_workload_fits_its_gpu(row, arch, record_property):
    found = needs(WORKLOADS[row], arch)
    record_property("resources", f"{row} on {arch}: {found}")
    assert found.kernels or row == "matmul"
    assert found.shared_bytes <= SHARED_BYTES[arch]
    assert found.spills == 0 or arch != "sm_90"


@pytest.mark.parametrize("row", ["product2d", "product3d"])
def test_the_weighted_product_is_one_kernel_each_way_with_no_atomics(row):
    (report,) = WORKLOADS[row].reports()
    large = [x for x in report.kernels if x.bytes > WORKLOADS[row].bytes / 10]
    assert [x.phase for x in large] == ["forward", "backward"]
    assert sum(x.bytes for x in report.kernels) < 1.1 * WORKLOADS[row].bytes
    assert not any("atomic" in x.source for x in report.kernels)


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
