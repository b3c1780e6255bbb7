"""Normalisation layers."""

from collections.abc import Sequence

import numpy as np

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.ir import dtypes
from opwright.nn.checks import check_axes, name_of, size
from opwright.nn.module import Module, Parameter
from opwright.ops.checks import as_shape, dtype_of
from opwright.ops.create import ones, zeros
from opwright.ops.normalise import batch_norm, group_norm, layer_norm, rms_norm
from opwright.signals import uninterrupted


def _scale_and_shift(
    shape: int | Sequence[int], affine: bool, bias: bool
) -> tuple[Parameter | None, Parameter | None]:
    if not affine:
        return None, None
    return Parameter(ones(shape)), Parameter(zeros(shape)) if bias else None


class _OverLastAxes(Module):
    normalized_shape: tuple[int, ...]
    weight: Parameter | None

    def _weight_for(self, input: Array) -> Array:
        """The ops learn from the weight's shape how many axes to cover."""
        shape = self.normalized_shape
        if tuple(input.shape[-len(shape) :]) != shape:
            raise ShapeError(
                f"{name_of(self)} needs a shape that ends in {shape}, not {input.shape}."
            )
        if self.weight is None and len(shape) > 1:
            return np.ones(shape, dtype_of(input))
        return self.weight


class LayerNorm(_OverLastAxes):
    """Mean 0 and variance 1 over the last axes, whose lengths are `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = as_shape("LayerNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight, self.bias = _scale_and_shift(self.normalized_shape, elementwise_affine, bias)

    def forward(self, input: Array) -> Array:
        return layer_norm(input, self._weight_for(input), self.bias, self.eps)


class RMSNorm(_OverLastAxes):
    """A root mean square of 1. The default `eps` is the precision of the arithmetic."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        self.normalized_shape = as_shape("RMSNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = Parameter(ones(self.normalized_shape)) if elementwise_affine else None

    def forward(self, input: Array) -> Array:
        precision = np.finfo(np.float64 if dtype_of(input) == dtypes.float64 else np.float32)
        eps = float(precision.eps) if self.eps is None else self.eps
        return rms_norm(input, self._weight_for(input), eps)


class GroupNorm(Module):
    """Mean 0 and variance 1 within each sample's groups of channels, which lie on axis 1."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = size(self, "num_groups", num_groups)
        self.num_channels = size(self, "num_channels", num_channels)
        if num_channels % num_groups:
            raise ArgumentError(
                f"GroupNorm cannot cut {num_channels} channels into {num_groups} groups."
            )
        self.eps, self.affine = eps, affine
        self.weight, self.bias = _scale_and_shift(num_channels, affine, bias)

    def forward(self, input: Array) -> Array:
        if np.shape(input)[1:2] not in ((), (self.num_channels,)):
            raise ShapeError(
                f"GroupNorm needs {self.num_channels} channels on axis 1, not shape {input.shape}."
            )
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Module):
    _spaces: tuple[tuple[str, ...], ...]
    """The axes that may follow the channels."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = size(self, "num_features", num_features)
        self.eps, self.momentum = eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight, self.bias = _scale_and_shift(num_features, affine, bias)
        for name, start in (
            ("running_mean", zeros(num_features)),
            ("running_var", ones(num_features)),
            ("num_batches_tracked", zeros((), dtypes.int64)),
        ):
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, input: Array) -> Array:
        layouts = (("batch", self.num_features, *space) for space in self._spaces)
        check_axes(self, "an input", input, *layouts)
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        if self.running_mean is None or (self.training and not self.track_running_stats):
            return batch_norm(input, None, None, *affine, training=True, eps=self.eps)
        if not self.training:
            return batch_norm(input, *running, *affine, eps=self.eps)
        count, momentum = self.num_batches_tracked + 1, self.momentum
        if momentum is None:  # All batches so far weigh the same.
            momentum = 1 / count.astype(dtypes.float64)
        with uninterrupted():
            output = batch_norm(input, *running, *affine, True, momentum, self.eps)
            self.num_batches_tracked.copy_(count)
        return output


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (batch, channels) or (batch, channels, length)."""

    _spaces = ((), ("length",))


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of (batch, channels, height, width)."""

    _spaces = (("height", "width"),)
