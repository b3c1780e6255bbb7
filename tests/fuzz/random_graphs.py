"""Random programs, each written twice: for Opwright, and for PyTorch as a second opinion."""

import math
import random

import numpy as np
import torch

import opwright as ow

LENGTHS = (1, 2, 2, 3, 3, 4, 5, 6, 8, 12, 16, 17, 24, 33, 64, 70, 130)
LARGEST = 60_000


def strided_array(rng, shape, dtype):
    """Normal values in a random layout: permuted, stepped, reversed or plain."""
    source, is_whole = np.random.default_rng(rng.getrandbits(32)), np.dtype(dtype).kind in "iu"
    values = source.integers(-300, 300, shape) if is_whole else source.standard_normal(shape)
    values = values.astype(dtype)
    if not shape or rng.random() < 0.5:
        return values
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice((1, 1, 1, 2, -1)) for _ in shape]
    store = np.full([shape[a] * abs(steps[a]) for a in order], 99 if is_whole else np.nan, dtype)
    array = store.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    array[...] = values
    return array


class RandomProgram:
    """`steps` are (name, ours, theirs, operand numbers). Shapes are found by running theirs."""

    def __init__(self, seed, dtype, makers=None):
        self.rng = rng = random.Random(seed)
        self.dtype = dtype
        self.arrays, self.steps, self.shapes = [], [], []
        self.new_input(self.shape())
        for _ in range(rng.randint(2, 14)):
            number = len(self.shapes) - 1 if rng.random() < 0.6 else rng.randrange(len(self.shapes))
            rng.choice(makers or MAKERS)(self, number, self.shapes[number])
        last = len(self.shapes) - 1
        self.outputs = [last, *rng.sample(range(last + 1), rng.randint(0, min(2, last)))]

    def shape(self):
        while True:
            shape = [self.rng.choice(LENGTHS) for _ in range(self.rng.choice((1, 2, 2, 3, 3, 4)))]
            if self.rng.random() < 0.04:
                shape[self.rng.randrange(len(shape))] = 0
            if math.prod(shape) <= LARGEST / 4:
                return tuple(shape)

    def new_input(self, shape):
        self.steps.append(("input", len(self.arrays), None, ()))
        self.arrays.append(strided_array(self.rng, tuple(shape), self.dtype))
        self.shapes.append(tuple(shape))
        return len(self.shapes) - 1

    def with_shape(self, shape):
        found = [n for n, other in enumerate(self.shapes) if other == tuple(shape)]
        return (
            self.rng.choice(found) if found and self.rng.random() < 0.7 else self.new_input(shape)
        )

    def add(self, name, ours, theirs, *operands):
        theirs = theirs or ours
        blanks = (torch.from_numpy(np.zeros(self.shapes[n], self.dtype)) for n in operands)
        shape = tuple(theirs(*blanks).shape)
        if math.prod(shape) <= LARGEST:
            self.steps.append((name, ours, theirs, operands))
            self.shapes.append(shape)

    def run(self, inputs, side):
        values = []
        for step in self.steps:
            is_input = step[0] == "input"
            values.append(
                inputs[step[1]] if is_input else step[side](*(values[n] for n in step[3]))
            )
        return tuple(values[n] for n in self.outputs)

    def ours(self, *inputs):
        return self.run(inputs, 1)

    def theirs(self, *inputs):
        return self.run(inputs, 2)

    def __str__(self):
        rows = zip(self.steps, self.shapes, strict=True)
        lines = [f"{n} = {step[0]}{step[3]} {shape}" for n, (step, shape) in enumerate(rows)]
        return "\n".join([*lines, f"return {self.outputs}"])


