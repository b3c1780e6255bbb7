"""`ow.profile`. Times are only checked against one another and against the wall clock."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal

import opwright as ow


@ow.primitive
def layer(x, weight):
    return ow.softmax(x @ weight)


def test_each_kernel_has_its_time_bytes_and_lines(tmp_path):
    x, weight = normal(512, 2048), normal(2048, 300)
    expected = layer(x, weight)
    with ow.profile() as profile:
        started = time.perf_counter()
        results = [layer(x, weight) for _ in range(3)]
        elapsed = time.perf_counter() - started
    layer(x, weight)
    assert_equal(results[0], expected)
    product, softmax = profile.kernels
    assert (product.kind, product.calls) == ("matmul 512x2048x300", 3)
    assert product.flops == 3 * 2 * 512 * 2048 * 300 and softmax.bytes == 3 * 2 * expected.nbytes
    assert "ow.softmax(x @ weight)" in softmax.lines[0]
    assert elapsed / 4 < product.seconds + softmax.seconds < elapsed < profile.seconds
    rate = product.flops / product.seconds
    assert product.share_of_limit == pytest.approx(rate / profile.limits.flops_per_second)
    assert "matmul 512x2048x300" in str(profile).splitlines()[2]

    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert [span["name"] for span in spans] == [product.kind, softmax.kind] * 3
    edges = [edge for span in spans for edge in (span["ts"], span["ts"] + span["dur"])]
    assert min(np.diff([0, *edges, profile.seconds * 1e6])) > -1e-3


def test_peak_memory_counts_what_is_alive_at_once():
    x = ow.ones(1 << 20)
    with ow.profile() as outer:
        with ow.profile() as dropped:
            for _ in range(5):
                ow.exp(x)
        with ow.profile() as kept:
            results = [ow.exp(x) for _ in range(5)]
    assert dropped.peak_bytes == pytest.approx(4 << 20, rel=0.01)
    assert kept.peak_bytes == pytest.approx(len(results) * 4 << 20, rel=0.01)
    assert outer.kernels[0].calls == 10


def test_loops_second_tries_and_errors_work_as_without_it():
    gradient = ow.grad(lambda x: ow.where(x > 0, ow.sqrt(x * 3), x).sum())
    with ow.profile() as profile:
        assert_close(ow.jit(gradient)(ow.tensor([-4.0, 0, 3])), [1, 1, 0.5])
        ow.scan(lambda total, x: (total + x, None), ow.zeros(40), ow.ones((50, 40)))
        with pytest.raises(IndexError):
            ow.embedding(ow.tensor([4]), ow.ones((4, 2)))
    assert any(kernel.kind.startswith("50 times") for kernel in profile.kernels)
    assert all(kernel.seconds > 0 for kernel in profile.kernels)


def test_it_follows_pytorchs_backward_pass_to_another_thread_while_it_is_open():
    x = torch.ones(40, requires_grad=True)
    with ow.profile() as profile, ThreadPoolExecutor() as pool:
        early, late = ow.sin(x).sum(), ow.sin(x).sum()
        pool.submit(early.backward).result()
    late.backward()
    assert sum(kernel.calls for kernel in profile.kernels) == 3
