"""A full disk or a kill during any kind of save keeps what was there, and leaves no litter."""

import json
import os
import stat

import pytest
import trainees
from helpers import run_python

import opwright as ow
from opwright import files
from opwright.train.journal import Journal

posix = pytest.mark.skipif(os.name != "posix", reason="It needs fork, limits, modes or pipes.")


@posix
def test_every_kind_of_save(tmp_path):
    script = f"import os, interrupted_saves as x; os.chdir({str(tmp_path)!r}); x.main()"
    found = json.loads(run_python(script, PYTHONPATH=trainees.PYTHONPATH))
    ends = [["refused", "kept", 0], ["killed", "kept", 1], ["killed", "kept", 1], ["saved", 0]]
    assert len(found) == 9 and found == dict.fromkeys(found, ends)


def test_only_abandoned_drafts_are_cleared(tmp_path):
    """Of those from other machines, whose locks may not show here, only the old ones go."""
    old, recent, strange = (
        tmp_path / x for x in (".a.opwright.partial", ".b.opwright.partial", ".c.partial")
    )
    with files.replacing(tmp_path / "slow") as draft:
        draft.write_bytes(b"whole")
        for folder in (old, recent, strange):
            folder.mkdir()
        for folder in (old, strange, draft, draft.parent):
            os.utime(folder, (0, 0))
        files._sweep.cache_clear()
        ow.save(1, tmp_path / "quick")
    assert (tmp_path / "slow").read_bytes() == b"whole"
    assert set(tmp_path.glob(".*")) == {recent, strange}


@posix
def test_a_save_keeps_the_mode_and_replaces_only_files(tmp_path):
    ow.save(1, path := tmp_path / ("a" * 250))
    path.chmod(0o600)
    ow.save(2, path)
    assert ow.load(path) == 2 and stat.S_IMODE(path.stat().st_mode) == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a device or a pipe"):
        ow.save(1, tmp_path / "pipe")


def test_restarts_before_the_first_step_keep_the_old_log(tmp_path):
    journal = Journal(tmp_path)
    journal.append(record := {"step": 1, "loss": 2.0})
    assert journal.rewind(0) == journal.rewind(0) == []
    assert json.loads((tmp_path / "log.old.jsonl").read_bytes()) == record
