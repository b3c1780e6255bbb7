"""Pushing and pulling. A remote's branch holds entries under the paths they have in a registry."""

import hashlib
import io
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from opwright.registry.errors import RemoteError
from opwright.registry.git import Remote, Repository, SilenceError
from opwright.registry.manifest import LARGEST_MANIFEST, MANIFEST, Manifest
from opwright.registry.names import LAYERS, Requirement
from opwright.registry.store import Store
from opwright.registry.transfers import Source, Transfer, conflict, receive

_MOST_PUSHES = 50
_MOST_REFUSALS = 3
"""While the branch stays as it was. Another writer may only have had it locked."""
_BUFFERED_BYTES, _SLOWEST_BYTES_A_SECOND = 8 << 20, 16 << 10
"""The end of a push drains from ssh's and the network's buffers, where git cannot see it move."""
_FETCHED = "refs/fetched"
_ATTRIBUTES = f"{LAYERS}/.gitattributes"


def pull(store: Store, remote: Remote, requirements: Sequence[Requirement]) -> list[str]:
    with _repository(store, remote) as repository:
        branch = _Branch(repository)
        if branch.tip is None and branch.others:
            others = ", ".join(branch.others[:10])
            raise RemoteError(f"{remote} has no branch {remote.branch}. It has {others}.")
        return receive(store, branch, requirements)


def push(store: Store, remote: Remote, requirements: Sequence[Requirement]) -> list[str]:
    """Whoever loses a race builds the commit again on top of the winner's."""
    with _repository(store, remote) as repository:
        tips: list[str | None] = []
        while True:
            branch, transfer = _Branch(repository), Transfer(store, requirements)
            tips.append(branch.tip)
            if not (commit := _commit(store, branch, transfer)):
                break
            options = ["--progress", "--no-signed", "--recurse-submodules=no", *remote.push_options]
            size = sum(x.stat().st_size for y in transfer.moved for x in store.path(y).iterdir())
            grace = min(size, _BUFFERED_BYTES) / _SLOWEST_BYTES_A_SECOND
            try:
                target = f"{commit}:{remote.ref}"
                repository.exchange("push", *options, "--", remote.url, target, grace=grace)
                repository.run("update-ref", _FETCHED, commit)
                break
            except SilenceError:
                raise
            except RemoteError:
                if tips.count(branch.tip) == _MOST_REFUSALS or len(tips) == _MOST_PUSHES:
                    raise
            time.sleep(random.SystemRandom().uniform(0.02, 0.1) * min(len(tips), 10))
    return transfer.outcome()


@contextmanager
def _repository(store: Store, remote: Remote) -> Iterator[Repository]:
    """It is kept, so that the next fetch brings only what is new."""
    name = hashlib.sha256(remote.url.encode()).hexdigest()[:16]
    with store.lock(name):
        yield Repository(store.local_folder(f"remote-{name}"), remote)


class _Branch(Source):
    """The remote's branch as it is now."""

    def __init__(self, repository: Repository) -> None:
        self.repository, remote = repository, repository.remote
        refs = repository.exchange("ls-remote", "--heads", "--", remote.url).split()[1::2]
        self.others = [x.removeprefix("refs/heads/") for x in refs]
        self.tip: str | None = None
        self.blobs: dict[str, str] = {}
        self.paths: set[str] = set()
        sizes = {}
        if remote.ref in refs:
            options = ["--progress", "--no-tags", "--no-recurse-submodules"]
            repository.exchange("fetch", *options, "--", remote.url, f"+{remote.ref}:{_FETCHED}")
            self.tip = repository.text("rev-parse", _FETCHED)
            listing = repository.run("ls-tree", "-r", "-l", "-z", "--full-tree", self.tip)
            for line in listing.decode(errors="replace").split("\0")[:-1]:
                facts, path = line.split("\t", 1)
                mode, _, blob, size = facts.split()
                self.paths.add(path)
                if mode in ("100644", "100755"):
                    self.blobs[path], sizes[path] = blob, int(size)
        super().__init__(str(remote), self.paths, sizes)
        manifests = (f"{x.path}/{MANIFEST}" for x in self.ids())
        small = [x for x in manifests if x in sizes and sizes[x] <= LARGEST_MANIFEST]
        self._manifests = self._contents(small) if small else {}

    def _contents(self, paths: list[str]) -> dict[str, bytes]:
        """By one process, however many there are."""
        asked = "".join(f"{self.blobs[x]}\n" for x in paths).encode()
        answer = io.BytesIO(self.repository.run("cat-file", "--batch=%(objectsize)", feed=asked))
        return {path: answer.read(int(answer.readline()) + 1)[:-1] for path in paths}

    def _read(self, path: str) -> bytes:
        return self._manifests[path]

    def _copy(self, path: str, target: Path) -> None:
        with target.open("wb") as file:
            self.repository.run("cat-file", "blob", self.blobs[path], into=file)


def _commit(store: Store, branch: _Branch, transfer: Transfer) -> str | None:
    """The branch with the entries that it lacks, if there are any."""
    repository, present = branch.repository, set(branch.ids())
    blobs: dict[str, str] = {}

    def move(manifest: Manifest) -> bool:
        entry = manifest.id
        if entry in present:
            if branch.manifest(entry).checksum != manifest.checksum:
                raise conflict(entry, store, branch)
            return False
        for folder in map(Path.as_posix, Path(entry.path).parents):
            if folder in branch.paths:
                raise RemoteError(f"{entry} cannot go to {branch}, where {folder} is no folder.")
        names = [MANIFEST, *store.verified(entry).files]
        files = [str(store.path(entry) / name) for name in names]
        hashes = repository.text("hash-object", "-w", "--no-filters", "--", *files).split()
        blobs.update(zip((f"{entry.path}/{name}" for name in names), hashes, strict=True))
        return True

    transfer.run(move)
    if not blobs:
        return None
    if _ATTRIBUTES not in branch.paths:
        # So that a plain clone passes its checksums too, whatever its line endings.
        blobs[_ATTRIBUTES] = repository.text("hash-object", "-w", "--stdin", feed=b"* -text\n")
    (repository.folder / "index").unlink(missing_ok=True)
    repository.run("read-tree", branch.tip or "--empty")
    rows = "".join(f"100644 {blob}\t{path}\0" for path, blob in blobs.items())
    repository.run("update-index", "-z", "--index-info", feed=rows.encode())
    names = list(map(str, transfer.moved))
    subject = names[0] if len(names) == 1 else "\n".join([f"{len(names)} entries", "", *names])
    return repository.commit(repository.text("write-tree"), branch.tip, f"Publish {subject}\n")
