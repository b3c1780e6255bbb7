"""The `git` program, on a bare repository of our own.

Nothing is ever checked out, so no filter, link or line-ending rule of a remote takes effect.
"""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from opwright.registry.errors import RemoteError
from opwright.registry.names import shown
from opwright.registry.watching import run_while_moving

_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "fetch.unpackLimit": "1",  # A pack that is kept whole reports its progress in bytes.
    "gc.auto": "0",
    "maintenance.auto": "false",
    "protocol.ext.allow": "never",
    "receive.denyCurrentBranch": "refuse",
}
_GIT = ["git", *(word for pair in _SETTINGS.items() for word in ("-c", "=".join(pair)))]
_OF_ANOTHER_REPOSITORY = re.compile(
    "GIT_(DIR|COMMON_DIR|WORK_TREE|INDEX_FILE|NAMESPACE|OBJECT_DIRECTORY|QUARANTINE_PATH"
    "|ALTERNATE_OBJECT_DIRECTORIES|SHALLOW_FILE|GRAFT_FILE|PREFIX)"
)
_PROGRESS = re.compile(r"\d+% \(|^(remote: )?\w+ objects: \d|\(delta \d+\)|^Delta compression")


class SilenceError(RemoteError):
    """A remote that is not worth trying again at once."""


class Remote:
    def __init__(self, location: str | os.PathLike[str], branch: str, timeout: float) -> None:
        text = os.fspath(location) if isinstance(location, os.PathLike) else location
        if not isinstance(text, str) or not text or text[0] == "-" or not text.isprintable():
            raise RemoteError(f"{shown(text)} is not a git remote. Give a URL or a folder.")
        if not isinstance(branch, str) or not re.fullmatch(r"\w[\w-]*([./]\w[\w-]*)*", branch):
            raise RemoteError(f"{shown(branch)} is not the name of a branch.")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise RemoteError(f"The timeout must be a positive number, not {shown(timeout)}.")
        self.timeout = timeout
        # As git tells them apart.
        is_url = isinstance(location, str) and re.match(r"[^/\\]{2,}:", text) is not None
        self.url = text if is_url else os.path.abspath(os.path.expanduser(text))
        self.is_here = not is_url or text.startswith("file://")
        self.branch, self.ref = branch, f"refs/heads/{branch}"

    def __str__(self) -> str:
        return _without_passwords(self.url)

    @property
    def push_options(self) -> list[str]:
        """A repository on this machine would otherwise run its hooks as this user."""
        return [f"--receive-pack={' '.join(_GIT)} receive-pack"] if self.is_here else []


def _without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _inherited() -> dict[str, str]:
    return {x: y for x, y in os.environ.items() if not _OF_ANOTHER_REPOSITORY.fullmatch(x)}


class Repository:
    def __init__(self, folder: Path, remote: Remote) -> None:
        """The caller holds the folder's lock."""
        self.folder, self.remote = folder, remote
        for stale in (*folder.glob("*.lock"), *folder.glob("refs/**/*.lock")):
            stale.unlink()
        for partial in folder.glob("objects/pack/tmp_*"):
            partial.unlink()
        self.run("init", "--bare", "--quiet", "--template=")

    def run(
        self,
        *words: str,
        feed: bytes = b"",
        into: IO[bytes] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> bytes:
        try:
            done = subprocess.run(
                self._command(words),
                input=feed,
                stdout=into or subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**_inherited(), **(variables or {})},
            )
        except FileNotFoundError:
            raise RemoteError("Pushing and pulling need the git program on the PATH.") from None
        return self._output(words[0], done)

    def exchange(self, *words: str, grace: float = 0) -> str:
        """A command that talks to the remote, which may be silent for `grace` further seconds."""
        patience = self.remote.timeout + grace
        try:
            done = run_while_moving(self._command(words), _inherited(), patience)
        except TimeoutError:
            raise SilenceError(
                f"git {words[0]} timed out, since nothing came from {self.remote} for "
                f"{patience:.3g} s. If it is only slow to answer, give a longer timeout."
            ) from None
        return self._output(words[0], done).decode(errors="replace")

    def _command(self, words: Sequence[str]) -> list[str]:
        return [*_GIT, f"--git-dir={self.folder}", *words]

    def _output(self, verb: str, done: subprocess.CompletedProcess[bytes]) -> bytes:
        if done.returncode:
            text = done.stderr.decode(errors="replace").split("\n\n")[0]
            lines = [x.strip() for x in text.splitlines() if not _PROGRESS.search(x.strip())]
            said = " ".join(x for x in lines if not x.startswith("hint:"))
            message = f"git {verb} failed for {self.remote}: {_without_passwords(said)}"
            raise RemoteError(message)
        return done.stdout

    def text(self, *words: str, feed: bytes = b"") -> str:
        return self.run(*words, feed=feed).decode(errors="replace").strip()

    def commit(self, tree: str, parent: str | None, message: str) -> str:
        """Under the user's own name, if git knows it."""
        words = ["commit-tree", "--no-gpg-sign", *(["-p", parent] if parent else []), tree]
        variables: dict[str, str] = {}
        for role in ("AUTHOR", "COMMITTER"):
            try:
                self.run("var", f"GIT_{role}_IDENT")
            except RemoteError:
                variables |= {f"GIT_{role}_NAME": "Opwright", f"GIT_{role}_EMAIL": "none@invalid"}
        return self.run(*words, feed=message.encode(), variables=variables).decode().strip()
