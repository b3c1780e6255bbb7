"""Compiles the binary operators.

A whole formula shares one case, so each of its operands is tested once:

    x * x + y      x * x + y if x.__class__ is float and y.__class__ is float else binary(...)
"""

import ast

from opwright.cortex.emitter import Case, Emitter, Known, Value
from opwright.cortex.syntax import Node
from opwright.cortex.templates import quote

_ARITHMETIC = ("+", "-", "*", "/")
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_KEEP_WHOLE = ("+", "-", "*", "%")


def operand(out: Emitter, symbol: str, value: Value) -> Value:
    """Readies a value for `operation`, whose cases read their operands more than once."""
    joins_formula = value.on_numbers is not None and symbol in _ARITHMETIC + _COMPARISONS
    return value if joins_formula or not out.is_hot else out.atom(value)


def operation(out: Emitter, node: Node, symbol: str, a: Value, b: Value, general: str) -> Value:
    """`general` is a snippet with the holes SYMBOL, A and B."""
    result = Value(node, quote(node, general, SYMBOL=symbol, A=a.code, B=b.code))
    if not out.is_hot:
        return result
    if symbol in ("%", "**"):
        return _power_or_remainder(out, symbol, a, b, result)
    if symbol not in _ARITHMETIC + _COMPARISONS:
        return result
    result.is_comparison = symbol in _COMPARISONS
    plain = f"A {symbol} B"  # The symbol is one of those above, and no text of the program.
    code = quote(node, plain, A=a.on_numbers or a.code, B=b.on_numbers or b.code)
    result = formula(out, result, code, [a, b], keeps_whole=symbol in _KEEP_WHOLE)
    if not (a.is_atom and b.is_atom):
        return result
    tests = out.is_a(str, a, b)
    if tests is not None and symbol == "+":
        tests.append(quote(node, "len(A) + len(B) <= LONGEST_STRING", A=a.code, B=b.code))
    if tests is not None and symbol in ("+", *_COMPARISONS):
        result.cases = [*result.cases, Case(tests, code)]
    return result


def formula(
    out: Emitter, result: Value, code: ast.expr, operands: list[Value], *, keeps_whole: bool
) -> Value:
    """Gives `result` the case that all of the operands' leaves are numbers."""
    leaves = [leaf for x in operands for leaf in (x.leaves if x.on_numbers else [x])]
    if (tests := out.is_a(float, *leaves)) is None:
        return result
    result.on_numbers, result.leaves = None if result.is_comparison else code, leaves
    if tests:
        result.cases = [Case(tests, code)]
        return result
    result.code, result.is_boolean = code, result.is_comparison
    if not result.is_comparison:
        result.known = _known(operands, keeps_whole)
    return result


def _power_or_remainder(out: Emitter, symbol: str, a: Value, b: Value, result: Value) -> Value:
    if (tests := out.is_a(float, a, b)) is None:
        return result
    if not tests:
        result.known = _known([a, b], symbol in _KEEP_WHOLE)
    if symbol == "%":  # Python's own takes the right side's sign, and Cortex's the left's.
        code = quote(
            result.node, "A % B if A > 0.0 and B > 0.0 else remainder(A, B)", A=a.code, B=b.code
        )
    else:
        code = quote(result.node, "pow(A, B)", A=a.code, B=b.code)
    result.cases = [Case(tests, code, may_decline=symbol == "**")]
    return result


def _known(operands: list[Value], keeps_whole: bool) -> Known:
    is_whole = keeps_whole and all(Known.WHOLE in x.known for x in operands)
    return Known.WHOLE if is_whole else Known.NUMBER
