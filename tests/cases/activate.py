import math

import torch
from torch.nn import functional

import opwright as ow
from cases.row import COMPLEX, CUBE, ONE, Case, called, same


def dropped(x):
    return x * torch.tensor(ow.rand(3, 37, key=5).numpy() >= 0.25) / 0.75


CASES = [
    same("relu"),
    same("sigmoid"),
    Case("silu", functional.silu, ONE),
    Case("gelu", functional.gelu, ONE),
    Case(
        "gelu tanh",
        lambda x: functional.gelu(x, approximate="tanh"),
        ONE,
        lambda x: ow.gelu(x, "tanh"),
    ),
    Case("softmax", lambda x: x.softmax(-1), CUBE),
    Case("softmax first", lambda x: x.softmax(0), CUBE, lambda x: ow.softmax(x, 0)),
    Case("log_softmax", lambda x: x.log_softmax(1), CUBE, lambda x: ow.log_softmax(x, 1)),
    Case(
        "sin snake",
        lambda x, alpha: x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9),
        [(70, 83), (83,)],
        lambda x, alpha: x + ow.sin(alpha * x) ** 2 / (alpha + 1e-9),
        positive=True,
    ),
    Case(
        "exp logistic",
        lambda x: (x * math.e).sigmoid(),
        ONE,
        lambda x: 1 / (1 + ow.exp(-x * math.e)),
    ),
    Case("leaky_relu", functional.leaky_relu, ONE, rejects=[[COMPLEX]]),
    called("leaky_relu steep", functional.leaky_relu, ONE, 1.5),
    Case("softplus", functional.softplus, ONE, rejects=[[COMPLEX]]),
    called("softplus sharp", functional.softplus, ONE, 12.0, 10.0),
    Case("softmax refusals", lambda x: x.softmax(-1), [(7,)], rejects=[[(3,), 1], [COMPLEX]]),
    Case("dropout", dropped, ONE, lambda x: ow.dropout(x, 0.25, key=5), rejects=[[(3,), 1.5]]),
]
