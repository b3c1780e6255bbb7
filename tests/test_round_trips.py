"""Whatever can be saved loads again, for every dtype in the table."""

import collections
import enum
import math
import random

import numpy as np
import pytest
import safetensors.numpy
import torch
import trainees

import opwright as ow
from opwright import data, networks, nn, optim
from opwright.ir.dtypes import SUPPORTED
from opwright.registry import LayerRegistry
from opwright.train import Trainer

each_dtype = pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
Pair = collections.namedtuple("Pair", "a b")
SHAPES = [(), (1,), (0,), (3, 0, 2), (1, 1), (5,), (2, 3), (2, 1, 3, 2)]
KEYS = ["", ".", "a", "a.b", "b", "__metadata__", "tensor", "\0", "語", "\udcff", 0, "0", -1.5]
KEYS += [None, math.inf, 2**80, (), ("a", (1, None))]
VALUES = [*KEYS, True, -0.0, math.nan, 5e-324, '"\\\n', [], {}, {"tensor": "a"}]


def any_bits(draw, dtype, shape):
    raw = np.frombuffer(draw.randbytes(math.prod(shape) * dtype.itemsize), np.uint8)
    return (raw & 1 if dtype.kind == "b" else raw.copy()).view(dtype).reshape(shape)


def any_array(draw, dtype):
    x = any_bits(draw, dtype, draw.choice(SHAPES))
    layouts = [x, x.T, np.broadcast_to(x, (2, *x.shape)), x[None], np.asarray(np.flip(x))]
    layouts += [x[..., ::2], x[:1]] if x.ndim else []
    x = draw.choice(layouts)
    kinds = [lambda: x, lambda: ow.Tensor(x)]
    if dtype != ow.bfloat16:
        kinds += [lambda: x.astype(dtype.newbyteorder()), lambda: torch.from_numpy(x.copy())]
    return draw.choice(kinds)(), x


def any_tree(draw, dtype, depth):
    """Something to save, and what must come back."""
    if not depth or draw.random() < 0.2:
        return any_array(draw, dtype) if draw.random() < 0.7 else (draw.choice(VALUES),) * 2
    pairs = [any_tree(draw, dtype, depth - 1) for _ in range(draw.randrange(5))]
    given, expected = ([pair[n] for pair in pairs] for n in range(2))
    if (kind := draw.choice([list, tuple, dict, collections.OrderedDict])) in (list, tuple):
        return kind(given), kind(expected)
    keys = draw.sample(KEYS, len(pairs))
    return kind(zip(keys, given, strict=True)), dict(zip(keys, expected, strict=True))


def exactly(value):
    if isinstance(value, ow.Tensor | np.ndarray):
        return value.dtype.name, value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return "dict", [(repr(key), exactly(x)) for key, x in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(exactly, value))
    return repr(value)


@each_dtype
def test_any_tree_comes_back_bit_for_bit(dtype, tmp_path):
    draw = random.Random(dtype.name)
    given, expected = zip(*(any_tree(draw, dtype, 3) for _ in range(40)), strict=True)
    ow.save(given, tmp_path / "state")
    assert exactly(ow.load(tmp_path / "state")) == exactly(expected)


def test_another_programs_file_loads_in_every_dtype_that_it_can_hold(tmp_path):
    arrays = {x.name: any_bits(random.Random(0), x, (3,)) for x in SUPPORTED if x.kind != "c"}
    safetensors.numpy.save_file(arrays, tmp_path / "theirs")
    found = ow.load(tmp_path / "theirs")
    assert exactly({name: found[name] for name in arrays}) == exactly(arrays)


def test_subclasses_come_back_as_plain_values(tmp_path):
    limit = enum.Enum("Limit", {"NONE": math.inf}, type=float)
    ow.save(Pair(limit.NONE, {np.int16(3): np.float16(0.5)}), tmp_path / "state")
    assert exactly(ow.load(tmp_path / "state")) == exactly((math.inf, {3: 0.5}))


class Frozen(dict):
    def __hash__(self):
        return 0


@pytest.mark.parametrize(
    "value",
    [{(1, Frozen()): 1}, np.ma.masked_less([1, 2], 2), np.datetime64(1, "ns")],
    ids=range(3),
)
def test_what_would_not_come_back_is_refused(value, tmp_path):
    with pytest.raises(ow.Error, match="cannot store"):
        ow.save(value, tmp_path / "state")


class WithBuffers(nn.Linear):
    def __init__(self, seed):
        super().__init__(12, 5)
        draw = random.Random(seed)
        for dtype in SUPPORTED:
            for n, shape in enumerate([(), (0, 2), (3,)]):
                self.register_buffer(f"{dtype}_{n}", any_bits(draw, dtype, shape))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_run_with_buffers_of_every_dtype_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("opwright.train.run.plot", lambda *_: None)
    loader = data.DataLoader(data.TensorDataset(trainees.POINTS[:8], trainees.LABELS[:8]), 8)
    for steps in (1, 2):
        model = WithBuffers(seed=steps)
        trainer = Trainer(model, optim.SGD(model.parameters()), ow.cross_entropy)
        trainer.fit(loader, steps=steps, folder=tmp_path, resume=True, progress=False)
    assert exactly(list(model.buffers())) == exactly(list(WithBuffers(seed=1).buffers()))


@pytest.mark.parametrize("dtype", [x for x in SUPPORTED if x.kind in "fV"], ids=str)
def test_a_network_of_any_float_dtype_loads(dtype, tmp_path):
    layers = [networks.Layer.dense(2, 4), networks.Layer.dense(4, 3)]
    network = networks.NeuralNetwork(layers, architecture_type="transformer", dtype=dtype)
    network.save(tmp_path / "network")
    assert exactly(networks.load(tmp_path / "network").state_dict()) == exactly(
        network.state_dict()
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.layers[0].to(ow.float64),
        lambda x: x.register_buffer("count", ow.zeros(())),
        lambda x: x.layers.__setitem__(0, networks.Layer.dense(2, 9)),
        lambda x: setattr(x.layers[0], "version", "newest"),
        lambda x: setattr(x.layers[0].neurons[0], "activation", "unheard of"),
    ],
    ids=range(5),
)
def test_a_network_that_would_not_load_replaces_no_file(change, tmp_path):
    network = networks.NeuralNetwork([networks.Layer.dense(2, 2) for _ in range(2)])
    network.save(tmp_path / "network")
    change(network)
    with pytest.raises(ow.Error, match="would not load"):
        network.save(tmp_path / "network")
    networks.load(tmp_path / "network")


class Shifted(nn.Linear):
    def __init__(self, dtype):
        super().__init__(2, 3)
        self.register_buffer("shift", np.array([1, 0, 1], dtype))

    def forward(self, x):
        shift = abs(self.shift) if self.shift.dtype.kind == "c" else self.shift
        return super().forward(x) + shift.astype(ow.float32)


@each_dtype
def test_the_registry_returns_a_buffer_of_any_dtype(dtype, tmp_path):
    model, x = Shifted(dtype), ow.ones((4, 2))
    inputs = {"x": {"shape": ["batch", 2], "dtype": "float32"}}
    name = {"domain": "test", "name": "shifted", "version": "1.0.0"}
    LayerRegistry(tmp_path).register_layer(model, name, inputs=inputs)
    found = LayerRegistry(tmp_path).import_layer("test:shifted")
    assert exactly(found(x).detach()) == exactly(model(x).detach())
