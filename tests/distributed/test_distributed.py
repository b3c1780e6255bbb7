"""Two processes under `torchrun`, on loopback."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from helpers import assert_close, assert_equal
from trainees import PYTHONPATH, partly_labelled_step, train, unsharded_step

import opwright as ow

PRELUDE = """
import os, signal, sys
sys.modules["matplotlib"] = None
import numpy as np, opwright as ow, trainees
from opwright import data, distributed
rank = distributed.get_rank()

def at(step, number):
    is_doomed = rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    return lambda n: is_doomed and n == step and signal.raise_signal(number)
"""


@pytest.fixture
def torchrun(tmp_path):
    def run(script, *options):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options]
        command += ["--standalone", "--local-addr=127.0.0.1", "script.py"]
        variables = os.environ | {"PYTHONPATH": PYTHONPATH}
        return subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=200
        )

    return run


def log_of(folder):
    return list(map(json.loads, (folder / "log.jsonl").read_text().splitlines()))


def test_two_processes_match_one_with_the_doubled_batch(torchrun, tmp_path):
    result = torchrun("""
        for name, parts in {"plain": 1, "accumulated": 2}.items():
            trainee = trainees.train(name, batch=4 // parts, accumulate=parts)
            ow.save(trainee.model.state_dict(), f"{name} {rank}")

        found = {"unsharded": trainees.unsharded_step()}
        found["partly labelled"] = trainees.partly_labelled_step(4)
        ow.seed(rank)
        found["split"] = list(data.random_split(range(20), [5, 15])[0])
        distributed.gradients.BUCKET_BYTES = 40
        shapes = [(7, "f"), (9, ow.bfloat16), ((3, 2), "f"), ((), ow.float64), (2, "f")]
        weights = [ow.randn(shape, dtype=dtype, requires_grad=True) for shape, dtype in shapes]
        distributed.broadcast([*weights, counts := ow.tensor(np.int16([rank + 5]))])
        assert counts.item() == 5
        for x in weights[: 3 + rank]:
            x.grad = ow.full(x.shape, 1 + 2 * rank, x.dtype)
        distributed.average_gradients(weights)
        found["weights"], found["grads"] = weights, [x.grad for x in weights]
        found["gathered"] = distributed.gather({"rank": rank, "x": ow.ones(5 * rank, ow.bfloat16)})
        try:
            trainees.train("plain")
        except ow.Error as error:
            found["refusal"] = error.message
        try:
            trainees.train("stopped", 4, on_step=at(5, signal.SIGTERM))
        except SystemExit as error:
            found["exit"] = error.code
        ow.save(found, f"found {rank}")
    """)
    assert result.returncode == 0, result.stderr
    one = train(batch=8)
    for name in ("plain", "accumulated"):
        assert (tmp_path / f"{name} 0").read_bytes() == (tmp_path / f"{name} 1").read_bytes()
        for key, value in ow.load(tmp_path / f"{name} 0").items():
            assert_close(value, one.model.state_dict()[key], 1e-5)
        for found, expected in zip(log_of(tmp_path / name), one.history, strict=True):
            assert found["loss"] == pytest.approx(expected["loss"], 1e-5)
            assert found.get("validation", {}) == pytest.approx(
                expected.get("validation", {}), 1e-5
            )

    first, second = (ow.load(tmp_path / f"found {rank}") for rank in range(2))
    assert first["split"] == second["split"]
    for found in (first, second):
        assert found["unsharded"] == unsharded_step()
        assert_close(found["partly labelled"], partly_labelled_step(8))
        for ours, theirs in zip(found["weights"], first["weights"], strict=True):
            assert_equal(ours, theirs)
        means = [
            x if x is None else np.unique(x.astype(ow.float32)).tolist() for x in found["grads"]
        ]
        assert means == [[2], [2], [2], [1.5], None]
        assert [(x["rank"], x["x"].tolist()) for x in found["gathered"]] == [(0, []), (1, [1] * 5)]
        assert "already holds a checkpoint" in found["refusal"] and found["exit"] == 143
    assert ow.load(tmp_path / "stopped" / "checkpoint.safetensors")["step"] == 6


def test_a_job_resumes_after_one_of_its_processes_is_killed(torchrun, tmp_path):
    script = """
        options = dict(batch=4, dropout=0.2, checkpoint_every=3, resume=True, progress=True)
        trainees.train("unbroken", **options)
        trainees.train("killed", on_step=at(11, signal.SIGKILL), **options)
    """
    result = torchrun(script, "--max-restarts=1")
    assert result.returncode == 0, result.stderr
    assert "Resuming from step 9" in result.stderr
    for name in ("checkpoint.safetensors", "log.jsonl"):
        assert (tmp_path / "killed" / name).read_bytes() == (
            tmp_path / "unbroken" / name
        ).read_bytes()


def test_a_script_may_bring_its_own_process_group(torchrun, tmp_path):
    """Its group has no backend for CPUs, and it alone says which process is which."""
    result = torchrun("""
        import torch.distributed as library
        from opwright.ir.dtypes import SUPPORTED

        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        place = f"file://{os.getcwd()}/store"
        library.init_process_group("cuda:gloo", place, rank=rank, world_size=2)
        buffers = [ow.tensor(np.full(3, 1 - rank, dtype)) for dtype in SUPPORTED]
        distributed.broadcast(buffers)
        assert all(x.tolist() == [1] * 3 for x in buffers)
        ow.save(trainees.partly_labelled_step(4), f"found {rank}")
        assert distributed.gather(rank) == [0, 1]
        library.destroy_process_group()
    """)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert_close(ow.load(tmp_path / f"found {rank}"), partly_labelled_step(8))
