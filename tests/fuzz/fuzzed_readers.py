"""Feeds damaged files to Opwright's readers, in a process with little memory and time.

    python tests/fuzzed_readers.py READER FIRST:END [READER FIRST:END ...]

It prints a line of JSON for each reader, with the faults that it found.
"""

import contextlib
import faulthandler
import functools
import gzip
import hashlib
import io
import json
import os
import random
import re
import resource
import shutil
import signal
import struct
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors.numpy
import trainees
from fuzz import mutations
from fuzz.random_blueprints import RandomBlueprint

import opwright as ow
from opwright import blueprint, cortex, data, networks
from opwright.cli import blueprints, language, text
from opwright.cortex.basics import BASICS
from opwright.cortex.derivatives import DERIVATIVES
from opwright.cortex.repl import Repl
from opwright.cortex.tensors import LIBRARY
from opwright.gpt import GPT, BPETokenizer, GPTConfig, Tokenizer
from opwright.registry import LayerRegistry

MEMORY = 2 << 30
SECONDS = 5
"""Of the processor's time for one input, so a busy machine does not count."""
FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
ENTRY = "layers/demo/first/1.0.0"
RAW = re.compile(r"\b(Assertion|Key|Index|Recursion|UnboundLocal)Error\b")
READERS = {}


def reader(function):
    """It writes a damaged input into an empty folder, and returns the call that reads it."""
    READERS[function.__name__] = function
    return function


def once(make):
    """A sound input, made in a folder of its own."""
    return functools.cache(lambda: make(Path(tempfile.mkdtemp(dir="."))))


class Overtime(BaseException):
    pass


def within(seconds, call):
    def stop(*_):
        raise Overtime

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        call()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


# Cortex

PROGRAMS = [
    """let words := split["to be or not to be"]
    let counts := {"to": 0, "be": 0, "or": 0, "not": 0}
    for word in words | counts[word] += 1 ^
    for [key in counts] { print[upper[key], key_value, substring[key, 0, 1] + "\\t"] }
    """,
    """/* Sums. */ let LIMIT :: 6
    func fib[n: number] -> number {
      if [n < 2] { return n } else if [n == 2 || false] { return[1] }
      else { return fib[n - 1] + fib[n: n - 2] }
    }
    let xs: array[number] := []
    while [len[xs] < LIMIT] | xs := push[xs, fib[len[xs]] % 4]; continue ^ // Six.
    print[xs, max[xs], pop[xs] ** 2, 2..5, range[0, 1, 0.25], !null, str[-7 / 2]]
    """,
    """let t := tensor[[1, 2], [3, 4], requires_grad: true]
    let grid := [[0, 1], [2, 3]]
    grid[1][0] := t.shape[0]
    func f[x] | return sum[x * x] ^
    print[∇[f[t], t], t[1, 0:2], t[..., null], zeros[2, 3].T, grid == [1]]
    """,
]


def _program(rng, folder):
    (folder / "a.ctx").write_bytes(mutations.of_program(rng, rng.choice(PROGRAMS)))
    return folder / "a.ctx"


def _for_a_moment(call):
    """A program may loop for ever, but it must then stop when it is asked to."""
    with contextlib.suppress(Overtime):
        within(0.5, call)


@reader
def cortex_check(rng, folder):
    path = _program(rng, folder)

    def read():
        for problem in cortex.check(path):
            raise problem

    return read


@reader
def cortex_run(rng, folder):
    path = _program(rng, folder)
    return lambda: _for_a_moment(lambda: cortex.Interpreter().run(path))


@functools.cache
def _builtins():
    """Those that touch no file, no remote and no setting of the process."""
    names = {*BASICS, *DERIVATIVES, *LIBRARY, "create_neuron", "dense_layer", "update_parameters"}
    return sorted(names - {"save", "load", "set_num_threads"})


@reader
def cortex_call(rng, folder):
    values = ["0", "1", "-1", "2", "0.5", "1e18", "1e308", "null", "true", '"a"', '"int8"', "[]"]
    values += ["[1, 2]", "[[1], [2, 3]]", "{}", '{"a": t}', "f", "[t, t]", "zeros[0]", *"tttttt"]
    call = f"{rng.choice(_builtins())}[{', '.join(rng.choices(values, k=rng.randint(0, 3)))}]"
    program = f"let t := tensor[[1, 2], [3, 4], requires_grad: true]; func f[x] | x ^; str[{call}]"
    return lambda: cortex.Interpreter().run(program)


