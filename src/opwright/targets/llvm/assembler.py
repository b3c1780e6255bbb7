"""A small writer of LLVM IR text: typed values, loops, branches and vector memory access."""

import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opwright.ir.dtypes import DType


class Type(NamedTuple):
    element: str
    lanes: int = 0
    """Zero for a scalar."""

    @functools.cache  # noqa: B019
    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element


I1, I32, I64, PTR, VOID = (Type(name) for name in ("i1", "i32", "i64", "ptr", "void"))


class Register(NamedTuple):
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Word = Register | int
"""An i64."""


class Spaced(NamedTuple):
    """A vector whose lanes lie `stride` elements apart."""

    first: Register
    stride: int


Address = Register | Spaced


def element_of(dtype: DType) -> str:
    """A 16-bit float is only loaded and stored, so it counts as its bits."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{dtype.itemsize * 8}"


def literal(value: float, kind: Type = I64) -> Register:
    if kind.element in ("float", "double"):
        text = "0x" + struct.pack(">d", value).hex()
    else:
        text = str(int(value))
    return Register(kind, f"splat ({kind.element} {text})" if kind.lanes else text)


def vector_literal(element: str, values: Sequence[int]) -> Register:
    items = ", ".join(f"{element} {value}" for value in values)
    return Register(Type(element, len(values)), f"<{items}>")


def word(value: Word) -> Register:
    return value if isinstance(value, Register) else literal(value)


def words(*names: str) -> list[Register]:
    return [Register(I64, f"%{name}") for name in names]


def pointers(*names: str) -> list[Register]:
    return [Register(PTR, f"%{name}") for name in names]


class Module:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def function(self, name: str, *parameters: Register, exported: bool = False) -> "Function":
        self.functions[name] = Function(self, name, parameters, exported)
        return self.functions[name]

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        unlikely = '!0 = !{!"branch_weights", i32 1, i32 100000}'
        return "\n".join([*map(str, self.functions.values()), *declared, unlikely, ""])


class Function:
    """A function that returns nothing, written one instruction after another."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Register], exported: bool):
        self.module = module
        linkage = "" if exported else "internal "
        # Left alone, LLVM spills vectors to an unaligned stack, each across two cache lines.
        attributes = "nounwind alignstack(64)" if exported else "nounwind"
        listed = ", ".join(map(str, parameters))
        self._head = f"define {linkage}void @{name}({listed}) {attributes} {{"
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        return "\n".join([self._head, *self._variables, *self._lines, "  ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, kind: Type, instruction: str) -> Register:
        self._count += 1
        self._lines.append(f"  %v{self._count} = {instruction}")
        return Register(kind, f"%v{self._count}")

    def binary(self, op: str, a: Word, b: Word) -> Register:
        a = word(a)
        return self.value(a.type, f"{op} {a}, {b.name if isinstance(b, Register) else b}")

    def add(self, a: Word, b: Word) -> Register:
        return self.binary("add", a, b)

    def sub(self, a: Word, b: Word) -> Register:
        return self.binary("sub", a, b)

    def mul(self, a: Word, b: Word) -> Register:
        return self.binary("mul", a, b)

    def least(self, a: Word, b: Word) -> Register:
        return self.intrinsic("smin", word(a), word(b))

    def round_up(self, a: Word, multiple: int) -> Register:
        return self.mul(self.binary("udiv", self.add(a, multiple - 1), multiple), multiple)

    def compare(self, test: str, a: Word, b: Word) -> Register:
        a, b = word(a), word(b)
        family = "fcmp" if a.type.element in ("float", "double") else "icmp"
        return self.value(a.type.of("i1"), f"{family} {test} {a}, {b.name}")

    def select(self, condition: Register, a: Word, b: Word) -> Register:
        return self.value(word(a).type, f"select {condition}, {word(a)}, {word(b)}")

    def convert(self, op: str, x: Register, element: str) -> Register:
        return self.value(x.type.of(element), f"{op} {x} to {x.type.of(element)}")

    def reinterpret(self, x: Register, kind: Type) -> Register:
        return self.value(kind, f"bitcast {x} to {kind}")

    def freeze(self, x: Register) -> Register:
        return self.value(x.type, f"freeze {x}")

    def call(self, result: Type, name: str, *arguments: Word) -> Register:
        values = [word(argument) for argument in arguments]
        types = ", ".join(str(value.type) for value in values)
        self.module.declarations[name] = f"declare {result} @{name}({types})"
        text = f"call {result} @{name}({', '.join(map(str, values))})"
        if result != VOID:
            return self.value(result, text)
        self.do(text)
        return Register(VOID, "")

    def intrinsic(self, name: str, first: Register, *rest: Register) -> Register:
        return self.call(first.type, f"llvm.{name}.{first.type.suffix}", first, *rest)

    def splat(self, x: Register, lanes: int) -> Register:
        kind = Type(x.type.element, lanes)
        if not x.name.startswith("%"):
            return Register(kind, f"splat ({x})")
        first = self.value(kind, f"insertelement {kind} poison, {x}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def shuffle(self, a: Register, b: Register, lanes: Sequence[int]) -> Register:
        kind = Type(a.type.element, len(lanes))
        return self.value(kind, f"shufflevector {a}, {b}, {vector_literal('i32', lanes)}")

    def transpose(self, rows: list[Register]) -> list[Register]:
        """Transposes a square of vectors, by interleaving its two halves log2(n) times."""
        half = len(rows) // 2
        low = [lane + side * len(rows) for lane in range(half) for side in (0, 1)]
        high = [lane + half for lane in low]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self.shuffle(a, b, lanes) for a, b in pairs for lanes in (low, high)]
        return rows

    def lane(self, x: Register, position: Word) -> Register:
        return self.value(Type(x.type.element), f"extractelement {x}, {word(position)}")

    def vector(self, scalars: Sequence[Register]) -> Register:
        x = literal(0, Type(scalars[0].type.element, len(scalars)))
        for n, scalar in enumerate(scalars):
            x = self.value(x.type, f"insertelement {x}, {scalar}, i32 {n}")
        return x

    def first_lanes(self, count: Word, lanes: int) -> Register:
        """A mask of the lanes below `count`."""
        limit = self.splat(self.convert("trunc", self.least(count, lanes), "i32"), lanes)
        return self.compare("slt", vector_literal("i32", range(lanes)), limit)

    def any(self, mask: Register) -> Register:
        if not mask.type.lanes:
            return mask
        return self.call(I1, f"llvm.vector.reduce.or.{mask.type.suffix}", mask)

    def at(self, base: Register, element: str, index: Word) -> Register:
        """The address of `base[index]`, or one for each lane of a vector of indices."""
        kind = Type("ptr", word(index).type.lanes or base.type.lanes)
        return self.value(kind, f"getelementptr {element}, {base}, {word(index)}")

    def _stretch(
        self, kind: Type, address: Spaced, mask: Register | None
    ) -> tuple[Register, Register, list[int]]:
        """The start of the memory that holds the lanes, a mask of them there, and their places."""
        back = min(0, address.stride * (kind.lanes - 1))
        places = [lane * address.stride - back for lane in range(kind.lanes)]
        if mask:
            inside = self._spread(self.hidden(mask), places, abs(address.stride))
        else:
            every = range(kind.lanes * abs(address.stride))
            inside = vector_literal("i1", [int(n in places) for n in every])
        return self.at(address.first, kind.element, back), inside, places

    def _spread(self, x: Register, places: list[int], factor: int) -> Register:
        lanes = x.type.lanes
        sources = [places.index(n) if n in places else lanes for n in range(lanes * factor)]
        return self.shuffle(x, literal(0, x.type), sources)

    def load(self, kind: Type, address: Address, mask: Register | None = None) -> Register:
        """Lanes outside the mask are zero."""
        if isinstance(address, Spaced):
            start, inside, places = self._stretch(kind, address, mask)
            whole = self.load(inside.type.of(kind.element), start, inside)
            return self.shuffle(whole, whole, places)
        if mask is None and not address.type.lanes:
            return self.value(kind, f"load {kind}, {address}, align 1")
        name = "gather" if address.type.lanes else "load"
        name = f"llvm.masked.{name}.{kind.suffix}.{address.type.suffix}"
        return self.call(kind, name, address, mask or literal(1, kind.of("i1")), literal(0, kind))

    def store(self, x: Register, address: Address, mask: Register | None = None) -> None:
        if isinstance(address, Spaced):
            start, inside, places = self._stretch(x.type, address, mask)
            self.store(self._spread(x, places, abs(address.stride)), start, inside)
            return
        if mask is None and not address.type.lanes:
            self.do(f"store {x}, {address}, align 1")
            return
        if mask and x.type.element in ("i8", "i16", "i32"):
            mask = self.hidden(mask)
        name = "scatter" if address.type.lanes else "store"
        name = f"llvm.masked.{name}.{x.type.suffix}.{address.type.suffix}"
        self.call(VOID, name, x, address, mask or literal(1, x.type.of("i1")))

    def hidden(self, mask: Register) -> Register:
        """The same mask, of which LLVM no longer knows any lane.

        Version 22.1 gets two constant masks wrong. With AVX-512, it stores the only lane of a
        narrowed integer at its former width (llvm.org/PR179489). With AVX2, it may read the whole
        of a register whose lanes a shuffle or an `and` has all switched off. So a load's mask
        must not be computed from a constant one.
        """
        zero = self.value(I64, 'call i64 asm "", "=r,0"(i64 0) memory(none)')
        return self.binary("xor", mask, self.splat(self.compare("ne", zero, 0), mask.type.lanes))

    def stream(self, x: Register, address: Register, alignment: int) -> None:
        """A store that bypasses the caches. Only a fence orders it before later ones."""
        self.do(f"store {x}, {address}, align {alignment}, !nontemporal !{{i32 1}}")

    def prefetch(self, address: Register, *, level: int = 1) -> None:
        hints = (literal(hint, I32) for hint in (0, 4 - level, 1))
        self.call(VOID, "llvm.prefetch.p0", address, *hints)

    def variable(self, initial: Word) -> "Variable":
        initial = word(initial)
        self._count += 1
        self._variables.append(f"  %v{self._count} = alloca {initial.type}")
        variable = Variable(self, initial.type, Register(PTR, f"%v{self._count}"))
        variable.set(initial)
        return variable

    def _labels(self, *roles: str) -> list[str]:
        self._count += 1
        return [f"{role}{self._count}" for role in roles]

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")

    @contextmanager
    def loop(self, start: Word, stop: Word, step: Word = 1) -> Iterator[Register]:
        body, after = self._labels("loop", "done")
        counter = self.variable(start)
        self.do(f"br {self.compare('slt', start, stop)}, label %{body}, label %{after}")
        self._enter(body)
        position = counter.get()
        yield position
        following = self.add(position, step)
        counter.set(following)
        self.do(f"br {self.compare('slt', following, stop)}, label %{body}, label %{after}")
        self._enter(after)

    @contextmanager
    def when(self, condition: Register, *, rare: bool = False) -> Iterator[None]:
        body, after = self._labels("then", "endif")
        self.do(f"br {condition}, label %{body}, label %{after}" + ", !prof !0" * rare)
        self._enter(body)
        yield
        self.do(f"br label %{after}")
        self._enter(after)


class Variable(NamedTuple):
    function: Function
    type: Type
    address: Register

    def get(self) -> Register:
        return self.function.value(self.type, f"load {self.type}, {self.address}")

    def set(self, value: Word) -> None:
        self.function.do(f"store {word(value)}, {self.address}")
