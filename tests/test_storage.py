"""`ow.save` and `ow.load`."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_equal, normal, run_python

import opwright as ow
from opwright import nn, optim

FORMAT_1 = Path(__file__).parent / "fixtures" / "state-format-1.safetensors"
DTYPES = "float16 bfloat16 float32 float64 int8 int32 int64 uint8 bool complex64 complex128"
PLAIN = {
    "numbers": [1, -(2**70), 0.1, -0.0, math.inf, True, None],
    7: ("añ語🙂", {"tensor": "not one", "dict": []}),
    (1, "a"): (),
}


def arrays():
    grid = np.arange(6).reshape(2, 3)
    by_dtype = {
        x: ow.tensor(grid * (1 + 2j if "complex" in x else 1), getattr(ow, x))
        for x in DTYPES.split()
    }
    odd = {
        "a.b": ow.tensor(1.5),
        "a": {"b": ow.zeros((0, 3))},
        "__metadata__": ow.tensor(grid).T[::-1],
    }
    return by_dtype | odd


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, ow.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.numpy().tobytes() == expected.numpy().tobytes()
    else:
        assert repr(found) == repr(expected)


def test_everything_comes_back_as_it_was(tmp_path):
    ow.save(PLAIN | arrays(), tmp_path / "state")
    assert_same(ow.load(tmp_path / "state"), PLAIN | arrays())
    assert os.listdir(tmp_path) == ["state"]


def test_a_key_need_not_be_valid_unicode(tmp_path):
    state = {"\udcff": ow.zeros(1), "\\udcff": ow.ones(1)}
    ow.save(state, tmp_path / "state")
    assert_same(ow.load(tmp_path / "state"), state)


def test_a_file_of_format_1_still_opens():
    assert_same(ow.load(FORMAT_1), PLAIN | arrays())


def test_other_libraries_read_our_files_and_we_read_theirs(tmp_path):
    theirs = {"w": torch.randn(3, 2), "h": torch.randn(4).bfloat16()}
    ow.save(theirs, tmp_path / "ours")
    safetensors.torch.save_file(theirs, tmp_path / "theirs")
    for name, value in theirs.items():
        assert safetensors.torch.load_file(tmp_path / "ours")[name].equal(value)
        assert_equal(ow.load(tmp_path / "theirs")[name].astype(ow.float32), value.float())


def test_tied_weights_stay_one_parameter(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(30, 30, bias=False), nn.Linear(30, 30, bias=False))
        model[1].weight = model[0].weight
        return model

    saved, model = tied(), tied()
    ow.save(saved.state_dict(), tmp_path / "state")
    assert (tmp_path / "state").stat().st_size < 2 * 30 * 30 * 4
    model.load_state_dict(state := ow.load(tmp_path / "state"))
    assert state["0.weight"] is state["1.weight"]
    (weight,) = model.parameters()
    model(ow.tensor(normal(4, 30))).sum().backward()
    optim.SGD(model.parameters(), 1.0).step()
    assert_equal(weight, saved[0].weight.numpy() - weight.grad.numpy())


def test_no_damage_passes_unnoticed(tmp_path):
    path, state = tmp_path / "state", {"w": ow.tensor(normal(2, 3)), "step": 1234}
    ow.save(state, path)
    whole = path.read_bytes()
    # Without its mark, it is some other program's file, and gives just the arrays.
    mark = range(whole.index(b"__metadata__"), whole.index(b'save"') + 4)
    places = (n for n in range(len(whole)) if n not in mark)
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in places]
    for damaged in [b"", whole[:20], whole[:-1], whole + b"0", *flipped]:
        path.write_bytes(damaged)
        with pytest.raises(ow.Error, match="state"):
            ow.load(path)
    path.write_bytes(whole.replace(b'format\\": 1', b'format\\": 2'))
    with pytest.raises(ow.Error, match="has format 2, and this release reads 1"):
        ow.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    path, endless = tmp_path / "state", []
    endless.append(endless)
    ow.save("old", path)
    with pytest.raises(TypeError, match=r"the Linear at obj\['model'\].*state_dict"):
        ow.save({"model": nn.Linear(1, 1)}, path)
    for dtype in (np.uint16, str, object):  # No tensor could hold these on loading.
        with pytest.raises(ow.Error, match=r"array at obj\['key'\].*not supported"):
            ow.save({"key": np.zeros(2, dtype)}, path)
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        ow.load(tmp_path)
    with pytest.raises(ValueError, match="contain itself"):
        ow.save(endless, path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        ow.save(1, tmp_path / "nowhere" / "state")
    full_disk = f"""
        import resource, numpy, opwright as ow
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
        try:
            ow.save(numpy.ones(9999), {str(path)!r})
        except OSError as error:
            print(error)
    """
    assert f"Cannot write {path}" in run_python(full_disk)
    assert ow.load(path) == "old" and os.listdir(tmp_path) == ["state"]


def test_the_random_stream_can_be_saved():
    state, first = ow.get_rng_state(), ow.rand(5)
    ow.set_rng_state(state)
    assert_equal(ow.rand(5), first)
    assert ow.get_rng_state() != state


def test_a_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ow.save({"step": 3}, "~/state")
    assert ow.load("~/state") == ow.load(tmp_path / "state") == {"step": 3}
