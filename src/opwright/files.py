"""Writing a file so that a crash leaves either the old one or the new one."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DRAFT = ".partial"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` if the block ends without an error.

    A `durable` file reaches the disk first, and so also survives a power cut.
    """
    path = path.resolve()  # A link should go on pointing at the file.
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}, since there is no folder {path.parent}.")
    with scratch_beside(path) as folder:
        draft = folder / path.name
        yield draft
        if durable:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden folder on the same disk, for as long as the block lasts."""
    with tempfile.TemporaryDirectory(_DRAFT, f".{path.name}.", path.parent) as folder:
        yield Path(folder)


def remove_drafts(path: Path) -> None:
    """Clears away what killed writers of `path` left behind. No other may be at work."""
    for folder in path.parent.glob(f".{glob.escape(path.name)}.*{_DRAFT}"):
        shutil.rmtree(folder)
