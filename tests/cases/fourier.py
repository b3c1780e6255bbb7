import torch

import opwright as ow
from cases.row import COMPLEX, CUBE, ONE, either, operator


def transform(name, *options, rejects=()):
    def both(xp, a, b):
        module = torch.fft if xp is torch else ow
        z = getattr(module, name)(a if name == "rfft" else a + 1j * b, *options)
        return z if name == "irfft" else (z.real, z.imag)

    return either(f"{name} {options}", both, CUBE * 2, rejects=rejects)


def arithmetic(a, b):
    z, w = a + 1j * b, (2 - 1j) * b + 3
    mixed = (z * w.conj() - z / w + z**3 + 1 / w).sum(0)
    return mixed.real, mixed.imag, abs(z), (z @ w.T).imag


CASES = [
    transform("fft", rejects=[[(0,)], [(3,), 0], [(3,), 3, 1], [(3,), 3, 0, "unit"]]),
    transform("fft", 29, 1, "ortho"),
    transform("ifft"),
    transform("ifft", 4, 0, "forward"),
    transform("rfft", rejects=[[COMPLEX]]),
    transform("rfft", 12, -2),
    transform("irfft", rejects=[[(1,)]]),
    transform("irfft", 13, 1, "ortho"),
    transform("irfft", 64),
    operator("multiply complex", arithmetic, ONE * 2),
    either("exp complex", lambda xp, a, b: xp.exp(a + 1j * b).imag, ONE * 2),
]
