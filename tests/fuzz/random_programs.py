"""Random Python programs over tensors, with the objects around them and changes to those."""

import random
import types

import numpy as np

WHOLE, ROW, NUMBER = (2, 3), (3,), ()
NUMBERS = (
    *("RATE", "rate()", "config.rate", "config.inner.rate", "config.pair[1]", "items['rate']"),
    *("(1 - config.rate)", "config.count / 8", "min(config.rate, 0.6)", "math.sqrt(config.rate)"),
    *("len(log[:2])", "getattr(config, 'extra', 0.5)", "config.doubled", "1.5", "-2"),
)
CONDITIONS = (
    *("config.flag", "config.count % 2", "config.rate > 0.5", "x.requires_grad"),
    *("model.training", "'extra' in items", "config.name == 'a'", "config.last is None"),
)
EFFECTS = (
    "config.count += 1",
    "config.rate = config.rate * 0.9",
    "config.flag = not config.flag",
    "RATE = 1 - RATE / 2",
    "items['extra'] = config.count",
    "items.pop('extra', None)",
    "log.append(config.name)",
    "log.clear()",
    "model.train(config.flag)",
)
CHANGES = (
    "RATE = number",
    "set_rate(number)",
    "config.rate = number",
    "config.inner = Settings(number)",
    "config.inner.rate = number",
    "config.pair = (0.5, number)",
    "config.extra = number",
    "config.flag = number > 0.5",
    "config.count += 1",
    "config.name = 'ab'[number > 0.5]",
    "config.last = None",
    "items['rate'] = number",
    "items = dict(items, extra=1)",
    "log.clear()",
    "log = []",
    "mask[1] = number",
    "mask = mask[::-1] + number",
    "buffer.mul_(number)",
    "buffer = xp.ones((2, 3), dtype=xp.float64) * number",
    "weight.requires_grad_(number > 0.5)",
    "weight = (xp.ones(3) * number).requires_grad_()",
    "model.train(number > 0.5)",
    "model.scale = number",
    "model = Model()",
    "model.load_state_dict({k: v * number for k, v in model.state_dict().items()})",
    "helper = lambda x, by=number: x * by",
    "Settings.factor = number",
)
SURROUNDINGS = """
import math, types

class Settings:
    factor = 2.0

    def __init__(self, rate):
        self.rate = rate

    @property
    def doubled(self):
        return self.rate * self.factor

class Model(xp.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = xp.nn.Parameter(xp.ones(3) * 0.75), 0.5
        self.register_buffer("shift", xp.ones(3) / 4)

    def forward(self, x):
        return x * self.weight * self.scale + (self.shift if self.training else 0.125)

def closure(value=0.25):
    def set_rate(new):
        nonlocal value
        value = new
    return (lambda: value), set_rate

def helper(x):
    return x * x

def cast(x, dtype):
    return x.to(dtype)

def slope(function, x):
    if xp.__name__ == "opwright":
        return xp.grad(lambda x: function(x).sum())(x)
    if not (x.requires_grad and xp.is_grad_enabled()):
        return x * 0
    return xp.autograd.grad(function(x).sum(), x, create_graph=True)[0]

rate, set_rate = closure()
RATE, items, log, model = 0.5, {"rate": 0.75}, [], Model()
config = Settings(0.25)
vars(config).update(inner=Settings(1.0), pair=(0.5, 0.25), flag=True, count=0, name="a", last=None)
buffer, weight = xp.ones((2, 3)) / 2, (xp.ones(3) * 1.5).requires_grad_()
mask, as_tensor = np.float32([1, 0, 1]), getattr(xp, "as_tensor", xp.tensor)
"""
STATE = "[RATE, items, log, config, buffer, mask, model.training, dict(model.state_dict())]"


