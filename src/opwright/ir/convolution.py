"""Convolution as one sum of products of three arrays. The op takes two, and gives the third.

    image[n, g, c, p * stride + t * dilation - before] * filter[g, o, c, t] * output[n, g, o, p]

A transposed convolution gives the image, and a weight's gradient the filter. So the derivatives of
any order are convolutions too. `p` and `t` may each be several axes, and the image is 0 outside.
"""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from opwright.ir import ops
from opwright.ir.node import Node, Shape


class Role(IntEnum):
    IMAGE, FILTER, OUTPUT = range(3)


class Slide(NamedTuple):
    """How the filter moves along one axis."""

    stride: int = 1
    dilation: int = 1
    before: int = 0


class Convolution(NamedTuple):
    slides: tuple[Slide, ...]
    gives: Role

    @property
    def takes(self) -> list[Role]:
        return [role for role in Role if role != self.gives]


def convolve(given: Mapping[Role, Node], slides: tuple[Slide, ...], lengths: Shape) -> Node:
    """The array that is not `given`, with these `lengths` after its first three axes."""
    (gives,) = set(Role) - set(given)
    spec, sizes = Convolution(slides, gives), dict[str, int]()
    labels = ("ngc", "goc", "ngo")
    for role, x in given.items():
        own = dict(zip(labels[role], x.shape, strict=False))
        assert x.ndim == 3 + len(slides) and own | sizes == sizes | own
        sizes |= own
    a, b = (given[role] for role in spec.takes)
    assert a.dtype == b.dtype and not a.is_complex
    shape = (*(sizes[label] for label in labels[gives]), *lengths)
    return Node(ops.CONVOLVE, (a, b), shape, a.dtype, spec)


def arrays_of(node: Node) -> dict[Role, Node]:
    """All three, the node itself among them."""
    spec: Convolution = node.attr
    return dict(zip(spec.takes, node.inputs, strict=True)) | {spec.gives: node}


def multiplications(product: Node) -> int:
    """Of any op in `ops.PRODUCTS`."""
    if product.op is ops.CONVOLVE:
        arrays = arrays_of(product)
        return arrays[Role.OUTPUT].size * math.prod(arrays[Role.FILTER].shape[2:])
    if product.op is ops.GROUPED_MATMUL:
        return product.inputs[0].size * product.shape[-1]
    terms = 2 if product.op is ops.PAIRED_MATMUL else 1
    return terms * product.size * product.inputs[0].shape[-1]
