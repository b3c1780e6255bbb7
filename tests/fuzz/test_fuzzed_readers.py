"""Damaged files give a result or a clear error, with little memory and time.

`make fuzz` runs the long form. OPWRIGHT_TEST_SEEDS, as "first:end", chooses the seeds.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trainees

FIRST, END = map(int, os.environ.get("OPWRIGHT_TEST_SEEDS", "0:5").split(":"))
INPUTS_FOR_A_SEED = {
    "cortex_check": 10,
    "cortex_run": 10,
    "cortex_call": 6,
    "cortex_repl": 2,
    "blueprint_json": 12,
    "state": 10,
    "checkpoint": 3,
    "command_checkpoint": 3,
    "gpt_folder": 6,
    "tokenizer": 10,
    "network": 8,
    "registry_entry": 3,
    "registry_archive": 8,
    "idx": 10,
    "token_file": 10,
    "training_text": 2,
}


@pytest.mark.skipif(os.name != "posix", reason="The caps are POSIX's limits and timers.")
def test_every_input_is_read_or_refused():
    ranges = [x for name, n in INPUTS_FOR_A_SEED.items() for x in (name, f"{FIRST * n}:{END * n}")]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzzed_readers.py"), *ranges],
        env=os.environ | {"PYTHONPATH": trainees.PYTHONPATH, "OPWRIGHT_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = {x["reader"]: x for x in map(json.loads, done.stdout.splitlines())}
    assert reports.keys() == INPUTS_FOR_A_SEED.keys()
    assert {name: x["faults"] for name, x in reports.items() if x["faults"]} == {}
    # Were everything refused, the inputs would say nothing of the code behind the first check.
    read, refused = (sum(x.get(key, 0) for x in reports.values()) for key in ("read", "refused"))
    assert min(read, refused) > (read + refused) / 20
