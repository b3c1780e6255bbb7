import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from packaging.version import Version
from typer.testing import CliRunner

import opwright as ow
from opwright import blueprint, networks, nn
from opwright.cli.registry import app
from opwright.networks import Layer, LearningAlgorithm, NeuralNetwork, Neuron
from opwright.registry import (
    ConflictError,
    DamagedError,
    DependencyError,
    LayerMetadata,
    LayerRegistry,
    NotFoundError,
    RegistryError,
    RemoteError,
    ValidationError,
    git,
    manifest,
    names,
    resolving,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "registry-format-1"
INPUTS = {"x": {"shape": ["batch", 3]}}
LINEAR = {
    "format": 1,
    "inputs": INPUTS,
    "nodes": [{"id": "y", "op": "linear", "inputs": ["x"], "options": {"out_features": 2}}],
    "outputs": ["y"],
}
WEIGHTS = {"y.weight": np.float32([[1, 2, 3], [4, 5, 6]]), "y.bias": np.float32([1, -1])}
X = np.random.default_rng(1).standard_normal((6, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No identity for git, and no way to the user's own registry."""
    for name in [x for x in os.environ if x.startswith("GIT_") or x == "EMAIL"]:
        monkeypatch.delenv(name)
    (tmp_path / "gitconfig").write_text("[user]\nuseConfigOnly = true\n[core]\nautocrlf = true\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("OPWRIGHT_REGISTRY", str(tmp_path / "mine"))
    monkeypatch.setenv("PYTHONPATH", str(Path(ow.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mine():
    return LayerRegistry()


@pytest.fixture
def theirs(tmp_path):
    return LayerRegistry(tmp_path / "theirs")


@pytest.fixture
def remote(tmp_path):
    run_git("init", "--bare", "-b", "main", path := tmp_path / "our layers; $(x).git")
    return path


def run_git(*words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.invalid"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True).stdout


def python(code, *words):
    command = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def publish(registry, name="demo:linear:1.0.0", weights=WEIGHTS, **rest):
    said = dict(zip(("domain", "name", "version"), name.split(":"), strict=True))
    return registry.register_layer(blueprint.load(LINEAR), said, weights=weights, **rest)


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    """Puts an entry in place with no checks, as another program might."""
    model = publish(LayerRegistry(tmp_path_factory.mktemp("model")))
    facts = msgspec.json.decode((model.folder / "entry.json").read_bytes(), type=manifest.Manifest)

    def plant(registry, name, *dependencies, **fields):
        said = dict(zip(("domain", "name", "version"), name.split(":"), strict=True))
        said = LayerMetadata(**said, dependencies=dependencies, **fields)
        folder = shutil.copytree(model.folder, registry.folder / manifest.id_of(said).path)
        manifest.seal(msgspec.structs.replace(facts, metadata=said), folder)
        return folder

    return plant


def ids(entries):
    return [x.id for x in entries]


def flip(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def test_metadata_with_no_version_keeps_the_layers_own(mine):
    said = LayerMetadata(domain="a", name="b")
    assert mine.register_layer(Layer.dense(3, 2, version="2.1.0"), said).id == "a:b:2.1.0"
    assert mine.register_layer(blueprint.load(LINEAR), said, weights=WEIGHTS).id == "a:b:1.0.0"


@pytest.mark.parametrize("option", ["checks", "lengths"])
def test_an_option_of_the_wrong_kind_is_named(mine, option):
    with pytest.raises(RegistryError, match=option[:-1]):
        publish(mine, **{option: 3})


class Wrapped(nn.Module):
    def __init__(self, after=lambda self, y: y):
        self.linear, self.after, self.calls = nn.Linear(3, 2), after, 0

    def forward(self, x):
        return self.after(self, self.linear(x))


def errors_of(registry, layer, **rest):
    result = registry.validate_layer(layer, domain="a", name="b", **{"inputs": INPUTS} | rest)
    assert result.passed == bool(result) == (not result.errors)
    return "\n".join(result.errors)


# Publishing and importing


def test_a_blueprint_comes_back_with_its_weights(mine):
    entry = publish(mine, author="Ada", capabilities=["Regression"])
    assert (entry.id, entry.status, entry.parameters) == ("demo:linear:1.0.0", "validated", 8)
    assert (entry.metadata.author, entry.metadata.capabilities) == ("Ada", ("regression",))
    assert mine.import_layer("demo:linear")(ow.tensor([[1.0, 0, 2]])).tolist() == [[8, 15]]
    stored = safetensors.numpy.load_file(entry.folder / "weights.safetensors")
    np.testing.assert_array_equal(stored["y.weight"], WEIGHTS["y.weight"])


def test_publishing_leaves_a_module_and_the_random_stream_alone(mine):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    model(ow.tensor(X))
    before = {name: x.numpy().copy() for name, x in model.state_dict().items()}
    stream = ow.get_rng_state()
    with ow.no_grad():
        mine.register_layer(model, LayerMetadata(domain="a", name="b"), inputs=INPUTS)
    back = mine.import_layer("a:b")
    assert ow.get_rng_state() == stream and model.training and not back.training
    assert all(x.grad is None for x in model.parameters())
    np.testing.assert_equal({name: x.numpy() for name, x in model.state_dict().items()}, before)
    hidden = X @ before["0.weight"].T + before["0.bias"]
    expected = (hidden - before["1.running_mean"]) / np.sqrt(before["1.running_var"] + 1e-5)
    np.testing.assert_allclose(back(ow.tensor(X)).numpy(), expected, atol=1e-5)


def test_a_module_that_its_blueprint_does_not_reproduce_is_refused(mine):
    def drifting(self, y):
        return y * self.scale

    layer = Wrapped(drifting)
    layer.scale = 2.0
    real = blueprint.from_module

    def then_changed(*args):
        found, layer.scale = real(*args), 2.01
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blueprint, "from_module", then_changed)
        with pytest.raises(ValidationError, match="blueprint does not give the layer's outputs"):
            mine.register_layer(layer, domain="a", name="b", inputs=INPUTS)
    assert mine.search() == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"weights": None}, "Missing: .*y.bias"),
        ({"weights": WEIGHTS | {"z": X}}, "Unexpected: .*z"),
        ({"weights": WEIGHTS | {"y.bias": X}}, "y.bias.* needs shape"),
        ({"weights": WEIGHTS | {"y.bias": np.float64([1, 2])}}, "must hold float32, not float64"),
        ({"weights": WEIGHTS | {"y.bias": np.float32([1, np.nan])}}, "'y.bias' is not finite"),
        ({"example": [X, X]}, "one array for each of x"),
        ({"example": X.T}, "must have the shape"),
        ({"capabilities": ["a/b"]}, "cannot be a capability"),
        ({"capabilities": "vision"}, "Expected `array`"),
        ({"licence": "MIT"}, "unknown field `licence`"),
        ({"author": "\x1b[2J"}, "cannot be printed"),
        ({"version": 1.10}, "Expected `str`"),
        ({"checks": ["speed"]}, "no check 'speed'"),
        ({"checks": ["documented"], "author": "Ada"}, "has no license, description, documentation"),
        ({"checks": ["input_specs"]}, "not a NeuralNetwork with input_specs"),
        ({"dependencies": ["demo:absent"]}, "missing .*needs demo:absent"),
        ({"dependencies": ["demo:linear"]}, "circular"),
    ],
)
def test_a_bad_offer_is_refused_and_leaves_nothing(mine, given, message):
    with pytest.raises(RegistryError, match=message):
        publish(mine, **given)
    assert not (mine.folder / "layers").exists()
    assert not list(mine.folder.glob(".local/drafts/*"))


def test_the_passes_are_really_run(mine):
    class Root(Wrapped):
        def forward(self, x):
            return ow.sqrt(x)

    root = Root()
    del root.linear
    assert "forward_backward: An output is not finite" in errors_of(mine, root)
    assert "gradient of 'input 0' is not finite" in errors_of(mine, root, example=X * 0)
    assert errors_of(mine, root, example=abs(X)) == ""
    assert "No parameter gets" in errors_of(mine, Wrapped(lambda _, y: ow.stop_gradient(y)))
    assert "Say what the Wrapped takes" in errors_of(mine, Wrapped(), inputs=None)
    assert not mine.folder.exists()


def test_further_checks(mine):
    assert errors_of(mine, Wrapped(), checks=["gradients", "deterministic"]) == ""
    halved = Wrapped(lambda _, y: y + ow.stop_gradient(y))
    assert "gradients: The derivative" in errors_of(mine, halved, checks=["gradients"])
    noisy = Wrapped(lambda _, y: y + ow.rand(2))
    assert errors_of(mine, noisy) == ""
    assert "deterministic: Two calls" in errors_of(mine, noisy, checks=["deterministic"])


def test_the_status_is_what_this_registry_found(mine, plant):
    plant(mine, "a:good:1.0.0")
    plant(mine, "a:needy:1.0.0", "a:absent")
    assert [x.status for x in mine.search()] == ["pending", "pending"]
    assert not mine.validate_layer("a:good", checks=["documented"])
    assert not mine.validate_layer("a:needy")
    assert [x.status for x in mine.search()] == ["validated", "failed"]
    assert "needs a:absent" in mine.show("a:needy").errors[0]


def test_the_default_folder_is_in_the_data_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("OPWRIGHT_REGISTRY")
    monkeypatch.setattr("platformdirs.user_data_path", lambda name, appauthor: tmp_path / name)
    assert LayerRegistry().folder == tmp_path / "opwright" / "registry"


# Neurons, layers and networks

IMPORTER = """
import sys, numpy as np, opwright as ow
from opwright import networks
from opwright.registry import LayerRegistry, RegistryError
registry, x = LayerRegistry("fresh"), ow.tensor(np.load("x.npy"))
registry.pull(sys.argv[1])
np.save("network.npy", registry.import_layer("demo:network")(x).numpy())
try:
    registry.import_layer("demo:custom")
except RegistryError as error:
    print(error.message)
np.save("custom.npy", registry.import_layer("demo:custom", as_blueprint=True)(x).numpy())
networks.register_activation("registry_wave", ow.cos)
try:
    registry.import_layer("demo:custom")
except RegistryError as error:
    print(error.message)
"""


def test_a_fresh_process_gets_identical_outputs_through_git(mine, remote):
    networks.register_activation("registry_wave", ow.sin)
    network, custom = NeuralNetwork([Layer.dense(3, 2, "tanh")]), Neuron(3, 2, "registry_wave")
    mine.register_layer(network, domain="demo", name="network")
    mine.register_layer(custom, domain="demo", name="custom")
    assert type(mine.import_layer("demo:custom")) is Neuron
    mine.push(remote)
    np.save("x.npy", X)
    unknown, changed = python(IMPORTER, remote).communicate()[0].splitlines()
    assert "registry_wave" in unknown and "as_blueprint=True" in unknown
    assert "computes something else" in changed
    np.testing.assert_array_equal(np.load("network.npy"), network(ow.tensor(X)).numpy())
    expected = np.sin(X @ custom.weights.numpy() + custom.bias.numpy())
    np.testing.assert_allclose(np.load("custom.npy"), expected, atol=1e-6)


def test_a_layer_comes_back_as_itself(mine):
    publish(mine)
    said = {"domain": "vision", "capabilities": ["edges"], "dependencies": ["demo:linear"]}
    algorithm = LearningAlgorithm(optimizer="sgd", learning_rate=0.25)
    layer = Layer([Neuron(3, 2, "tanh")], algorithm, name="edges", **said).to(ow.float64)
    layer.neurons[0].bias.requires_grad = False
    with pytest.raises(ValidationError, match="domain is 'vision', but the metadata's is 'text'"):
        mine.register_layer(layer, domain="text")
    entry = mine.register_layer(layer, version="1.1.0", capabilities=["corners"])
    assert (entry.id, entry.kind) == ("vision:edges:1.1.0", "Layer")
    assert entry.metadata.capabilities == ("edges", "corners")
    assert ids(mine.resolve(entry)) == ["demo:linear:1.0.0", entry.id]
    back = mine.import_layer("vision:edges")
    assert (type(back), back.learning_algorithm, back.version) == (Layer, algorithm, "1.1.0")
    for x, y in zip(layer.parameters(), back.parameters(), strict=True):
        assert (x.tolist(), x.dtype, x.requires_grad) == (y.tolist(), y.dtype, y.requires_grad)


def test_a_network_decides_which_checks_publishing_demands(mine):
    def network(**settings):
        layers = [Layer.dense(3, 2, author="Ada"), Layer.dense(2, 2)]
        layers[0].neurons[0].load_state_dict({"weights": -WEIGHTS["y.weight"].T}, strict=False)
        return NeuralNetwork(layers, **settings)

    said = {"name": "b", "license": "MIT", "description": "Small", "documentation": "Call it."}
    assert "gradients" not in mine.validate_layer(network(), said).checks
    assert "gradients" in mine.validate_layer(network(validation_required=True), said).checks
    refusal = mine.validate_layer(network(compliance_level="regulated"), name="b").errors
    assert [x.partition(":")[0] for x in refusal] == ["documented", "input_specs"]
    specs = {"x": {"shape": ["batch", 3], "dtype": "float32"}}
    entry = mine.register_layer(network(compliance_level="regulated", input_specs=specs), said)
    assert (entry.id, entry.metadata.author, len(entry.checks)) == ("general:b:1.0.0", "Ada", 7)


def test_an_entry_of_format_1_still_opens(mine):
    shutil.copytree(FIXTURE, mine.folder)
    for as_blueprint in (False, True):
        module = mine.import_layer("demo:first:1.0.0", as_blueprint=as_blueprint)
        assert isinstance(module, NeuralNetwork) != as_blueprint
        assert module(ow.tensor([[1.0, 0, 2]])).tolist() == [[8, 0]]
    assert mine.validate_layer("demo:first")


# Names and versions


def test_versions_are_ordered_semantically(mine, plant):
    order = ["0.9.0", "1.9.0", "1.10.0a2", "1.10.0a10", "1.10.0rc1", "1.10.0", "2.0.0b1"]
    for version in order:
        plant(mine, f"a:b:{version}")
    assert [x.metadata.version for x in mine.search(all_versions=True)] == order
    assert ids(mine.search()) == ["a:b:1.10.0"]
    for asked, found in {
        None: "1.10.0",
        "v1.9": "1.9.0",
        "1.10.0-rc.1": "1.10.0rc1",
        ">=1.2, <1.10": "1.9.0",
        "~=1.9": "1.10.0",
        "0.*": "0.9.0",
        ">=1.10.0a1": "2.0.0b1",
        ">1.10": "2.0.0b1",
    }.items():
        assert mine.show("a:b", asked).metadata.version == found
    with pytest.raises(NotFoundError, match=r"no a:b>=3 .* has 0\.9\.0, 1\.9\.0"):
        mine.import_layer("a:b>=3")
    for bad in ("^1.2", "1.0.0-1", "1.0.0+x", "1.2.3.4", "one", 1.1, "../1", ">="):
        with pytest.raises(RegistryError, match="version"):
            mine.show("a:b", bad)


def test_a_version_never_changes(mine):
    first = publish(mine, "Démo:Straße:v1.0")
    assert publish(mine, "DE\u0301MO:strasse:1.0.0") == first
    with pytest.raises(ConflictError, match=r"démo:strasse:1\.0\.0"):
        publish(mine, "démo:ＳＴＲＡＳＳＥ:1.0.0", WEIGHTS | {"y.bias": np.float32([0, 0])})  # noqa: RUF001
    assert mine.search(all_versions=True) == [first]


@pytest.mark.parametrize("name", ["con", "NUL.txt", "com¹", "a.", "two words", "層", "हिन्दी"])
def test_awkward_names_get_folders_that_any_system_holds(mine, plant, name):
    folder = plant(mine, f"{name}:{name}:1.0.0").parent.name
    assert folder.isascii() and folder == folder.lower() and folder[0] == "+" and folder[-1] != "."
    assert mine.show(f"{name}:{name}").id == mine.search()[0].id


@pytest.mark.parametrize(
    "name",
    ["..", "../x", "/x", "a/b", "a\\b", "", ".git", "-x", "a\0", "a\n", "．．", "a℀", "x" * 65],  # noqa: RUF001
)
def test_no_name_reaches_outside(mine, tmp_path, name):
    with pytest.raises(ValidationError, match=r"cannot be a name|too long"):
        publish(mine, f"a:{name}:1.0.0")
    with pytest.raises(RegistryError, match=r"cannot be a domain|too long"):
        mine.import_layer(f"{name}:a")
    assert sorted(os.listdir(tmp_path)) == ["gitconfig", "mine"]


def test_a_link_in_the_folder_is_not_followed(mine, tmp_path):
    (tmp_path / "outside").mkdir()
    (mine.folder / "layers").mkdir(parents=True)
    (mine.folder / "layers" / "demo").symlink_to(tmp_path / "outside")
    with pytest.raises(DamagedError, match="is a link"):
        publish(mine)
    assert os.listdir(tmp_path / "outside") == []


def test_search(mine, plant):
    plant(mine, "vision:edges:1.0.0", description="Finds Édges", capabilities=("detection",))
    plant(mine, "vision:edges:2.0.0", author="Ada")
    plant(mine, "text:edges:1.0.0")
    assert ids(mine.search("EDGES")) == ["text:edges:1.0.0", "vision:edges:2.0.0"]
    assert ids(mine.search("e\u0301dges finds")) == ["vision:edges:1.0.0"]
    assert ids(mine.search(capability="Detection")) == ["vision:edges:1.0.0"]
    assert ids(mine.search(domain="Text")) == ["text:edges:1.0.0"]
    assert mine.search("ada", domain="text") == mine.search(".*") == []
    with pytest.raises(NotFoundError, match="Did you mean vision:edges"):
        mine.show("vision:egdes")


# Damage


@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("file", ["entry.json", "blueprint.json", "weights.safetensors"])
def test_a_damaged_entry_is_refused_by_name(mine, plant, file, harm):
    plant(mine, "a:b:1.0.0")
    plant(mine, "a:user:1.0.0", "a:b")
    harm(plant(mine, "a:b:2.0.0") / file)
    for use in (mine.import_layer, mine.show, mine.resolve, mine.validate_layer):
        with pytest.raises(DamagedError, match=rf"a:b:2\.0\.0 is damaged.*{file}"):
            use("a:b")
    with pytest.raises(DamagedError, match=r"a:b:2\.0\.0"):
        mine.import_layer("a:user")
    assert mine.show("a:b<2").id == "a:b:1.0.0"


def test_search_passes_over_what_it_cannot_read(mine, plant):
    good = plant(mine, "a:good:1.0.0")
    edited, future = (plant(mine, f"a:{x}:1.0.0") / "entry.json" for x in ("edited", "future"))
    edited.write_text(edited.read_text().replace('"author": ""', '"author": "Eve"'))
    future.write_text('{"format": 2}')
    shutil.copytree(good, good.with_name("2.0.0"))
    (good.parent / ".DS_Store").touch()
    with pytest.warns(UserWarning) as caught:
        assert ids(mine.search()) == ["a:good:1.0.0"]
    causes = ["fails its checksum", "has format 2", "its folder holds a:good:1.0.0"]
    assert all(x in str(y.message) for x, y in zip(causes, caught, strict=True))


def test_the_same_content_repairs_an_entry(mine):
    flip(publish(mine).folder / "weights.safetensors")
    assert publish(mine) == mine.show("demo:linear")


# Dependencies


def test_an_older_version_is_taken_when_it_suits_everyone(mine, plant):
    for row in [
        ("a:app:1.0.0", "a:left", "a:right"),
        ("a:left:1.0.0", "a:base<2"),
        ("a:left:2.0.0", "a:base>=2"),
        ("a:left:3.0.0", "a:absent"),
        ("a:left:4.0.0", "a:app"),
        ("a:right:1.0.0", "a:base~=1.0"),
        *((f"a:base:{x}",) for x in ("1.9.0", "1.10.0", "2.0.0")),
    ]:
        plant(mine, *row)
    assert ids(mine.resolve("a:app")) == [
        "a:base:1.10.0",
        "a:left:1.0.0",
        "a:right:1.0.0",
        "a:app:1.0.0",
    ]
    for version, message in {
        2: "conflict: a:left:2.0.0 needs a:base>=2, and a:right:1.0.0 needs a:base~=1.0",
        3: "missing .*: a:left:3.0.0 needs a:absent",
        4: "circular: a:app:1.0.0 -> a:left:4.0.0 -> a:app:1.0.0",
    }.items():
        with pytest.raises(DependencyError, match=message):
            mine.resolve("a:app", f"a:left:{version}")
    with pytest.raises(DependencyError, match="missing"):
        mine.import_layer("a:left<4")


class Table:
    def __init__(self, rows):
        self.rows = {
            names.EntryId(names.LayerId("a", name), Version(f"{n}.0.0")): [
                names.requirement_of(f"a:{x}") for x in needs
            ]
            for (name, n), needs in rows.items()
        }

    def ids(self, layer=None):
        return sorted(x for x in self.rows if layer in (None, x.layer))

    def manifest(self, entry):
        return SimpleNamespace(requirements=self.rows[entry])

    def accepts(self, entries):
        chosen = {x.layer: x for x in entries}
        try:
            graph = {x.layer: [y.layer for y in self.rows[x]] for x in entries}
            TopologicalSorter(graph).prepare()
        except CycleError:
            return False
        needs = [names.requirement_of("a:p"), *(y for x in entries for y in self.rows[x])]
        return all(x.layer in chosen and x.allows(chosen[x.layer].version) for x in needs)


def test_resolution_agrees_with_trying_everything():
    draw, outcomes = random.Random(0), []
    for _ in range(60):
        table = Table(
            {
                (name, n): [
                    x + draw.choice(["", "<2", ">=2", "==1", "==3"])
                    for x in draw.sample(
                        "pqrs".replace(name, ""), draw.choice([0, 1, 2, 2]) or name == "p"
                    )
                ]
                for name in "pqrs"
                for n in (1, 2, 3)
            }
        )
        options = ([None, *table.ids(names.LayerId("a", x))] for x in "pqrs")
        sets = ([x for x in row if x] for row in itertools.product(*options))
        newest = max((x[0] for x in sets if table.accepts(x)), default=None)
        try:
            found = resolving.resolve(table, [names.requirement_of("a:p")])
            assert table.accepts(found) and found[-1] == newest
        except DependencyError:
            assert newest is None
        outcomes.append(newest and newest.version.major)
    assert set(outcomes) == {None, 1, 2, 3}


def test_a_failure_does_not_retry_what_had_no_part_in_it():
    rows = {(f"n{i}", n): [] for i in range(30) for n in (1, 2, 3)}
    table = Table(rows | {("p", 1): [*(f"n{i}" for i in range(30)), "absent"]})
    with pytest.raises(DependencyError, match="missing"):
        resolving.resolve(table, [names.requirement_of("a:p")])


# Exports


def test_an_export_brings_its_dependencies(mine, theirs, plant):
    for row in [("a:base:1.0.0",), ("a:other:1.0.0",), ("a:top:1.0.0", "a:base")]:
        plant(mine, *row)
    assert mine.export("a:top", "top.zip") == ["a:base:1.0.0", "a:top:1.0.0"]
    assert theirs.import_archive("top.zip") == ["a:base:1.0.0", "a:top:1.0.0"]
    assert theirs.import_archive("top.zip") == []
    assert theirs.show("a:top").checksum == mine.show("a:top").checksum


def test_a_bad_export_adds_only_its_good_entries(mine, theirs, plant, tmp_path):
    plant(mine, "a:good:1.0.0")
    flip(plant(mine, "a:bad:1.0.0") / "weights.safetensors")
    with pytest.raises(DamagedError):
        mine.export("a:bad", "all.zip")
    assert not Path("all.zip").exists()
    with zipfile.ZipFile(shutil.make_archive("all", "zip", mine.folder), "a") as archive:
        for path in ("../escaped", "layers/../../escaped/entry.json", "layers/a/good/1.0.0/x.py"):
            archive.writestr(path, "")
    with pytest.raises(DamagedError, match=r"(?s)a:bad:1\.0\.0 is damaged.*through: a:good"):
        theirs.import_archive("all.zip")
    assert ids(theirs.search()) == ["a:good:1.0.0"]
    assert not [*tmp_path.rglob("escaped"), *tmp_path.rglob("x.py")]
    Path("all.zip").write_bytes(Path("all.zip").read_bytes()[:500])
    with pytest.raises(RegistryError, match="not an export"):
        theirs.import_archive("all.zip")


# Git


def test_push_and_pull(mine, theirs, remote, plant):
    assert theirs.pull(remote) == mine.push(remote) == []
    for row in [("a:base:1.0.0",), ("a:con:1.0.0",), ("a:private:1.0.0",), ("a:b:1.0.0", "a:base")]:
        plant(mine, *row)
    assert mine.push(remote, "a:b", "a:con") == ["a:b:1.0.0", "a:base:1.0.0", "a:con:1.0.0"]
    assert mine.push(remote.as_uri(), "a:b") == []
    assert theirs.pull(remote.name, "a:b") == ["a:b:1.0.0", "a:base:1.0.0"]
    flip(theirs.show("a:b").folder / "blueprint.json")
    assert theirs.pull(remote) == ["a:b:1.0.0", "a:con:1.0.0"]
    run_git("clone", remote, "clone")  # With line endings converted.
    assert ids(LayerRegistry("clone").resolve("a:b")) == ["a:base:1.0.0", "a:b:1.0.0"]
    with pytest.raises(RemoteError, match=r"no branch other\. It has main"):
        theirs.pull(remote, branch="other")


def test_a_conflict_loses_neither_side(mine, theirs, remote, plant):
    plant(theirs, "a:b:1.0.0", author="Bo")
    plant(theirs, "a:theirs:1.0.0")
    theirs.push(remote)
    plant(mine, "a:b:1.0.0", author="Ada")
    plant(mine, "a:above:1.0.0", "a:b")
    plant(mine, "a:mine:1.0.0")
    with pytest.raises(ConflictError, match=r"a:b:1\.0\.0 has other.*\na:above:1\.0\.0 is held"):
        mine.push(remote)
    with pytest.raises(ConflictError, match="went through: a:theirs"):
        mine.pull(remote)
    assert theirs.pull(remote) == ["a:mine:1.0.0"]
    assert [x.show("a:b").metadata.author for x in (mine, theirs)] == ["Ada", "Bo"]


def test_whoever_loses_a_race_pushes_again(mine, theirs, remote, plant, monkeypatch):
    plant(mine, "a:mine:1.0.0")
    plant(theirs, "a:theirs:1.0.0")
    commit = git.Repository.commit

    def overtaken(*args):
        monkeypatch.setattr(git.Repository, "commit", commit)
        theirs.push(remote)
        return commit(*args)

    monkeypatch.setattr(git.Repository, "commit", overtaken)
    assert mine.push(remote) == theirs.pull(remote) == ["a:mine:1.0.0"]
    assert mine.pull(remote) == ["a:theirs:1.0.0"]


def test_several_people_push_at_once(mine, remote, plant):
    people = [LayerRegistry(f"person{n}") for n in range(4)]
    for n, person in enumerate(people):
        plant(person, f"a:n{n}:1.0.0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: x.push(remote), people))
    assert mine.pull(remote) == [f"a:n{n}:1.0.0" for n in range(4)]


def test_nothing_of_a_remote_runs_or_leads_outside(mine, remote, plant, tmp_path):
    run_git("clone", remote, work := tmp_path / "work")
    plant(LayerRegistry(work), "a:good:1.0.0")
    linked = plant(LayerRegistry(work), "a:linked:1.0.0") / "weights.safetensors"
    linked.symlink_to(linked.rename(tmp_path / "outside.safetensors"))
    (tmp_path / "outside").mkdir()
    (work / "layers" / "b").symlink_to(tmp_path / "outside")
    (work / ".gitattributes").write_text("*.json filter=mark text eol=crlf\n")
    for words in (["add", "."], ["commit", "-m", "Add"], ["push", "origin", "HEAD:main"]):
        run_git("-C", work, *words)
    mark = f"touch '{tmp_path}/ran'"
    for kind in ("smudge", "clean"):
        run_git("config", "--global", f"filter.mark.{kind}", f"{mark}; cat")
    for hook in ("pre-receive", "post-receive", "reference-transaction"):
        (remote / "hooks" / hook).write_text(f"#!/bin/sh\n{mark}\n")
        (remote / "hooks" / hook).chmod(0o755)

    with pytest.raises(DamagedError, match=r"a:linked:1\.0\.0 .* not a plain file"):
        mine.pull(remote)
    assert ids(mine.resolve("a:good")) == ids(mine.search())
    plant(mine, "a:new:1.0.0")
    plant(mine, "b:new:1.0.0")
    with pytest.raises(RemoteError, match=r"layers/b is no folder\.\n.*through: a:new"):
        mine.push(remote)
    assert not (tmp_path / "ran").exists() and not os.listdir(tmp_path / "outside")
    assert run_git("-C", remote, "show", "main:.gitattributes").startswith(b"*.json")


@pytest.mark.parametrize("text", ["--upload-pack=touch ran", "ext::touch ran", "x; touch ran", ""])
def test_a_remote_is_only_ever_a_place(mine, text):
    for transfer in (mine.push, mine.pull):
        with pytest.raises(RemoteError):
            transfer(text)
    assert not Path("ran").exists()


def test_other_mistakes_with_git(mine, remote, monkeypatch):
    with pytest.raises(RemoteError, match="not the name of a branch"):
        mine.push(remote, branch="+main:x")
    private = git.Remote("https://ada:secret@host.invalid/x", "main", 30)
    assert str(private) == "https://host.invalid/x"
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RemoteError, match="need the git program"):
        mine.pull(remote)


# Several processes

WRITER = """
import os, sys
from opwright.registry import ConflictError, LayerRegistry
print("ready", flush=True)
for line in sys.stdin:
    if line.strip() == "stall":
        os.fsync = lambda _: (print("writing", flush=True), sys.stdin.read())
        continue
    try:
        print(len(LayerRegistry().import_archive(line.strip())), flush=True)
    except ConflictError:
        print("conflict", flush=True)
"""


def test_concurrent_and_killed_writers_lose_nothing(mine, plant):
    def tell(writer, *lines):
        print(*lines, sep="\n", file=writer.stdin, flush=True)

    for n, round_ in itertools.product(range(2), range(6)):
        source = LayerRegistry(f"{n}-{round_}")
        plant(source, f"a:own{n}:{round_}.0.0")
        plant(source, f"a:shared:{round_}.0.0", author=str(n))
        shutil.make_archive(source.folder.name, "zip", source.folder)
    with python(WRITER) as other:
        assert other.stdout.readline() == "ready\n"
        for round_ in range(5):
            tell(other, f"0-{round_}.zip")
            try:
                own = str(len(mine.import_archive(f"1-{round_}.zip")))
            except ConflictError:
                own = "conflict"
            answers = [other.stdout.readline().strip(), own]
            assert sorted(answers) == ["2", "conflict"]
            assert mine.show(f"a:shared:{round_}").metadata.author == str(answers.index("2"))
        tell(other, "stall", "0-5.zip")
        assert other.stdout.readline() == "writing\n"
        publish(mine)
        assert len(list(mine.folder.glob(".local/drafts/*"))) == 1
        other.kill()
    assert len([mine.show(x) for x in mine.search(all_versions=True)]) == 16
    assert len(mine.import_archive("0-5.zip")) == 2
    assert not list(mine.folder.glob(".local/drafts/*"))


# The command


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_command(remote, mine, plant):
    Path("model.json").write_text(json.dumps(LINEAR))
    Path("README.md").write_bytes("\ufeff# Größe\r\n".encode())
    safetensors.numpy.save_file(WEIGHTS, "w.safetensors")
    register = ["register", "model.json", "--weights", "w.safetensors"]
    assert command(*register, "a:base:v1", "--documentation", "README.md") == "a:base:1.0.0\n"
    command(*register, "a:top:2.0.0", "--dependency", "a:base>=1", "--description", "[b]Top")
    assert command("search", "top") == "a:top:2.0.0  validated  [b]Top\n"
    assert json.loads(command("search", "--json"))[0]["metadata"]["documentation"] == "# Größe\n"
    assert "dependencies  a:base>=1\n" in command("show", "a:top")
    both = "a:base:1.0.0\na:top:2.0.0\n"
    assert command("resolve", "a:top") == command("export", "a:top", "top.zip") == both
    assert command("import", "top.zip", "--registry", "second") == both
    assert command("push", remote) == command("pull", remote, "--registry", "third") == both
    assert "passes metadata, structure" in command("validate", "a:top", "--registry", "third")
    command("import", "a:top", "--out", "top")
    module = blueprint.load("top/blueprint.json").build()
    module.load_state_dict(ow.load("top/weights.safetensors"))
    assert module(ow.tensor([[1.0, 0, 2]])).tolist() == [[8, 15]]
    Neuron(3, 2, "tanh", author="Ada").save("neuron.safetensors")
    command("register", "neuron.safetensors", "a:neuron:1.0.0")
    shown = json.loads(command("show", "a:neuron", "--json"))
    assert (shown["kind"], shown["metadata"]["author"]) == ("Neuron", "Ada")
    plant(mine, "a:loud:1.0.0", description="\x1b[2J")
    assert "\ufffd[2J" in command("show", "a:loud")
    for words, message in [
        (["import", "a:top", "--out", "top"], "exists"),
        (["validate", "a:top", "--check", "documented"], "fails validation"),
        ([*register, "top"], "Name it as in"),
        (["show", "top"], "does not name a layer"),
    ]:
        with pytest.raises(ow.Error, match=message):
            command(*words)
