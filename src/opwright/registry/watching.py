"""Running git against a remote for as long as data moves. git has no such limit of its own."""

import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_SECONDS_BETWEEN_LOOKS = 0.2
_ASKS_THE_USER = re.compile(r"^(git-)?credential-|askpass", re.IGNORECASE)


def run_while_moving(
    command: Sequence[str], variables: Mapping[str, str], patience: float
) -> subprocess.CompletedProcess[bytes]:
    """Raises `TimeoutError` after `patience` seconds with no sign of progress."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as messages:
        process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=messages, env=variables
        )
        seen, since = None, time.monotonic()
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=_SECONDS_BETWEEN_LOOKS)
                    break
                family = _family(process)
                state = messages.tell(), [_bytes_moved(x) for x in family]
                if state != seen or any(map(_is_prompting, family)):
                    seen, since = state, time.monotonic()
                elif time.monotonic() - since > patience:
                    raise TimeoutError
        finally:
            # They share our process group, without which they could not ask for a password.
            for member in _family(process):
                with suppress(psutil.Error):
                    member.kill()
            process.communicate()
        output.seek(0)
        messages.seek(0)
        return subprocess.CompletedProcess(
            command, process.returncode, output.read(), messages.read()
        )


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _bytes_moved(process: psutil.Process) -> object:
    """Finer than git's progress lines, which wait for 64 KiB. Not ssh's: it has keep-alives."""
    with suppress(psutil.Error, AttributeError):  # macOS keeps no such count.
        if process.name().startswith("git"):
            counts = process.io_counters()
            return [x for name, x in counts._asdict().items() if not name.endswith("count")]
    return None


def _is_prompting(process: psutil.Process) -> bool:
    """The time that someone takes over a password is not the remote's."""
    with suppress(psutil.Error, OSError):
        # A script's name comes after its interpreter's.
        if any(_ASKS_THE_USER.search(Path(x).name) for x in process.cmdline()[:2]):
            return True
        return any(
            x.readlink() == Path("/dev/tty") for x in Path(f"/proc/{process.pid}/fd").iterdir()
        )
    return False
