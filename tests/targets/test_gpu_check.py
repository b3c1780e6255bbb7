"""The logic of `make gpu-check`, on the interpreter."""

import sys
import time

import pytest
import torch
from on_device import redirect

from bench import gpu_check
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

    def run(expected_device, *rows):
        claim = f"os.environ['OPWRIGHT_TEST_DEVICE'] == {expected_device!r}"
        (tmp_path / "test_it.py").write_text(f"import os\ndef test(): assert {claim}")
        options = ["--device", "triton-cpu", "--peers", "eager", "--tests", str(tmp_path)]
        return gpu_check.main([*options, "--rows", *rows]), capsys.readouterr().out

    return run


def test_a_sound_run_reports_its_tests_and_each_ratio(check):
    status, out = check("triton-cpu", "good")
    assert status == 0 and "Tests: passed" in out and "times mean nothing" in out
    ratio, ours, eager, limit = map(float, out.splitlines()[-1].split("|")[2:-1])
    assert ratio == pytest.approx(eager / ours, abs=0.011)
    assert limit == pytest.approx(GOOD.bytes / 1e3, 0.01)


def test_failed_tests_wrong_results_and_a_spent_budget_all_fail_it(check, monkeypatch):
    status, out = check("another", "good")
    assert status == 1 and "Tests: failed" in out
    monkeypatch.setattr(gpu_check, "run_together", lambda *_: [0])
    status, out = check("triton-cpu", "wrong", "good")
    assert status == 1 and "failed: ArithmeticError: opwright is off by 5.0e-03" in out
    assert out.splitlines()[-1].count("|") == 6
    monkeypatch.setattr(gpu_check, "TOTAL_SECONDS", 0)
    status, out = check("triton-cpu", "good")
    assert status == 1 and "| Good | not run: out of time |" in out


def test_a_command_past_its_time_is_stopped():
    started = time.monotonic()
    commands = [[sys.executable, "-c", code] for code in ("exit(3)", "import time; time.sleep(99)")]
    assert gpu_check.run_together(commands, "triton-cpu", 1.5) == [3, None]
    assert time.monotonic() - started < 20


def test_it_names_a_gpu_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        gpu_check.main(["--device", "cuda:99"])
    assert "There is no device 'cuda:99'" in capsys.readouterr().err
