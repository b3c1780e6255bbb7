"""Prints how far three workloads raise a fresh process's peak memory, on Linux.

python tools/measure_memory.py
"""

import multiprocessing
from pathlib import Path

import opwright as ow


def attention():
    q, k, v = (ow.randn(1, 4, 16_384, 64, requires_grad=True) for _ in range(3))
    return lambda: ow.attention(q, k, v, causal=True, dropout=0.1).sum().backward()


def cross_entropy():
    x = (ow.randn(8192, 768) / 30).requires_grad_()
    weight = ow.randn(50_257, 768, requires_grad=True)
    labels = ow.randint(50_257, size=8192)

    def losses(x, labels):
        return ow.cross_entropy(ow.linear(x, weight), labels, reduction="none")

    return lambda: ow.chunked(losses, size=256)(x, labels).mean().backward()


def sparse():
    values, x = (ow.randn(10**6, requires_grad=True) for _ in range(2))
    indices = ow.randint(10**6, size=(2, 10**6))
    return lambda: (ow.sparse(indices, values, (10**6, 10**6)) @ x).sum().backward()


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def measure(workload):
    work = workload()
    before = peak_megabytes()
    work()
    print(f"{workload.__name__}: from {before:.0f} MB with its inputs to {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    for workload in (attention, cross_entropy, sparse):
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(workload,))
        process.start()
        process.join()