UNARY = {
    "sin": (ow.sin, torch.sin),
    "tanh": (ow.tanh, torch.tanh),
    "erf": (ow.erf, torch.erf),
    "bell": (lambda x: ow.exp(-x * x), lambda x: torch.exp(-x * x)),
    "log": (lambda x: ow.log(1 + x * x), lambda x: torch.log(1 + x * x)),
    "rsqrt": (lambda x: ow.rsqrt(2 + x * x), lambda x: torch.rsqrt(2 + x * x)),
    "affine": (lambda x: 0.3 * x - 0.2, None),
    "gate": (lambda x: ow.where(x > 0, x**3 / (1 + x**2), 0), lambda x: x.relu() ** 3 / (1 + x**2)),
}
BINARY = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / (1 + b * b),
}


def unary(p, x, shape):
    name = p.rng.choice(list(UNARY))
    p.add(name, *UNARY[name], x)


def binary(p, x, shape):
    other = list(shape)
    if p.rng.random() < 0.5:
        other = [1 if p.rng.random() < 0.4 else n for n in shape][p.rng.randint(0, len(shape)) :]
    name = p.rng.choice(list(BINARY))
    p.add(name, BINARY[name], None, *p.rng.sample([x, p.with_shape(other)], 2))


def some_axes(p, shape):
    return tuple(p.rng.sample(range(len(shape)), p.rng.choice((1, p.rng.randint(1, len(shape))))))


def reduction(p, x, shape):
    if not shape:
        return
    axes, keep = some_axes(p, shape), p.rng.random() < 0.5
    scale = 1 / math.sqrt(max(1, math.prod(shape[a] for a in axes)))
    p.add(f"sum{axes}", lambda v: v.sum(axes, keepdims=keep) * scale, None, x)


def extremum(p, x, shape):
    """Only of inputs: rounding could decide a near tie between computed values either way."""
    if shape and math.prod(shape):
        axes = some_axes(p, shape)
        source = p.new_input(shape)
        p.add(
            f"max{axes}",
            lambda v: v.max(axes, keepdims=True),
            lambda v: v.amax(axes, keepdims=True),
            source,
        )
        p.add("subtract", BINARY["subtract"], None, x, len(p.shapes) - 1)


def normalise(p, x, shape):
    if not shape or not math.prod(shape):
        return
    axes = some_axes(p, shape)
    if p.rng.random() < 0.5:
        p.add(
            f"softmax{axes[0]}", lambda v: ow.softmax(v, axes[0]), lambda v: v.softmax(axes[0]), x
        )
    else:
        p.add(f"norm{axes}", lambda v: v / (1 + (v * v).mean(axes, keepdims=True)) ** 0.5, None, x)


def permute(p, x, shape):
    order = tuple(p.rng.sample(range(len(shape)), len(shape)))
    p.add(f"permute{order}", lambda v: v.permute(order), None, x)


