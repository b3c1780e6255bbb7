import numpy as np
import torch

import opwright as ow
from cases.row import COMPLEX, MISMATCHED, ONE, TWO, Case, either, operator, same


def lgamma(x):
    return torch.lgamma(x + 40) - sum(torch.log(x + n) for n in range(40))


def digamma(x):
    """PyTorch's own has a derivative of only nine digits, which shifting the argument mends."""
    return torch.digamma(x + 40) - sum(1 / (x + n) for n in range(40))


def shift(name):
    def shifted(xp, a, b):
        function = getattr(xp, name if xp is ow else f"bitwise_{name}")
        return function(xp.where(a > 0, 1000, -77), xp.where(b > 0, 3, 70))

    return either(name, shifted, TWO, rejects=[[(3,), (3,)]])


CASES = [
    *map(same, ["abs", "negative", "sign", "exp", "expm1", "sin", "cos", "tanh", "erf"]),
    *map(same, ["floor", "ceil", "round", "isnan", "isfinite"]),
    *(same(name, positive=True) for name in ["log", "log1p", "sqrt", "rsqrt"]),
    *(same(name, shapes=TWO) for name in ["add", "subtract", "multiply", "maximum", "minimum"]),
    same("divide", shapes=TWO, positive=True),
    same("remainder", shapes=TWO),
    Case("floor_divide", lambda a, b: a.detach() // b.detach(), TWO),
    Case("power", torch.pow, TWO, positive=True),
    operator("power fixed", lambda x: x**3 + x**-2 + x**0.5 + x**-0.5 + x**0, ONE, positive=True),
    operator("power by a float", lambda x: x**1.7 + 2**x, ONE, positive=True),
    operator("add operators", lambda a, b: (2 - a) * b / 3 + -b - 1 / (1.5 + abs(a))),
    operator("where comparisons", lambda a, b: (a < b) & ~(a >= 0.5) | (a == b) ^ (b != 0)),
    Case("clip", lambda x: x.clip(-0.5, 0.7), ONE, lambda x: ow.clip(x, -0.5, 0.7)),
    Case("clip below", torch.clamp_min, TWO, ow.clip),
    Case(
        "where",
        lambda a, b: torch.where(a > b, a, b * b),
        TWO,
        lambda a, b: ow.where(a > b, a, b * b),
    ),
    Case("stop_gradient", lambda x: x * x.detach(), ONE, lambda x: x * ow.stop_gradient(x)),
    *(same(name, rejects=[[COMPLEX]]) for name in ["exp2", "sinh", "cosh", "arctan"]),
    same("log2", positive=True, rejects=[["text"]]),
    same("arctan2", shapes=TWO, rejects=[MISMATCHED]),
    either("tan", lambda xp, x: xp.tan(xp.tanh(x))),
    either("arcsin", lambda xp, x: xp.arcsin(xp.sin(x) * 0.95)),
    either("arccos", lambda xp, x: xp.arccos(xp.sin(x) * 0.95)),
    same("arcsinh", rejects=[[COMPLEX]]),
    either("arccosh", lambda xp, x: xp.arccosh(1.1 + x * x)),
    either("arctanh", lambda xp, x: xp.arctanh(xp.sin(x) * 0.95)),
    Case(
        "polygamma",
        lambda x: torch.polygamma(2, x + 1),
        ONE,
        lambda x: ow.polygamma(2, x + 1),
        positive=True,
        rejects=[[-1, (3,)], [200, (3,)]],
    ),
    either("erfinv", lambda xp, x: xp.erfinv(xp.sin(x) * 0.9)),
    Case(
        "bitcast",
        lambda x: x * (x.detach().float().view(torch.int32) >> 31),
        ONE,
        lambda x: x * (ow.bitcast(x.astype(ow.float32), ow.int32) >> 31),
        rejects=[[(3,), "bool"], [(3,), "complex64"], [np.ones(3, "i1"), "int16"]],
    ),
    Case(
        "round_float8",
        lambda x: x * torch.sign(x).detach().mul(1.3).to(torch.float8_e5m2).double(),
        ONE,
        lambda x: x * ow.round_float8(ow.sign(x) * 1.3, "e5m2"),
        rejects=[[(3,), "e3m4"]],
    ),
    Case("lgamma", lgamma, ONE, positive=True),
    Case("digamma", digamma, ONE, positive=True),
    either("erfc", lambda xp, x: xp.erfc(3 * x)),
    same("fmod", shapes=TWO),
    shift("left_shift"),
    shift("right_shift"),
    Case("subtract refusals", torch.sub, TWO, rejects=[MISMATCHED, [np.ones(2, bool)] * 2]),
]
