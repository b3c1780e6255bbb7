"""What a search learns: examples with class labels, in three separate sets."""

import hashlib
import os
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import data
from opwright.errors import ArgumentError, DTypeError, ShapeError

_MOST_HELD_OUT = 10_000
_MOST_WINDOWS = 1_000_000
_MOST_CLASSES = 1 << 20
_FAIR_OCTAVES = 3


class Split(NamedTuple):
    inputs: NDArray[Any]
    labels: NDArray[np.int64]


class Task:
    """Three pairs of inputs and labels. Models learn from `train`, and `validation` ranks them.

    `test` decides nothing. Inputs are floats of shape (n, features), (n, time, features) or
    (n, channels, height, width), or else whole numbers of shape (n, time), which are tokens.
    """

    def __init__(self, train: Any, validation: Any, test: Any) -> None:
        given = {"train": train, "validation": validation, "test": test}
        sets = [_checked(name, pair) for name, pair in given.items()]
        if len({(x.inputs.shape[1:], x.inputs.dtype) for x in sets}) > 1:
            forms = [f"{x.inputs.dtype} {x.inputs.shape[1:]}" for x in sets]
            raise ShapeError(f"The three sets need inputs of one kind, but have {forms}.")
        self.train, self.validation, self.test = sets
        self.shape: tuple[int, ...] = self.train.inputs.shape[1:]
        self.classes = 1 + max(int(x.labels.max()) for x in sets)
        found = len(np.unique(np.concatenate([x.labels for x in sets])))
        if found < 2 or self.classes > max(100 * found, 1000):
            raise ArgumentError(
                f"The labels take {found} values, up to {self.classes - 1:,}. A task needs two "
                "classes or more, numbered from 0."
            )
        has_tokens = self.train.inputs.dtype == np.int64
        self.tokens = 1 + max(int(x.inputs.max()) for x in sets) if has_tokens else 0

    @classmethod
    def split(cls, inputs: Any, labels: Any, test: Any = None) -> Self:
        """Holds out a random tenth for validation, and another for a test unless it is given."""
        whole = _checked("data", (inputs, labels))
        order = np.random.default_rng(0).permutation(len(whole.labels))
        count = min(len(order) // 10, _MOST_HELD_OUT)
        if not count:
            raise ArgumentError(f"A task needs at least 10 examples, not {len(order)}.")
        parts = np.split(order, [count, count * (2 if test is None else 1)])
        validation, held, train = ((whole.inputs[x], whole.labels[x]) for x in parts)
        return cls(train, validation, held if test is None else test)

    @classmethod
    def from_text(cls, text: str, window: int = 16) -> Self:
        """Each label is the character after a window. The text's last two tenths are held out."""
        if window < 1 or len(text) // 10 <= window:
            raise ArgumentError(f"{len(text)} characters are too few for windows of {window}.")
        ids = np.unique(np.frombuffer(text.encode("utf-32"), "<u4")[1:], return_inverse=True)[1]
        parts = np.split(ids, [len(ids) * 8 // 10, len(ids) * 9 // 10])

        def windows(part: NDArray[Any], most: int) -> tuple[Any, Any]:
            rows = np.lib.stride_tricks.sliding_window_view(part, window + 1)
            rows = rows[:: -(-len(rows) // most)]
            return rows[:, :-1], rows[:, -1]

        return cls(*map(windows, parts, (_MOST_WINDOWS, _MOST_HELD_OUT, _MOST_HELD_OUT)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """From a folder of MNIST's four files, or an .npz file with `inputs` and `labels`."""
        path = Path(path).expanduser()
        if path.is_dir():
            train, test = (data.MNIST(path, x).tensors for x in (True, False))
            return cls.split(train[0][:, None], train[1], (test[0][:, None], test[1]))
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                if not {"inputs", "labels"} <= arrays.keys():
                    raise ValueError(f"It has {list(arrays)}")
                inputs, labels = arrays["inputs"], arrays["labels"]
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            message = f"{path} must be an .npz file with the arrays 'inputs' and 'labels'"
            raise ArgumentError(f"{message}. {error}.") from None
        return cls.split(inputs, labels)

    @cached_property
    def scaling(self) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """Each feature's or channel's mean and spread, unless all are near 0 and 1 already."""
        x = self.train.inputs
        kept = 1 if x.ndim == 4 else x.ndim - 1
        axes = tuple(n for n in range(x.ndim) if n != kept)
        mean = x.mean(axes, np.float64, keepdims=True)[0]
        spread = x.std(axes, np.float64, keepdims=True)[0]
        spread = np.where(spread > 0, spread, 1)
        is_fair = (abs(np.log2(spread)) < _FAIR_OCTAVES) & (abs(mean) < 2**_FAIR_OCTAVES * spread)
        return None if self.tokens or is_fair.all() else (mean, spread)

    def __repr__(self) -> str:
        kind = f"{self.tokens:,} kinds of token" if self.tokens else "floats"
        counts = ", ".join(f"{len(x.labels):,}" for x in (self.train, self.validation, self.test))
        return (
            f"<Task: {self.classes:,} classes from {kind} of shape {self.shape}; sets of {counts}>"
        )

    def fingerprint(self) -> str:
        """A hash of the examples that a search depends on."""
        digest = hashlib.sha256(repr((self.shape, self.classes, self.tokens)).encode())
        for array in (*self.train, *self.validation):
            digest.update(array.data)
        return digest.hexdigest()


def _checked(name: str, pair: Any) -> Split:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise DTypeError(f"The {name} set must be a pair of inputs and labels.")
    inputs, labels = (x.numpy() if isinstance(x, ow.Tensor) else np.asarray(x) for x in pair)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.dtype.kind == "f" and (abs(labels) < _MOST_CLASSES).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    are_tokens = inputs.dtype.kind in "iu"
    if inputs.dtype.kind not in "iuf" or labels.dtype.kind not in "iub":
        found = f"not {inputs.dtype} and {labels.dtype}"
        raise DTypeError(f"The {name} set needs numbers as inputs and whole labels, {found}.")
    if inputs.ndim not in ((2,) if are_tokens else (2, 3, 4)) or not inputs.size:
        raise ShapeError(
            f"The {name} set has {inputs.dtype} inputs of shape {inputs.shape}. Floats need 2 to 4 "
            "axes, none of them empty. Whole numbers are tokens, and need 2: make pixels floats."
        )
    if labels.shape != inputs.shape[:1]:
        raise ShapeError(f"The {name} set has {len(inputs)} inputs, but labels {labels.shape}.")
    for what, x in (("labels", labels), *[("tokens", inputs)] * are_tokens):
        if not 0 <= x.min() <= x.max() < _MOST_CLASSES:
            advice = " Inputs that are no tokens must be floats." * (what == "tokens")
            limit = f"must be from 0 to {_MOST_CLASSES - 1:,}"
            raise ArgumentError(f"The {name} set's {what} {limit}.{advice}")
    with np.errstate(over="ignore"):
        inputs = np.ascontiguousarray(inputs, np.int64 if are_tokens else np.float32)
    if not np.isfinite(inputs).all():
        raise ArgumentError(f"The {name} set has inputs that are not finite in float32.")
    return Split(inputs, np.ascontiguousarray(labels, np.int64))
