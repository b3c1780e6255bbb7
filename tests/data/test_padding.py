"""`PaddingCollator`, against PyTorch's `pad_sequence` and against batches written out."""

import collections

import numpy as np
import pytest
import torch
from helpers import assert_equal, normal
from torch.nn.utils.rnn import pad_sequence

import opwright as ow
from opwright.data import DataLoader, PaddingCollator

Pair = collections.namedtuple("Pair", "source target")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, ow.tensor, np.ndarray.tolist])
def test_a_loader_pads_as_pytorch_does(side, convert):
    frames = [normal(n, 3, seed=n) for n in (2, 5, 0, 1)]
    items = [(convert(x), n) for n, x in enumerate(frames)]
    collator = PaddingCollator(-1.5, side=side, lengths=True, mask=True)
    (((values, lengths, mask), labels),) = DataLoader(items, 4, collate_fn=collator)
    expected = pad_sequence(list(map(torch.tensor, frames)), True, -1.5, side)
    assert_equal(values, expected)
    assert_equal(mask, expected[..., 0] != -1.5)
    assert (lengths.tolist(), labels.tolist()) == ([2, 5, 0, 1], [0, 1, 2, 3])
    assert (values.dtype, lengths.dtype, mask.dtype) == (np.float32, np.int64, bool)


def test_a_list_may_hold_the_scalars_of_any_library():
    batch = PaddingCollator()([list(np.arange(1, 3)), list(torch.arange(1, 4)), [7]])
    assert batch.tolist() == [[1, 2, 0], [1, 2, 3], [7, 0, 0]]


def test_steps_of_no_width_are_still_real():
    _, mask = PaddingCollator(mask=True)([np.ones((2, 0)), [[]], []])
    assert mask.tolist() == [[True, True], [True, False], [False, False]]


def test_each_part_of_a_nested_item_has_its_own_settings():
    items = [
        {"text": Pair([1, 2, 3], [4]), "place": [0.5, 1], "name": "a", "words": []},
        {"text": Pair([5], []), "place": [2, 3], "name": "b", "words": ["x", "y"]},
    ]
    collator = PaddingCollator({"text": {"target": -100}}, axis={"place": None}, multiple_of=4)
    batch = collator(items)
    assert batch["text"].source.tolist() == [[1, 2, 3, 0], [5, 0, 0, 0]]
    assert batch["text"].target.tolist() == [[4, -100, -100, -100], [-100] * 4]
    assert batch["place"].tolist() == [[0.5, 1], [2, 3]]
    assert (batch["text"].target.dtype, batch["place"].dtype) == (np.int64, np.float32)
    assert (batch["name"], batch["words"]) == (["a", "b"], [[], ["x", "y"]])


def test_a_list_of_arrays_or_of_unlike_things_is_a_structure():
    sources, targets = PaddingCollator()([[np.ones(1), np.ones(2)], [np.ones(2), np.ones(3)]])
    assert (sources.tolist(), targets.shape) == ([[1, 0], [1, 1]], (2, 3))
    tokens, labels = PaddingCollator(length=3)([[[1, 2], 7], [[], 8]])
    assert (tokens.tolist(), labels.tolist()) == ([[1, 2, 0], [0, 0, 0]], [7, 8])


@pytest.mark.parametrize(
    ("side", "expected"),
    [
        ("right", [[[1, 2], [3, 0], [0, 0]], [[4, 0], [0, 0], [0, 0]]]),
        ("left", [[[1, 2], [0, 3], [0, 0]], [[0, 0], [0, 0], [0, 4]]]),
    ],
)
def test_lists_may_be_ragged_on_several_axes(side, expected):
    collator = PaddingCollator(axis=(0, 1), side=side, lengths=True, mask=True)
    values, lengths, mask = collator([[[1, 2], [3], []], [[4]]])
    assert (values.tolist(), lengths.tolist()) == (expected, [[3, 2], [1, 1]])
    assert_equal(mask, np.array(expected) > 0)


def test_images_keep_their_channels_and_dtype():
    images = [np.ones((3, 2, 4), np.uint8), np.ones((3, 5, 1), np.uint8)]
    values, mask = PaddingCollator(255, axis=(-2, -1), mask=True)(images)
    gaps = [((0, 0), (0, 3), (0, 0)), ((0, 0), (0, 0), (0, 3))]
    expected = np.stack(
        [np.pad(x, gap, constant_values=255) for x, gap in zip(images, gaps, strict=True)]
    )
    assert_equal(values, expected)
    assert_equal(mask, expected[:, 0] == 1)
    assert values.dtype == np.uint8


@pytest.mark.parametrize(
    ("options", "items", "message"),
    [
        ({}, [], "one item or more"),
        ({}, [np.ones((2, 3)), np.ones((1, 4))], "axis 1 has the lengths 3 and 4"),
        ({}, [np.ones((2, 3)), np.ones(3)], "has 2 axes and another has 1"),
        ({}, [{"a": [1]}, {"a": 1}], r"one item\['a'\] is a sequence of 1 and another is a number"),
        ({"axis": 1}, [[1]], "axis 1 of item, which has 1 axes"),
        ({"axis": None}, [[1], [1, 2]], r"shape \(1,\) and another"),
        ({"length": 2}, [([1, 2, 3],)], r"length=2, but one item\[0\] is 3 long"),
        ({"length": 6, "multiple_of": 4}, [[1]], "does not divide"),
        ({"side": "both"}, [[1]], "'left', 'right'"),
        ({"value": -100}, [np.ones(2, np.uint8)], "-100, which uint8 does not hold"),
        ({"value": 0.5}, [[1]], "0.5, which int64 does not hold"),
        ({"value": -1e9}, [np.ones(2, np.float16)], "float16 does not hold"),
        ({"value": "0"}, [[1]], "needs a number"),
        ({"value": {"label": 1}}, [{"labels": [1]}], r"\['label'\], but item has the parts"),
        ({"value": {0: 1}}, [[1]], "item has no parts"),
    ],
)
def test_bad_input_names_its_cause(options, items, message):
    with pytest.raises(ow.Error, match=message):
        PaddingCollator(**options)(items)
