"""One set of names for the functions of each contender's library."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import opwright as ow
from opwright import clifford
from opwright.clifford.table import product_table

_COMMON = ("sin", "cos", "tanh", "exp", "log", "sqrt", "arange", "zeros", "concat", "where")


def _named(module: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def library(contender: str) -> SimpleNamespace:
    """Each library's best ordinary spelling of what the workloads need."""
    if contender == "opwright":
        products = {
            (4, 2): clifford.fused_gelu_sgp_norm_2d,
            (8, 2): clifford.fused_gelu_sgp_norm_3d,
            (8, 3): clifford.fused_gelu_fcgp_norm_3d,
        }
        return SimpleNamespace(
            **_named(
                ow, *_COMMON, "rsqrt", "silu", "sigmoid", "softplus", "softmax", "log_softmax"
            ),
            **_named(ow, "group_norm", "scan"),
            cross_entropy=partial(ow.cross_entropy, reduction="none"),
            add_norm=ow.fused_add_norm,
            pad_time=lambda x, n: ow.pad(x, ((0, 0), (n, 0), (0, 0))),
            product=lambda x, y, weight: products[len(x), weight.ndim](x, y, weight),
            attention=lambda *x: ow.attention(*x, causal=True),
            conv2d=lambda x, w: ow.conv2d(x, w, padding=1, groups=x.shape[1] // w.shape[1]),
            **_windowed(ow),
            topk=ow.topk,
            experts=partial(_grouped_experts, ow.grouped_matmul),
            grid_sample=ow.grid_sample,
            fft=ow,
        )
    if contender == "jax":
        import jax
        import jax.numpy as jnp

        xp = SimpleNamespace(
            **_named(jnp, *_COMMON),
            **_named(jax.nn, "silu", "sigmoid", "softplus", "softmax", "log_softmax"),
            scan=jax.lax.scan,
            cross_entropy=lambda x, y: (
                jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, y[:, None], -1)[:, 0]
            ),
            group_norm=lambda x, groups, w, b: (
                jax.nn.standardize(x.reshape(len(x), groups, -1), epsilon=1e-5).reshape(x.shape)
                * w[:, None, None]
                + b[:, None, None]
            ),
            add_norm=lambda x, r, w, b: jax.nn.standardize(x + r, epsilon=1e-5) * w + b,
            pad_time=lambda x, n: jnp.pad(x, ((0, 0), (n, 0), (0, 0))),
            attention=lambda *x: jax.nn.dot_product_attention(
                *(y.swapaxes(1, 2) for y in x), is_causal=True
            ).swapaxes(1, 2),
            conv2d=lambda x, w: jax.lax.conv_general_dilated(
                x, w, (1, 1), "SAME", feature_group_count=x.shape[1] // w.shape[1]
            ),
            convolve=lambda x, w, stride, padding: jax.lax.conv_general_dilated(
                x, w, [stride] * (x.ndim - 2), [(padding, padding)] * (x.ndim - 2)
            ),
            convolve_transposed=lambda x, w, stride, padding: jax.lax.conv_transpose(
                x,
                w,
                [stride] * 2,
                [(n - 1 - padding,) * 2 for n in w.shape[2:]],
                dimension_numbers=("NCHW", "OIHW", "NCHW"),
                transpose_kernel=True,
            ),
            topk=jax.lax.top_k,
            experts=_ragged_experts,
            fft=jnp.fft,
            erf=jax.lax.erf,
            rsqrt=jax.lax.rsqrt,
            stack=jnp.stack,
            unstack=jnp.unstack,
        )
    else:
        import torch
        from torch.nn import functional

        xp = SimpleNamespace(
            **_named(torch, *_COMMON, "sigmoid"),
            **_named(functional, "silu", "softplus", "group_norm"),
            log_softmax=lambda x: torch.log_softmax(x, -1),
            cross_entropy=partial(functional.cross_entropy, reduction="none"),
            scan=partial(_python_scan, torch.stack),
            softmax=lambda x: torch.softmax(x, -1),
            add_norm=lambda x, r, w, b: functional.layer_norm(x + r, w.shape, w, b),
            pad_time=lambda x, n: functional.pad(x, (0, 0, n, 0)),
            attention=lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True),
            conv2d=lambda x, w: functional.conv2d(x, w, padding=1, groups=x.shape[1] // w.shape[1]),
            **_windowed(functional),
            topk=torch.topk,
            experts=_experts_in_turn,
            grid_sample=partial(functional.grid_sample, align_corners=False),
            fft=torch.fft,
            erf=torch.erf,
            rsqrt=torch.rsqrt,
            stack=torch.stack,
            unstack=lambda x: x.contiguous().unbind(),
        )
    tables = {2**n: product_table((1,) * n) for n in (2, 3)}
    xp.product = lambda x, y, weight: _weighted_product(xp, tables[len(x)], x, y, weight)
    return xp


