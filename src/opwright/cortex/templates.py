"""Builds Python's syntax trees from the compiler's own fixed snippets.

    quote(node, "binary(SYMBOL, A, B)", SYMBOL="+", A=left, B=right)

Each name in capitals is a hole. A tree fills it as it is, a list is spliced in, and anything else
becomes a constant. So no text of a Cortex program is ever parsed as Python.

A tree's line number is its `node`'s offset in the Cortex source, plus one. Python's own line table
then tells where an error happened, and costs nothing until one does.
"""

import ast
import functools
from typing import Any, TypeVar

from opwright.cortex.syntax import Node

Block = list[ast.stmt]
_Tree = TypeVar("_Tree", bound=ast.AST)


def quote(node: Node, text: str, /, **holes: Any) -> ast.expr:
    filled: ast.expr = _filled(_parsed(text, "eval"), holes, node)
    return filled


def quote_block(node: Node, text: str, /, **holes: Any) -> Block:
    filled: Block = _filled(_parsed(text, "exec"), holes, node)
    return filled


def identifier(name: str) -> ast.expr:
    """Any string will do, even one with spaces, which the snippets cannot spell."""
    return ast.Name(name, ast.Load(), lineno=1, col_offset=0)


def all_of(node: Node, tests: list[ast.expr]) -> ast.expr:
    if len(tests) > 1:
        return placed(ast.BoolOp(ast.And(), tests), node)
    return tests[0] if tests else quote(node, "True")


def definition(node: Node, name: str, parameters: list[str], body: Block) -> ast.FunctionDef:
    (function,) = quote_block(node, "def f(): BODY", BODY=body)
    assert isinstance(function, ast.FunctionDef)
    function.name, function.args.args = name, [placed(ast.arg(x), node) for x in parameters]
    return function


def placed(tree: _Tree, node: Node) -> _Tree:
    line = node.place.offset + 1
    vars(tree).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return tree


@functools.cache
def _parsed(text: str, mode: str) -> Any:
    tree: Any = ast.parse(text, mode=mode)
    return tree.body


def _filled(part: Any, holes: dict[str, Any], node: Node) -> Any:
    if type(part) is list:
        items = []
        for item in part:
            filled = _filled(item, holes, node)
            items += filled if type(filled) is list else [filled]
        return items
    if type(part) is ast.Name and part.id in holes:
        return _filling(holes[part.id], part.ctx, node)
    if type(part) is ast.Expr and type(part.value) is ast.Name:  # A hole for statements.
        return holes[part.value.id]
    if not isinstance(part, ast.AST) or not part._fields:
        return part
    made: Any = type(part)(*[_filled(getattr(part, x), holes, node) for x in part._fields])
    if getattr(made, "body", None) == []:
        made.body = [placed(ast.Pass(), node)]
    return placed(made, node)


def _filling(value: Any, context: ast.expr_context, node: Node) -> Any:
    if type(value) is list:
        return [_filling(x, context, node) for x in value]
    if not isinstance(value, ast.AST):
        return placed(ast.Constant(value), node)
    if type(value) is ast.Name:  # A line of its own would cost an instruction.
        return placed(ast.Name(value.id, context), node)
    if type(context) is ast.Store:
        return type(value)(**{**vars(value), "ctx": context})
    return value
