"""A launch as Triton source, with the arguments to call it with."""

from collections.abc import Mapping
from typing import NamedTuple

from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Launch, Pointer
from opwright.ir import dtypes, ops
from opwright.ir.dtypes import DType, Scalar
from opwright.targets.triton import blocks, matmul_kernel, rewrites, row_kernel, text
from opwright.targets.triton.printer import Printer
from opwright.targets.triton.text import ALIGNMENT, Parameter, Source, Writer

_COUNTS = ("group_rows", "chunks", "blocks", "row_blocks", "programs")
"""Knowing their divisors would gain nothing, and a new batch size would compile again."""


class Setting(NamedTuple):
    """What a kernel depends on besides its launch."""

    offsets: DType
    precision: str
    state: set[int]
    """The slots that lie in the caller's state."""
    check_numbers: Mapping[int, int]
    """From the plan's numbers for its index checks to the process's."""
    is_spread: bool
    """It runs for many iterations of a loop at once, and a table has each one's offsets."""


class Invocation(NamedTuple):
    source: Source
    programs: int
    """For one iteration."""
    words: list[Scalar]
    """The arguments after the status words, the pointers, and the table if there is one."""


def pointers_of(launch: Launch) -> dict[str, Pointer]:
    pointers = {f"s{slot}": pointer for slot, pointer in enumerate(launch.pointers)}
    if product := launch.product:
        pointers["left"] = Pointer(product.left.buffer, product.left.layout.offset)
        pointers["right"] = Pointer(product.right.buffer, product.right.layout.offset)
    return pointers


def invocation(launch: Launch, setting: Setting, aligned: Mapping[str, bool]) -> Invocation:
    """`aligned` says of each pointer whether it is, in every iteration."""
    kernel, w, pointers = rewrites.prepared(launch, setting.offsets), Writer(), pointers_of(launch)
    if launch.product:
        block = blocks.product_block(launch, kernel)
        programs, sizes = matmul_kernel.sizes(launch.product, block)
    else:
        block = blocks.row_block(
            launch, kernel, rewrites.TRAITS.chunk_rows(launch.group_rows, launch.width)
        )
        programs, sizes = row_kernel.sizes(launch, block)

    w.do(f"program = tl.program_id(0).to({text.type_of(setting.offsets)})")
    parameters = [Parameter("status", "*i64", ALIGNMENT)]
    for name, (buffer, _) in pointers.items():
        parameters.append(
            Parameter(name, text.pointer_to(buffer.dtype), ALIGNMENT if aligned[name] else 1)
        )
    if setting.is_spread:
        parameters.append(Parameter("table", "*i64", ALIGNMENT))
        sizes["programs"] = programs
        _move_to_iteration(w, pointers, aligned)
    printer = Printer(w, kernel, block, setting.offsets, setting.state)
    if launch.product:
        matmul_kernel.print_matmul(printer, launch.product, setting.precision)
    else:
        row_kernel.RowKernel(printer, launch).print()

    size_type = f"i{8 * setting.offsets.itemsize}"
    parameters += [
        Parameter(x, size_type, 1 if x in _COUNTS else _divisor(n)) for x, n in sizes.items()
    ]
    words, strides = _words(launch, setting.check_numbers), _in_addresses(launch)
    for n, (word, (_, dtype)) in enumerate(zip(words, launch.params, strict=True)):
        divisor = _divisor(int(word.real)) if n in strides else 1
        parameters.append(Parameter(f"p{n}", text.PASSED_AS.get(dtype, "i64"), divisor))
    kind = "matmul" if launch.product else "scatter" if launch.rows_in_order else "rows"
    return Invocation(w.source(kind, parameters, block.warps), programs, [*sizes.values(), *words])


def _move_to_iteration(
    w: Writer, pointers: Mapping[str, Pointer], aligned: Mapping[str, bool]
) -> None:
    w.do(f"table += program // programs * {len(pointers)}")
    w.do("program = program % programs")
    for n, (name, (buffer, _)) in enumerate(pointers.items()):
        offset = f"tl.load(table + {n})"
        if aligned[name]:
            offset = f"tl.multiple_of({offset}, {ALIGNMENT // buffer.dtype.itemsize})"
        w.do(f"{name} += {offset}")


def _words(launch: Launch, check_numbers: Mapping[int, int]) -> list[Scalar]:
    words = [_passed(*param) for param in launch.params]
    for fault in launch.kernel.effects:
        if fault.op is k.FAULT:
            words[fault.inputs[1].attr] = check_numbers[int(launch.params[fault.inputs[1].attr][0])]
    return words


def _passed(value: Scalar, dtype: DType) -> Scalar:
    if dtype in (dtypes.float32, dtypes.float64):
        return float(dtype.type(value))
    return int.from_bytes(dtype.type(value).tobytes(), "little", signed=True)


def _in_addresses(launch: Launch) -> set[int]:
    """The parameters that multiply a position: the strides."""
    positions = (k.ROW, k.COLUMN, k.CHUNK)
    products = (x for x in launch.kernel.nodes if x.op is ops.MUL and x.dtype == dtypes.int64)
    pairs = (x.inputs for x in products if any(source.op in positions for source in x.inputs))
    return {x.attr for pair in pairs for x in pair if x.op is k.PARAM}


def _divisor(value: int) -> int:
    """Few classes, so that few variants are compiled: 4 suffices for float32."""
    return next(n for n in (ALIGNMENT, 4, 1) if value % n == 0)