def _windowed(module: Any) -> dict[str, Any]:
    def spelled(name: str) -> Callable[..., Any]:
        return lambda x, w, *moves: getattr(module, f"{name}{x.ndim - 2}d")(x, w, None, *moves)

    return {"convolve": spelled("conv"), "convolve_transposed": spelled("conv_transpose")}


def _grouped_experts(product: Any, x: Any, shares: Any, chosen: Any, *layers: Any) -> Any:
    up, down, activation = layers
    y = product(activation(product(x[:, None], up, chosen)), down, chosen)
    return (y * shares[..., None]).sum(axis=1)


def _experts_in_turn(x: Any, shares: Any, chosen: Any, up: Any, down: Any, activation: Any) -> Any:
    """The tokens are sorted once, and each expert's gradient is written once."""
    import torch

    order = chosen.flatten().argsort()
    tokens, counts = order // chosen.shape[1], chosen.flatten().bincount(minlength=len(up))
    parts = zip(
        x.index_select(0, tokens).split(counts.tolist()), up.unbind(), down.unbind(), strict=True
    )
    y = torch.cat([activation(rows @ first) @ second for rows, first, second in parts])
    return torch.zeros_like(x).index_add(0, tokens, y * shares.flatten()[order, None])


def _ragged_experts(x: Any, shares: Any, chosen: Any, up: Any, down: Any, activation: Any) -> Any:
    import jax
    import jax.numpy as jnp

    order = chosen.ravel().argsort()
    tokens, counts = order // chosen.shape[1], jnp.bincount(chosen.ravel(), length=len(up))
    y = jax.lax.ragged_dot(activation(jax.lax.ragged_dot(x[tokens], up, counts)), down, counts)
    return jnp.zeros_like(x).at[tokens].add(y * shares.ravel()[order, None])


def _weighted_product(xp: Any, table: Any, x: Any, y: Any, weight: Any) -> Any:
    """Component by component, which is several times faster than an einsum with the table."""

    def gelu(multivector: Any) -> list[Any]:
        parts = xp.unstack(multivector)
        gate = 0.5 + 0.5 * xp.erf(parts[0] * math.sqrt(0.5))
        return [part * gate for part in parts]

    def total(terms: list[Any]) -> Any:
        return sum(terms[1:], terms[0])

    def path_sum(terms: list[Any]) -> Any:
        (first_sign, i, j), *others = terms
        value = left[i] * right[j]
        for sign, i, j in others:
            value = value + left[i] * right[j] if sign == first_sign else value - left[i] * right[j]
        return value

    def weighted(path: int, terms: list[Any]) -> Any:
        signed = terms[0].sign * weights[path]
        return path_sum(terms) @ signed if weight.ndim == 3 else signed * path_sum(terms)

    left, right = gelu(x), gelu(y)
    weights = xp.unstack(weight if weight.ndim == 3 else weight.T)
    out = [total([weighted(*item) for item in paths.items()]) for paths in table.terms]
    scales = []
    for grade in range(table.grades[-1] + 1):
        squares = total([c * c for c, own in zip(out, table.grades, strict=True) if own == grade])
        scales.append(xp.rsqrt(squares.mean(-1)[..., None] + 1e-6))
    return xp.stack([c * scales[grade] for c, grade in zip(out, table.grades, strict=True)])


def _python_scan(stack: Callable[..., Any], step: Callable[..., Any], carry: Any, xs: Any) -> Any:
    ys = []
    for x in zip(*(x.unbind() for x in xs), strict=True):
        carry, y = step(carry, x)
        ys.append(y)
    return carry, stack(ys)