@reader
def cortex_repl(rng, folder):
    typed = _program(rng, folder).read_bytes()
    sys.stdin = io.TextIOWrapper(io.BytesIO(typed), "utf-8", "surrogateescape")
    return lambda: _for_a_moment(Repl().run)


# Blueprints


@functools.cache
def _blueprint(number):
    if number:
        return RandomBlueprint(number).document
    return json.loads((FIXTURES / "blueprint-format-1.json").read_bytes())


@functools.cache
def _catalogue():
    return blueprint.catalogue()


def _any_node(rng):
    """An op of the catalogue, with options that no sound blueprint would give it."""
    name, op = rng.choice(sorted(_catalogue().items()))
    values = [*mutations.ODD, *[-2, -1, 0, 1, 2, 4, 4096, 2**22, "n", "n*n", "n-9", "int8"] * 3]
    shape = rng.choice([[], [0], [4], ["n", 4], ["n", 4, 4], [2, 4, 4, 4], [2**20, 2**20], None])
    options = {
        key: rng.choice([rng.choice(values), rng.choices(values, k=rng.randint(1, 3))])
        for key in op["options"]
        if rng.random() < 0.5
    }
    inputs = rng.choices(["x", "x", "x", "i", 2, 1e308, None], k=rng.randint(0, len(op["inputs"])))
    return {
        "format": 1,
        "inputs": {"x": {"shape": shape}, "i": {"shape": shape, "dtype": "int64"}},
        "nodes": [{"id": "y", "op": name, "inputs": inputs, "options": options}],
        "outputs": [rng.choice(["y", "y", "y.0"])],
    }


@reader
def blueprint_json(rng, folder):
    path, way = folder / "a.json", rng.random()
    if way < 0.4:
        path.write_text(json.dumps(_any_node(rng)), "utf-8")
    else:
        document = _blueprint(0 if way < 0.8 else rng.randrange(40))
        path.write_bytes(mutations.of_json(rng, document, rng.sample(sorted(_catalogue()), 20)))
    draw, as_json = rng.choice([(None, False), (None, True), ("mermaid", False)])
    return lambda: blueprints._report(path, {}, draw, as_json)


# Checkpoints and models


@reader
def state(rng, folder):
    source = rng.choice([FIXTURES / "state-format-1.safetensors", _gpt2() / "model.safetensors"])
    mutations.of_stored(rng, source, folder / "state")
    return lambda: repr(ow.load(folder / "state"))


@once
def _run(folder):
    trainees.train(folder, steps=7, patience=9, validate_every=3)
    return folder


def _damage_log(rng, folder):
    lines = (folder / "log.jsonl").read_bytes().splitlines()
    at = rng.randrange(len(lines))
    lines[at] = mutations.of_json(rng, json.loads(lines[at]))
    (folder / "log.jsonl").write_bytes(b"\n".join(lines))


@reader
def checkpoint(rng, folder):
    shutil.copytree(_run(), folder, dirs_exist_ok=True)
    path, parts = folder / "checkpoint.safetensors", ("best", "loader", "scheduler", "scaler")
    if rng.random() < 0.15:
        _damage_log(rng, folder)
    else:
        mutations.of_stored(rng, path, path, rng.choice([(), parts]))

    def read():
        history = trainees.train(folder, steps=9, patience=9, resume=True).history
        # What the plot reads. Drawing it would take most of the time.
        losses = [y["loss"] for x in history for y in (x, x.get("validation", x))]
        assert np.array([*losses, *(x["step"] for x in history)], float).ndim == 1

    return read


@once
def _command_run(folder):
    (folder / "text").write_text("to be or not to be\n" * 10, "utf-8")
    sizes = {"steps": 1, "layers": 1, "heads": 1, "width": 4, "context": 4, "batch": 2}
    language.train(folder / "text", folder, sizes, False, "cpu")
    (folder / "model.safetensors").unlink()
    return folder


@reader
def command_checkpoint(rng, folder):
    shutil.copytree(_command_run(), folder, dirs_exist_ok=True)
    path = folder / "checkpoint.safetensors"
    mutations.of_stored(rng, path, path, rng.choice([(), ("notes",), ("notes",)]))
    if rng.random() < 0.5:
        return lambda: language.load(str(folder))
    return lambda: language.train(folder / "text", folder, {"steps": 1}, True, "cpu")