class RandomProgram:
    """`writes_outside` says whether it may update a tensor from outside in place."""

    def __init__(self, seed, *, writes_outside):
        self.rng, self.writes_outside = random.Random(seed), writes_outside
        self.shapes, self.writable, self.lines = {"x": WHOLE, "y": ROW}, [], []
        for _ in range(self.rng.randint(2, 9)):
            self.statement("    ")
        results = self.rng.sample(list(self.shapes), 2)
        last = list(self.shapes)[-1]
        head = ["def function(x, y, extras):", "    global RATE"]
        returned = (
            f"    return {{'a': {results[0]} + {last}, 'b': [{results[1]} * 2, config.count]}}"
        )
        self.source = "\n".join([*head, *self.lines, returned])
        self.changes = [self.rng.sample(CHANGES, self.rng.randint(0, 4)) for _ in range(4)]

    def world(self, xp, seed):
        """The program's globals. Each run gets its own."""
        module = types.ModuleType("program")
        vars(module).update(xp=xp, np=np, draws=random.Random(seed))
        exec(compile(SURROUNDINGS + self.source, "<program>", "exec"), vars(module))
        return vars(module)

    def variable(self, within=WHOLE):
        fitting = [name for name, shape in self.shapes.items() if len(shape) <= len(within)]
        name = self.rng.choice(fitting[-4:] if self.rng.random() < 0.6 else fitting)
        return name, self.shapes[name]

    def operand(self, within):
        rng = self.rng
        if rng.random() < 0.7:
            return self.variable(within)
        outside = [("weight", ROW), ("as_tensor(mask)", ROW), ("buffer[1]", ROW)]
        return rng.choice([*outside, ("buffer", WHOLE)] if within == WHOLE else outside)

    def expression(self, within=WHOLE):
        rng = self.rng
        (a, shape), (b, other) = self.variable(within), self.operand(within)
        both, number = max(shape, other, key=len), rng.choice(NUMBERS)
        return rng.choice(
            [
                (f"{a} {rng.choice('+-*')} {b}", both),
                (f"{a} {rng.choice('+-*')} {b}", both),
                (f"{a} {rng.choice('+-*')} {number}", shape),
                (f"{number} {rng.choice('+-*')} {a}", shape),
                (f"xp.{rng.choice(['sin', 'tanh', 'sigmoid'])}({a})", shape),
                (f"xp.where({b} > 0.3131, {a}, {b})", both),
                (f"cast({a}, xp.{rng.choice(['float32', 'float64'])}) * 2", shape),
                (f"cast({b} > 0.3131, xp.int64) * {a}", both),
                (f"{a}.sum() / 4", NUMBER),
                (f"helper({a})", shape),
                (f"model({a})", max(shape, ROW, key=len)),
                (f"sum(extras, {a})", max(shape, ROW, key=len)),
                (f"slope(lambda z: xp.tanh(z * {b}), {a})", shape),
            ]
        )

    def define(self, indent, text, shape, *, writable):
        name = f"v{len(self.shapes)}"
        self.lines.append(f"{indent}{name} = {text}")
        self.shapes[name] = shape
        self.writable += [name] * writable

    def statement(self, indent):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.25:
            self.define(indent, *self.expression(), writable=True)
        elif kind < 0.35:
            name, shape = self.variable()
            fresh = [f"xp.zeros_like({name})", f"xp.ones({shape})", f"{name}.clone()"]
            self.define(indent, rng.choice(fresh), shape, writable=True)
        elif kind < 0.5:
            name, shape = self.variable()
            views = [(f"{name}.detach()", shape), (f"{name}.reshape({shape})", shape)]
            views += [(f"{name}[1]", ROW), (f"{name}.T[:, 0]", ROW)] if shape == WHOLE else []
            self.define(indent, *rng.choice(views), writable=name in self.writable)
        elif kind < 0.58:
            self.lines.append(f"{indent}with xp.no_grad():")
            self.define(indent + "    ", *self.expression(), writable=True)
        elif kind < 0.72:
            draws = ["draws.random() < 0.5"] * (rng.random() < 0.3)
            self.lines.append(f"{indent}if {rng.choice([*CONDITIONS, *draws])}:")
            self.change(indent + "    ")
        else:
            self.change(indent)

    def change(self, indent):
        """A statement that defines no variable."""
        rng, kind = self.rng, self.rng.random()
        targets = [name for name in self.writable if self.shapes[name]]
        if kind < 0.55 and targets:
            target = rng.choice(targets)
            if self.shapes[target] == WHOLE and rng.random() < 0.3:
                line = f"{target}[0] = {self.expression(ROW)[0]}"
            else:
                value = self.expression(self.shapes[target])[0]
                forms = [f"{target} += {value}", f"{target} *= {value}", f"{target}.copy_({value})"]
                line = rng.choice([*forms, f"{target} += {value}", f"{target}.zero_()"])
            line = f"with xp.no_grad(): {line}" if rng.random() < 0.15 else line
        elif kind < 0.65 and self.writes_outside:
            target = rng.choice(["buffer", "buffer[0]", "model.shift"])
            line = f"with xp.no_grad(): {target}.add_({self.expression(ROW)[0]})"
        elif kind < 0.82:
            value = rng.choice([self.variable(ROW)[0], self.operand(ROW)[0] + ".detach()"])
            line = rng.choice(["log.append({})", "config.last = {}", "extras.append({})"])
            line = line.format(value)
        else:
            line = "raise KeyError" if rng.random() < 0.05 else rng.choice(EFFECTS)
        self.lines.append(indent + line)
