"""The logic of `make gpu-check`, on the interpreter."""

import sys
import time

import pytest
import torch
from on_device import redirect

from bench import gpu_check, gpu_workloads
from bench.ops import OpWorkload

GOOD = OpWorkload("Good", [(3, 37), (37,)], lambda xp, x, w: xp.softmax(x * w))
WRONG = OpWorkload(
    "Wrong", [(3, 37)], lambda xp, x: x * (2.0 if isinstance(x, torch.Tensor) else 2.01)
)


@pytest.fixture
def check(monkeypatch, capsys, tmp_path):
    redirect(monkeypatch, "triton")
    monkeypatch.setattr(gpu_check, "WORKLOADS", {"good": GOOD, "wrong": WRONG})
    monkeypatch.setattr(gpu_check, "copy_bandwidth", lambda device: 1e6)
    monkeypatch.setattr(gpu_check.team, "cores", lambda: 2)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)

    def run(expected_device, *rows, peers=("eager",)):
        claim = f"os.environ['OPWRIGHT_TEST_DEVICE'] == {expected_device!r}"
        (tmp_path / "test_it.py").write_text(f"import os\ndef test(): assert {claim}")
        options = ["--device", "triton-cpu", "--peers", *peers, "--tests", str(tmp_path)]
        return gpu_check.main([*options, "--rows", *rows]), capsys.readouterr().out

    return run


def test_a_sound_run_reports_its_tests_and_each_ratio(check):
    status, out = check("triton-cpu", "good")
    assert status == 0 and "Tests: passed" in out and "times mean nothing" in out
    ratio, ours, eager, limit = map(float, out.splitlines()[-1].split("|")[2:-2])
    assert ratio == pytest.approx(eager / ours, abs=0.011)
    assert limit == pytest.approx(GOOD.bytes / 1e3, 0.01)


def test_failed_tests_wrong_results_and_a_spent_budget_all_fail_it(check, monkeypatch):
    status, out = check("another", "good")
    assert status == 1 and "Tests: failed" in out
    monkeypatch.setattr(gpu_check, "run_together", lambda *_: [0])
    status, out = check("triton-cpu", "wrong", "good")
    assert status == 1 and "failed: ArithmeticError: opwright is off by 5.0e-03" in out
    assert out.splitlines()[-1].count("|") == 7
    monkeypatch.setattr(gpu_check, "TOTAL_SECONDS", 0)
    status, out = check("triton-cpu", "good")
    assert status == 1 and "| Good | not run: out of time |" in out


def test_the_rows_for_a_gpu_pass_their_checks_at_tiny_sizes(check, monkeypatch):
    rows = gpu_workloads.contests(lambda n: 1 if n <= 12 else 4)
    assert next(iter(gpu_workloads.WORKLOADS)) in rows and all(gpu_workloads.WORKLOADS.values())
    monkeypatch.setattr(gpu_check, "WORKLOADS", rows)
    monkeypatch.setattr(gpu_check, "run_together", lambda *_: [0])
    monkeypatch.setattr(gpu_check, "CHECKED_CALL", 1)
    monkeypatch.setattr(gpu_check, "seconds_per_call", lambda runs, _: dict.fromkeys(runs, 1e-3))
    status, out = check("triton-cpu", *rows, peers=("eager", "sdpa"))
    assert status == 0 and out.count("| 1.00 | 1 | 1 |") == len(rows), out
    assert out.count("| SDPA 1 |") == 1


def test_flash_clifford_is_a_peer_whose_results_are_checked(check, monkeypatch, tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops" / "__init__.py").write_text("from .kernels import *")
    (tmp_path / "ops" / "kernels.py").write_text(
        "def fused_gelu_sgp_norm_2d(x, w): return (x * w).softmax(-1)\n"
        "def fused_gelu_sgp_norm_3d(x, w): return x * w"
    )
    monkeypatch.setattr(gpu_check, "WORKLOADS", {"product2d": GOOD, "product3d": GOOD})
    monkeypatch.setattr(gpu_check, "run_together", lambda *_: [0])
    options = ["product2d", "product3d", "--flash-clifford", str(tmp_path)]
    status, out = check("triton-cpu", *options, peers=("flash-clifford",))
    right, wrong = (line.split("|")[-2].split() for line in out.splitlines()[-2:])
    assert status == 1 and right[0] == "flash-clifford" and float(right[1]) > 0
    assert wrong[:3] == ["flash-clifford", "failed:", "ArithmeticError:"]


def test_a_command_past_its_time_is_stopped():
    started = time.monotonic()
    commands = [[sys.executable, "-c", code] for code in ("exit(3)", "import time; time.sleep(99)")]
    assert gpu_check.run_together(commands, "triton-cpu", 1.5) == [3, None]
    assert time.monotonic() - started < 20


def test_it_names_a_gpu_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        gpu_check.main(["--device", "cuda:99"])
    assert "There is no device 'cuda:99'" in capsys.readouterr().err