def reshape(p, x, shape):
    new = list(shape)
    for _ in range(p.rng.randint(1, 2)):
        at = p.rng.randint(0, len(new))
        size = math.prod(new[at : at + p.rng.randint(1, 2)][:2]) if at < len(new) else 1
        span = 1 if at < len(new) and size == new[at] else 2
        divisor = p.rng.choice([d for d in range(1, 17) if size % d == 0])
        new[at : at + span] = [size] if p.rng.random() < 0.4 else [divisor, size // divisor]
    if len(new) <= 5:
        p.add(f"reshape{new}", lambda v: v.reshape(new), None, x)


def broadcast(p, x, shape):
    new = [p.rng.choice(LENGTHS[:8]) if n == 1 else n for n in (1, *shape)][-5:]
    p.add(f"broadcast{new}", lambda v: v.broadcast_to(new), None, x)


def index(p, x, shape):
    if not shape:
        return
    axis = p.rng.randrange(len(shape))
    length, lead = shape[axis], (slice(None),) * axis
    if length and p.rng.random() < 0.3:
        at = p.rng.randrange(length)
        p.add(f"index{axis, at}", lambda v: v[(*lead, at)], None, x)
        return
    ends = [p.rng.choice((None, p.rng.randint(-length, length))) for _ in range(2)]
    part = slice(*ends, p.rng.choice((1, 1, 1, 2, 3, -1, -2)))
    kept = torch.tensor(range(length)[part], dtype=torch.long)
    if len(kept) or p.rng.random() < 0.2:
        p.add(
            f"slice{axis, part}",
            lambda v: v[(*lead, part)],
            lambda v: v.index_select(axis, kept),
            x,
        )


def pad(p, x, shape):
    if not shape:
        return
    widths = [p.rng.choice(((0, 0), (p.rng.randint(0, 3), p.rng.randint(0, 3)))) for _ in shape]
    flat, fill = [w for pair in reversed(widths) for w in pair], p.rng.choice((0.0, 0.0, 0.5))
    p.add(
        f"pad{widths}",
        lambda v: ow.pad(v, widths, constant_values=fill),
        lambda v: torch.nn.functional.pad(v, flat, value=fill),
        x,
    )


def margin(p, x, shape):
    """A window that starts in the padding, and often never reaches the value."""
    if not shape:
        return
    axis, before, length = p.rng.randrange(len(shape)), p.rng.randint(1, 4), p.rng.randint(1, 4)
    widths = [(before * (n == axis), 0) for n in range(len(shape))]
    flat = [w for pair in reversed(widths) for w in pair]
    window = (*[slice(None)] * axis, slice(length))
    p.add(
        f"margin{axis, before, length}",
        lambda v: ow.pad(v, widths)[window],
        lambda v: torch.nn.functional.pad(v, flat)[window],
        x,
    )


def join(p, x, shape):
    if shape and p.rng.random() < 0.6:
        axis = p.rng.randrange(len(shape))
        other = [*shape[:axis], p.rng.choice((shape[axis], 1, 5, 20)), *shape[axis + 1 :]]
        ours, theirs, y = ow.concat, torch.cat, p.with_shape(other)
    elif len(shape) < 5:
        axis = p.rng.randint(0, len(shape))
        ours, theirs, y = ow.stack, torch.stack, p.with_shape(shape)
    else:
        return
    operands = [x, y, *[p.with_shape(shape)] * p.rng.randint(0, 1)]
    p.add(f"{ours.__name__}{axis}", lambda *v: ours(v, axis), lambda *v: theirs(v, axis), *operands)


def components(p, x, shape):
    short = [axis for axis, length in enumerate(shape) if 1 < length <= 8]
    if short:
        axis = p.rng.choice(short)

        def mixed(parts):
            return [a * b + parts[0] for a, b in zip(parts, parts[::-1], strict=True)]

        p.add(
            f"components{axis}",
            lambda v: ow.stack(mixed(ow.unstack(v, axis)), axis),
            lambda v: torch.stack(mixed(v.unbind(axis)), axis),
            x,
        )


def matmul(p, x, shape):
    if shape:
        batch = shape[:-2] if p.rng.random() < 0.4 else ()
        other = (*batch, shape[-1], p.rng.choice(LENGTHS))
        if math.prod(other) <= LARGEST:
            scale = 1 / math.sqrt(max(1, shape[-1]))
            p.add("matmul", lambda a, b: a @ b * scale, None, x, p.with_shape(other))


def gather(p, x, shape):
    if not shape or not math.prod(shape):
        return
    axis, source = p.rng.randrange(len(shape)), np.random.default_rng(p.rng.getrandbits(32))
    count = p.rng.choice(LENGTHS[:12])
    if p.rng.random() < 0.5:
        at = source.integers(0, shape[axis], count)
        ours, theirs = ow.take, torch.index_select
    else:
        at = source.integers(0, shape[axis], (*shape[:axis], count, *shape[axis + 1 :]))
        ours, theirs = ow.take_along_axis, torch.gather
    p.add(
        f"{ours.__name__}{axis}",
        lambda v: ours(v, at, axis),
        lambda v: theirs(v, axis, torch.tensor(at)),
        x,
    )


def along_an_axis(p, x, shape):
    if not shape or not math.prod(shape):
        return
    axis = p.rng.randrange(len(shape))
    scale, length = shape[axis] ** -0.5, p.rng.choice(LENGTHS)
    name, function = p.rng.choice(
        [
            ("cumsum", lambda xp, v: v.cumsum(axis) * scale),
            ("prod", lambda xp, v: (1 + xp.sin(v) / shape[axis]).prod(axis)),
            ("roll", lambda xp, v: xp.roll(v, length, axis)),
            ("fft", lambda xp, v: (fourier(xp).fft(v, length, axis, "ortho") * (1 - 2j)).imag),
            (
                "rfft",
                lambda xp, v: fourier(xp).irfft(fourier(xp).rfft(v, None, axis), length, axis),
            ),
        ]
    )
    p.add(f"{name}{axis}", lambda v: function(ow, v), lambda v: function(torch, v), x)


def fourier(xp):
    return torch.fft if xp is torch else ow


def loop(p, x, shape):
    """Over a body of random steps, which also use a value from outside."""
    if not shape or not math.prod(shape):
        return
    axis, size, reverse = (
        p.rng.randrange(len(shape)),
        p.rng.choice(LENGTHS[:8]),
        p.rng.random() < 0.5,
    )
    unary, binary = UNARY[p.rng.choice(["sin", "tanh", "bell"])], BINARY[p.rng.choice(list(BINARY))]
    outside = p.with_shape(shape[:axis] + shape[axis + 1 :])

    def scanned(v, w):
        def step(carry, item):
            return unary[0](binary(item, w) + carry / 2), carry * item

        first = w.astype((v + w.expand_dims(axis)).dtype)
        last, ys = ow.scan(step, first, v, axis=axis, reverse=reverse, checkpoint_every=size)
        return ys + last.expand_dims(axis)

    def unrolled(v, w):
        carry, ys = w, {}
        for n in range(shape[axis])[:: -1 if reverse else 1]:
            item = v.select(axis, n)
            carry, ys[n] = unary[1](binary(item, w) + carry / 2), carry * item
        return torch.stack([ys[n] for n in sorted(ys)], axis) + carry.unsqueeze(axis)

    def plain(v, w):
        return unary[1](binary(v, w.unsqueeze(axis)))

    def chunked(v, w):
        return ow.chunked(lambda v: unary[0](binary(v, w.expand_dims(axis))), axis=axis, size=size)(
            v
        )

    name, *pair = p.rng.choice([("scan", scanned, unrolled), ("chunked", chunked, plain)])
    p.add(f"{name}{axis, size, reverse}", *pair, x, outside)


def convolution(p, x, shape):
    if len(shape) not in (3, 4) or not math.prod(shape):
        return
    groups = p.rng.choice((1, shape[1]))
    taps = [p.rng.randint(1, min(3, length)) for length in shape[2:]]
    options = {"stride": p.rng.randint(1, 3), "padding": p.rng.randint(0, 2), "groups": groups}
    weight = p.with_shape((groups * p.rng.randint(1, 2), shape[1] // groups, *taps))
    name, scale = f"conv{len(taps)}d", (shape[1] // groups * math.prod(taps)) ** -0.5
    ours, theirs = getattr(ow, name), getattr(torch, name)
    p.add(
        f"{name}{options}",
        lambda *v: ours(*v, **options) * scale,
        lambda *v: theirs(*v, **options) * scale,
        x,
        weight,
    )


def scatter(p, x, shape):
    if not shape or not math.prod(shape):
        return
    axis, count = p.rng.randrange(len(shape)), p.rng.choice(LENGTHS[:12])
    other = (*shape[:axis], count, *shape[axis + 1 :])
    at = np.random.default_rng(p.rng.getrandbits(32)).integers(0, shape[axis], other)
    p.add(
        f"scatter{axis}",
        lambda v, w: ow.scatter_add(v, at, w, axis),
        lambda v, w: v.scatter_add(axis, torch.tensor(at), w),
        x,
        p.with_shape(other),
    )


def choice(p, x, shape):
    """A new input decides, for the same reason as in `extremum`."""
    axis = p.rng.randrange(len(shape)) if shape else None
    options = [
        ("where", lambda xp, v, w: xp.where(w > 0, v, w)),
        ("maximum", lambda xp, v, w: v * xp.maximum(w, -w - 1)),
    ]
    if shape and math.prod(shape):
        options.append(("sorted", lambda xp, v, w: in_order_of(xp, w, v, axis)))
    name, function = p.rng.choice(options)
    pair = (lambda *v: function(ow, *v), lambda *v: function(torch, *v))
    p.add(f"{name}{axis}", *pair, x, p.new_input(shape))


def in_order_of(xp, keys, values, axis):
    if xp is torch:
        return values.gather(axis, keys.argsort(dim=axis, stable=True))
    return ow.take_along_axis(values, ow.argsort(keys, axis), axis)


def recomputed(p, x, shape):
    ours, theirs = UNARY[p.rng.choice(["sin", "tanh", "log"])]
    p.add(
        "checkpoint",
        lambda *v: ow.checkpoint(lambda a, b: ours(a * b))(*v),
        lambda a, b: theirs(a * b),
        x,
        p.with_shape(shape),
    )


def attention(p, x, shape):
    if len(shape) > 1 and 0 < math.prod(shape) * shape[-2] <= 4 * LARGEST:
        causal, attend = p.rng.random() < 0.5, torch.nn.functional.scaled_dot_product_attention
        p.add(
            f"attention{causal}",
            lambda *v: ow.attention(*v, causal=causal),
            lambda *v: attend(*v, is_causal=causal),
            x,
            p.with_shape(shape),
            p.with_shape(shape),
        )


WHOLE = {
    "add": lambda xp, a, b: a + b,
    "subtract": lambda xp, a, b: a - 3 * b,
    "multiply": lambda xp, a, b: a * b,
    "quotient": lambda xp, a, b: a // (b & 126 | 3) + (a | 1) // (b | 1),
    "remainder": lambda xp, a, b: a % (b % 23 + 1),
    "bits": lambda xp, a, b: (a ^ b) & (~a | 5),
    "extremes": lambda xp, a, b: xp.maximum(a, b) - xp.minimum(abs(a), b),
    "where": lambda xp, a, b: xp.where((a < b) | (a == 7), -a, b),
}


def whole_binary(p, x, shape):
    other = [1 if p.rng.random() < 0.2 else n for n in shape]
    function = WHOLE[name := p.rng.choice(list(WHOLE))]
    pair = (lambda *v: function(ow, *v), lambda *v: function(torch, *v))
    p.add(name, *pair, *p.rng.sample([x, p.with_shape(other)], 2))


def whole_fold(p, x, shape):
    if not shape or not math.prod(shape):
        return
    axis, axes = p.rng.randrange(len(shape)), some_axes(p, shape)
    name, ours, theirs = p.rng.choice(
        [
            ("sum", lambda v: v.sum(axes), None),
            ("cumsum", lambda v: v.cumsum(axis), None),
            ("argmax", lambda v: v.argmax(axis), None),
            ("any", lambda v: (v > 100).any(axis), None),
            ("min", lambda v: v.min(axes), lambda v: v.amin(axes)),
            ("sort", lambda v: ow.sort(v, axis), lambda v: v.sort(axis).values),
        ]
    )
    p.add(
        f"{name}{axis, axes}",
        lambda v: ours(v).astype(v.dtype),
        lambda v: (theirs or ours)(v).to(v.dtype),
        x,
    )


MAKERS = (
    *(unary, unary, binary, binary, binary, binary, reduction, reduction, extremum, normalise),
    *(permute, reshape, reshape, broadcast, index, index, pad, join, components, matmul, gather),
    *(along_an_axis, along_an_axis, loop, convolution),
)
MORE_MAKERS = (*MAKERS, margin, scatter, choice, choice, recomputed, attention)
WHOLE_MAKERS = (
    *(whole_binary, whole_binary, whole_binary, whole_binary, whole_fold, whole_fold, whole_fold),
    *(permute, reshape, broadcast, index, join, components, gather, scatter, choice),
)
