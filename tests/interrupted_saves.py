"""Makes each kind of save fail part of the way, in the present folder. It prints what was left."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np

import opwright as ow
from opwright import data, networks
from opwright.gpt import GPT, GPTConfig
from opwright.registry import LayerRegistry
from opwright.train.journal import Journal


def publish(folder, n):
    layer = networks.Neuron(2, 2)
    LayerRegistry(folder).register_layer(layer, domain="a", name="b", version=f"{n}.0.0")


def receive(folder, n):
    if n == 1:
        publish(folder, n)
    else:
        LayerRegistry(folder).import_archive("export/a")


def log(folder, n):
    for step in range(1, 99) if n == 1 else ():
        Journal(folder).append({"step": step, "loss": 1.0})
    Journal(folder).rewind(100 - n * n)


def model(folder, n):
    GPT(GPTConfig(vocab_size=n, layers=1, width=4)).save_pretrained(folder)


SAVES = {
    "state": lambda folder, n: ow.save(np.full(999, n), folder / "a"),
    "checkpoint": lambda folder, n: Journal(folder).save({"model": np.full(999, n)}),
    "log": log,
    "model": model,
    "network": lambda folder, n: networks.Neuron(30, 30).save(folder / "a"),
    "tokens": lambda folder, n: data.write_tokens(folder / "a", [[n] * 999], 9),
    "export": lambda folder, n: LayerRegistry("source").export("demo:first", folder / "a"),
    "publishing": publish,
    "receiving": receive,
}


def left_in(folder):
    """The files that readers see, and the number of drafts."""
    drafts = [*folder.glob(".*.partial"), *folder.glob(".local/drafts/*")]
    paths = (x for x in folder.rglob("*") if x.is_file() and {*x.parents}.isdisjoint(drafts))
    return {x: x.read_bytes() for x in paths}, len(drafts)


def attempt(save, folder, most_bytes, on_excess):
    if os.fork() == 0:
        signal.signal(signal.SIGXFSZ, on_excess)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        try:
            save(folder, 2)
        except OSError:
            os._exit(7)
        os._exit(0)
    return {0: "saved", 7: "refused", -signal.SIGXFSZ: "killed"}.get(
        os.waitstatus_to_exitcode(os.wait()[1])
    )


def main():
    shutil.copytree(Path(__file__).parent / "fixtures" / "registry-format-1", "source")
    found = {}
    for name, save in SAVES.items():
        (folder := Path(name)).mkdir()
        save(folder, 1)
        before, _ = left_in(folder)
        # Left to its default, the signal kills the writer in the middle of a write.
        for way in (signal.SIG_IGN, signal.SIG_DFL, signal.SIG_DFL):
            end, (now, drafts) = attempt(save, folder, 300, way), left_in(folder)
            found.setdefault(name, []).append([end, "kept" if now == before else "lost", drafts])
        found[name].append([attempt(save, folder, 1 << 30, way), left_in(folder)[1]])
    print(json.dumps(found))
