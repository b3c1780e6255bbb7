import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal

import opwright as ow
from opwright.metrics import (
    accuracy,
    confusion_matrix,
    f1_score,
    mean_squared_error,
    precision,
    recall,
    root_mean_squared_error,
)

# Class 2 is never predicted, class 3 is only predicted, and class 4 occurs nowhere.
TARGETS = np.array([0, 0, 0, 0, 1, 1, 2])
LABELS = np.array([0, 0, 1, 3, 1, 1, 1])
SCORES = np.eye(5, dtype=np.float32)[LABELS] - 3


def three_scores(predictions, targets, **options):
    return ow.stack([f(predictions, targets, **options) for f in (precision, recall, f1_score)])


scored = ow.primitive(three_scores)


@pytest.mark.parametrize(
    ("average", "expected"),
    [
        (None, [[1, 1 / 2, 0, 0, 0], [1 / 2, 1, 0, 0, 0], [2 / 3, 2 / 3, 0, 0, 0]]),
        ("macro", [3 / 8, 3 / 8, 1 / 3]),
        ("micro", [4 / 7, 4 / 7, 4 / 7]),
        ("weighted", [5 / 7, 4 / 7, 4 / 7]),
    ],
)
def test_worked_values_with_absent_classes(average, expected):
    assert_close(scored(SCORES, TARGETS, average=average), expected)
    assert_close(scored(LABELS, TARGETS, average=average, num_classes=5), expected)


def test_binary_scores_are_those_of_class_one():
    predictions, targets = np.array([1, 1, 1, 0, 0, 0, 0]), np.array([1, 0, 0, 1, 1, 1, 0])
    assert_close(scored(predictions, targets, average="binary"), [1 / 3, 1 / 4, 2 / 7])
    assert_close(scored(predictions * 0, targets * 0, average="binary"), [0, 0, 0])
    assert_equal(confusion_matrix(predictions > 0, targets > 0), [[1, 2], [3, 1]])


def test_counts_over_several_axes_match_numpy_on_every_kind_of_array():
    scores, targets = normal(3, 67, 20), np.random.default_rng(0).integers(0, 20, (3, 67), np.uint8)
    expected = np.zeros((20, 20), np.int64)
    np.add.at(expected, (targets, scores.argmax(-1)), 1)
    for convert in (np.asarray, torch.tensor, ow.tensor):
        matrix, share = (f(convert(scores), convert(targets)) for f in (confusion_matrix, accuracy))
        assert type(matrix) is type(share) is type(convert(scores))
        assert (np.asarray(matrix).dtype, np.asarray(share).dtype) == (np.int64, np.float32)
        assert_equal(matrix, expected)
        assert_close(share, expected.trace() / 201)
    labels = scores.argmax(-1).astype(np.uint8)
    assert_equal(confusion_matrix(labels, targets, num_classes=20), expected)
    assert_close(accuracy(labels, targets), expected.trace() / 201)


def test_metrics_run_inside_a_compiled_training_step():
    logits = ow.tensor(SCORES, requires_grad=True)

    @ow.jit
    def step(targets):
        ow.cross_entropy(logits, targets).backward()
        return accuracy(logits, targets), f1_score(logits, targets)

    assert_close([x.item() for x in step(ow.tensor(TARGETS))], [4 / 7, 1 / 3])
    with pytest.raises(IndexError):
        step(ow.tensor(TARGETS + 3))


def test_a_nan_score_is_never_right_and_a_tie_goes_to_the_first():
    scores = np.float32([[np.nan, np.nan], [0, np.nan], [9, np.nan], [1, 1], [0, np.inf]])
    targets = np.array([0, 1, 0, 0, 1])
    assert_close(accuracy(scores, targets), 2 / 5)
    assert_equal(confusion_matrix(scores, targets), [[1, 0], [0, 1]])
    assert_close(scored(scores, targets, average=None), [[1, 1], [1 / 3, 1 / 2], [1 / 2, 2 / 3]])


def test_no_samples():
    assert np.isnan(accuracy(SCORES[:0], TARGETS[:0]))
    assert_equal(scored(SCORES[:0], TARGETS[:0]), [0, 0, 0])


@pytest.mark.parametrize("label", [-1, 5])
@pytest.mark.parametrize("metric", [accuracy, confusion_matrix, precision, recall])
def test_labels_out_of_range_raise(metric, label):
    wrong = np.append(TARGETS[1:], label)
    with pytest.raises(IndexError, match=f"target {label} "):
        metric(LABELS, wrong, num_classes=5)
    with pytest.raises(IndexError, match=f"prediction {label} "):
        metric(wrong, TARGETS, num_classes=5)


@pytest.mark.parametrize(
    ("metric", "predictions", "targets", "options", "kind", "message"),
    [
        (accuracy, SCORES[:, 0], TARGETS, {}, TypeError, "Threshold them"),
        (accuracy, SCORES[:, :1], TARGETS, {}, ValueError, r"two classes.*\(7, 1\)"),
        (accuracy, LABELS[:, None], TARGETS, {}, ValueError, r"two classes.*\(7, 1\)"),
        (accuracy, LABELS, TARGETS[:, None], {}, ValueError, r"\(7, 1\).*\(7,\)"),
        (accuracy, SCORES.T, TARGETS, {}, ValueError, r"last axis.*\(5, 7\)"),
        (accuracy, SCORES, TARGETS * 1.0, {}, TypeError, "targets, not float64"),
        (accuracy, SCORES * 1j, TARGETS, {}, TypeError, "complex"),
        (recall, LABELS, TARGETS, {}, ValueError, "recall needs num_classes="),
        (recall, LABELS, TARGETS, {"num_classes": 0}, ValueError, "1 or more"),
        (recall, SCORES, TARGETS, {"num_classes": 4}, ValueError, "scores for 5"),
        (recall, SCORES, TARGETS, {"average": "mean"}, ValueError, "'macro'"),
        (recall, SCORES, TARGETS, {"average": "binary"}, ValueError, "there are 5"),
        (mean_squared_error, SCORES[:, :1], TARGETS, {}, ValueError, r"\(7, 1\) and \(7,\)"),
        (root_mean_squared_error, TARGETS, TARGETS[:1], {}, ValueError, "root_mean.*equal shapes"),
    ],
)
def test_ambiguous_input_is_refused(metric, predictions, targets, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        metric(predictions, targets, **options)
    assert isinstance(caught.value, ow.Error)


@pytest.mark.parametrize(
    ("predictions", "targets", "dtype"),
    [
        (normal(5, 3), normal(5, 3, seed=1, dtype=np.float64), np.float64),
        (np.uint8([0, 200]), np.uint8([255, 1]), np.float32),
        (np.float16([1000, 0]), np.float16([0, 1]), np.float32),
    ],
)
def test_squared_errors_match_float64(predictions, targets, dtype):
    expected = np.mean((predictions.astype(float) - targets.astype(float)) ** 2)
    found = mean_squared_error(predictions, targets)
    assert found.dtype == dtype
    assert_close(found, expected)
    assert_close(root_mean_squared_error(predictions, targets), np.sqrt(expected))


def test_squared_errors_of_integers_that_float32_cannot_hold():
    assert mean_squared_error(np.array([2**24 + 1, 2**40]), np.array([2**24, 2**40 + 3])) == 5
