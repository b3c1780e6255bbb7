"""Remotes that are silent, stall or are slow, served from this process on loopback."""

import os
import socket
import subprocess
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from opwright import blueprint
from opwright.registry import LayerRegistry, RemoteError

TIMEOUT = 0.5


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    for name in [x for x in os.environ if x.startswith("GIT_") or x.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A registry with one layer, and a bare repository that has it too."""
    folder = tmp_path_factory.mktemp("published")
    node = {"id": "y", "op": "linear", "inputs": ["x"], "options": {"out_features": 2}}
    graph = {"format": 1, "inputs": {"x": {"shape": ["n", 3]}}, "nodes": [node], "outputs": ["y"]}
    weights = {"y.weight": np.ones((2, 3), "f"), "y.bias": np.ones(2, "f")}
    registry = LayerRegistry(folder / "registry")
    registry.register_layer(blueprint.load(graph), domain="a", name="b", weights=weights)
    subprocess.run(["git", "init", "--quiet", "--bare", folder / "remote"], check=True)
    registry.push(folder / "remote")
    return registry, folder / "remote"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server
        server.shutdown(socket.SHUT_RDWR)


def address(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


def serve(listener, repository, pause=0.0, most=None):
    """git's daemon, whose answers go out 64 bytes at a time, and stop after `most`."""
    command = ["git", "daemon", "--inetd", "--export-all", "--enable=receive-pack"]
    command += [f"--base-path={repository.parent}", "--log-destination=none"]

    def answer():
        with suppress(OSError):
            while True:
                with (
                    listener.accept()[0] as client,
                    subprocess.Popen(command, stdin=client, stdout=subprocess.PIPE) as daemon,
                ):
                    sent = 0
                    while piece := daemon.stdout.read1(64):
                        if most is None or (sent := sent + len(piece)) <= most:
                            client.sendall(piece)
                            time.sleep(pause)
                    while most and sent > most and client.recv(4096):
                        pass

    threading.Thread(target=answer, daemon=True).start()
    return f"git://{address(listener)}/{repository.name}"


@pytest.mark.parametrize("kind", ["http", "https", "git", "ssh", "folder"])
def test_a_silent_remote_times_out_by_name(kind, listener, tmp_path, monkeypatch):
    remote = f"{kind}://{address(listener)}/layers"
    monkeypatch.setenv("GIT_SSH_COMMAND", "sleep 60 #")
    if kind == "folder":
        remote = str(tmp_path / "stuck")
        subprocess.run(["git", "init", "--quiet", "--bare", remote], check=True)
        os.mkfifo(f"{remote}/packed-refs")
    before = set(psutil.Process().children(recursive=True))
    registry = LayerRegistry(tmp_path / "registry")
    with pytest.raises(RemoteError, match=f"timed out.*{remote}"):
        (registry.push if kind == "git" else registry.pull)(remote, timeout=TIMEOUT)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_pull_that_stalls_times_out_and_can_be_repeated(published, listener, tmp_path):
    registry, remote = LayerRegistry(tmp_path), serve(listener, published[1], most=900)
    with pytest.raises(RemoteError, match=f"fetch timed out.*{remote}"):
        registry.pull(remote, timeout=2 * TIMEOUT)
    assert registry.pull(published[1]) == ["a:b:1.0.0"]


def test_a_push_that_stalls_is_not_tried_again(published, listener, tmp_path):
    subprocess.run(["git", "init", "--quiet", "--bare", tmp_path / "remote"], check=True)
    (hook := tmp_path / "remote" / "hooks" / "pre-receive").parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\necho >> tries; sleep 4\n")
    hook.chmod(0o755)
    with pytest.raises(RemoteError, match="push timed out"):
        published[0].push(serve(listener, tmp_path / "remote"), timeout=2 * TIMEOUT)
    assert (tmp_path / "remote" / "tries").read_text() == "\n"


def test_a_slow_pull_is_not_cut(published, listener, tmp_path):
    remote, start = serve(listener, published[1], pause=0.08), time.monotonic()
    assert LayerRegistry(tmp_path).pull(remote, timeout=2 * TIMEOUT) == ["a:b:1.0.0"]
    assert time.monotonic() - start > 4 * TIMEOUT


def test_a_password_prompt_is_waited_for(published, tmp_path, monkeypatch):
    (prompt := tmp_path / "askpass").write_text("sleep 1.2\n")
    login = f"sh {prompt}; git upload-pack {published[1]} #"
    monkeypatch.setenv("GIT_SSH_COMMAND", login)
    monkeypatch.setenv("GIT_SSH_VARIANT", "simple")
    registry = LayerRegistry(tmp_path / "registry")
    assert registry.pull("ssh://127.0.0.1/layers", timeout=TIMEOUT) == ["a:b:1.0.0"]


@pytest.mark.parametrize("timeout", [0, None, float("nan")])
def test_a_timeout_is_a_positive_number(timeout, tmp_path):
    with pytest.raises(RemoteError, match="timeout must be a positive number"):
        LayerRegistry(tmp_path).pull(tmp_path, timeout=timeout)