@once
def _gpt2(folder):
    sizes = {"vocab_size": 260, "n_positions": 4, "n_layer": 1, "n_head": 2, "n_embd": 4}
    more = {"resid_pdrop": 0.1, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"}
    (folder / "config.json").write_text(json.dumps(sizes | more | {"n_inner": None}), "utf-8")
    model = GPT(GPTConfig(vocab_size=260, context=4, layers=1, heads=2, width=4, bias=True))
    weights = {k: (x.T if ".c_" in k else x).numpy().copy() for k, x in model.state_dict().items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    definition = BPETokenizer.train("to be or not to be", 260).to_dict()["bpe"]
    (folder / "tokenizer.json").write_text(definition, "utf-8")
    return folder


def _use(tokenizer):
    tokenizer.encode(tokenizer.decode(range(min(tokenizer.vocab_size, 300))))


@reader
def gpt_folder(rng, folder):
    source = rng.choice([_gpt2(), FIXTURES / "model-format-1", FIXTURES / "model-format-2"])
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path, config = folder / "model.safetensors", folder / "config.json"
    if config.exists() and rng.random() < 0.7:
        config.write_bytes(mutations.of_json(rng, json.loads(config.read_bytes())))
    else:
        parts = ("config", "config", "tokenizer", "activation") * (source.name == "model-format-2")
        mutations.of_stored(rng, path, path, rng.choice([(), parts]))

    def read():
        model = GPT.from_pretrained(folder)
        _use(Tokenizer.from_pretrained(folder))
        # New sizes need new kernels, which are no part of reading.
        within(6 * SECONDS, lambda: list(model.stream([0], 1, temperature=0)))

    return read


@reader
def tokenizer(rng, folder):
    shutil.copytree(_gpt2(), folder, dirs_exist_ok=True)
    facts = json.loads((folder / "tokenizer.json").read_bytes())
    words = ["WordLevel", "WordPiece", "Unigram", "Metaspace", "Sequence", "Precompiled", "Strip"]
    if rng.random() < 0.6:  # The vocabulary would otherwise take nearly every blow.
        vocabulary = facts["model"].pop("vocab")
        damaged = mutations.of_json(rng, facts | {"model": facts["model"] | {"vocab": "V"}}, words)
        damaged = damaged.replace(b'"V"', json.dumps(vocabulary).encode())
    else:
        damaged = mutations.of_json(rng, facts, words)
    (folder / "tokenizer.json").write_bytes(damaged)
    return lambda: _use(Tokenizer.from_pretrained(folder))


@once
def _networks(folder):
    for kind in ("sequential", "residual", "attention", "graph"):
        layers = [networks.Layer.dense(4, 4, name=name) for name in "ab"]
        networks.NeuralNetwork(layers, architecture_type=kind).save(folder / kind)
    return [FIXTURES / "network-format-1.safetensors", *sorted(folder.iterdir())]


@reader
def network(rng, folder):
    within = rng.choice([(), ("config",)])
    mutations.of_stored(rng, rng.choice(_networks()), folder / "network", within)
    return lambda: networks.load(folder / "network").to_config()


# The registry


def _damage_entry(rng, entry):
    """Nearly always sealed again, as its publisher could."""
    path = entry / rng.choice(sorted(os.listdir(entry)))
    manifest = json.loads((entry / "entry.json").read_bytes())
    if path.suffix == ".safetensors":
        mutations.of_stored(rng, path, path)
    elif path.name != "entry.json" or rng.random() < 0.2:
        path.write_bytes(mutations.of_json(rng, json.loads(path.read_bytes())))
    else:
        manifest = mutations.of_tree(rng, manifest, ["demo:first", "a:b>=1", "Layer", "gradients"])
    if path.name != "entry.json":
        manifest["files"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    if isinstance(manifest, dict) and rng.random() < 0.9:
        rest = json.loads(json.dumps({k: x for k, x in manifest.items() if k != "checksum"}))
        checksum = hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()
        (entry / "entry.json").write_text(json.dumps(rest | {"checksum": checksum}), "utf-8")


@reader
def registry_entry(rng, folder):
    shutil.copytree(FIXTURES / "registry-format-1", folder, dirs_exist_ok=True)
    _damage_entry(rng, folder / ENTRY)
    registry, way = LayerRegistry(folder), rng.randrange(3)

    def read():
        registry.search("first")
        if way:
            registry.import_layer("demo:first", as_blueprint=way == 1)
        else:
            registry.validate_layer("demo:first")
        registry.show("demo:first")

    return read


@reader
def registry_archive(rng, folder):
    entry = shutil.copytree(FIXTURES / "registry-format-1" / ENTRY, folder / "entry")
    if rng.random() < 0.1:
        _damage_entry(rng, entry)
    methods = [*[zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED] * 4, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    fields = ["file_size", "compress_size", "header_offset", "compress_type", "flag_bits", "CRC"]
    fields += ["extract_version", "external_attr"]
    with zipfile.ZipFile(packed := io.BytesIO(), "w", rng.choice(methods)) as archive:
        for path in sorted(entry.iterdir()):
            for _ in range(rng.choices([0, 1, 2], [1, 60, 1])[0]):
                places = rng.choices([ENTRY, f"../{ENTRY}", "layers/+-/a/1.0.0"], [60, 1, 1])
                archive.writestr(f"{places[0]}/{path.name}", path.read_bytes())
        if rng.random() < 0.4:  # Only the directory, which is written last, gets these.
            field = rng.choice(fields)
            numbers = [0, 1, 8, 12, 14, 99] + [2**31, 2**40, 2**63, 2**64 - 1] * (
                field in fields[:3]
            )
            setattr(rng.choice(archive.infolist()), field, rng.choice(numbers))
    whole = packed.getvalue()
    (folder / "a.zip").write_bytes(mutations.of_bytes(rng, whole) if rng.random() < 0.6 else whole)
    return lambda: LayerRegistry(folder / "registry").import_archive(folder / "a.zip")


# Data


@functools.cache
def _bomb():
    """8 GiB of zeros, in gzip members that a reader joins."""
    return gzip.compress(bytes(8 << 20)) * 1024


@reader
def idx(rng, folder):
    code, size = rng.choice([(8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8)])
    shape = [rng.randint(0, 4) for _ in range(rng.randint(0, 4))]
    body = rng.randbytes(size * int(np.prod(shape)))
    if rng.random() < 0.4:
        shape += rng.choices([0, 1, 2**15, 2**31, 2**32 - 1], k=rng.choice([1, 2, 62, 250]))
    content = bytes([0, 0, code, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + body
    if rng.random() < 0.4:
        content = mutations.of_bytes(rng, content)
    if rng.random() < 0.5:
        content = gzip.compress(content, mtime=0)
        content = mutations.of_bytes(rng, content) if rng.random() < 0.5 else content
        content += _bomb() if rng.random() < 0.02 else b""
    (folder / "a.idx").write_bytes(content)
    return lambda: data.read_idx(folder / "a.idx")


@reader
def token_file(rng, folder):
    path, header = folder / "a.npy", {"descr": "<u2", "fortran_order": False, "shape": [40]}
    data.write_tokens(path, [np.arange(40)], 50)
    if rng.random() < 0.5:
        path.write_bytes(mutations.of_bytes(rng, path.read_bytes()))
    else:
        header = mutations.of_tree(rng, header, ["O", ">i8", "f4", "U9", "V0", "M8", "u2,u2"])
        line = repr(header).replace("[", "(").replace("]", ",)").encode()
        path.write_bytes(b"\x93NUMPY\2\0" + struct.pack("<I", len(line)) + line + bytes(80))
    return lambda: data.TokenDataset(path, 4)[0]


@reader
def training_text(rng, folder):
    (folder / "text").write_bytes(mutations.of_bytes(rng, "añ 語 and\r\nback\n".encode() * 9))
    return lambda: list(text.pieces_of(folder / "text"))


def outcome(name, seed):
    """It is "read", "refused", or else a description of the fault."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        read = READERS[name](random.Random(f"{name} {seed}"), Path(folder).resolve())
        try:
            within(SECONDS, read)
        except ow.Error as error:
            if RAW.search(error.message):
                return f"Python's own words: {error.message[:300]!a}"
            if len(error.message) > 2000:
                return f"A message of {len(error.message)} characters: {error.message[:200]!a}"
            return "refused"
        except BaseException as error:  # A panic in Rust is no Exception.
            lines = traceback.format_tb(error.__traceback__)[-3:]
            return "".join([*lines, ascii(error)[:300]])
    return "read"


def main(names, ranges):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    sys.modules["matplotlib"] = None
    warnings.simplefilter("ignore")
    faulthandler.enable()
    report = sys.stdout
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        os.environ.update(OPWRIGHT_REGISTRY=scratch, HF_HUB_OFFLINE="1")
        for name, seeds in zip(names, ranges, strict=True):
            counts, faults = Counter(), {}
            for seed in range(*map(int, seeds.split(":"))):
                print(name, seed, file=sys.__stderr__, flush=True)  # In case this one is the last.
                signal.alarm(120)  # It ends a process that is stuck outside Python.
                if (found := outcome(name, seed)) not in ("read", "refused"):
                    faults[seed], found = found, "fault"
                counts[found] += 1
            print(json.dumps({"reader": name, **counts, "faults": faults}), file=report, flush=True)


if __name__ == "__main__":
    main(sys.argv[1::2], sys.argv[2::2])
