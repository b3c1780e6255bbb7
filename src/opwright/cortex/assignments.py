"""Compiles the statements that bind names or change values.

An array is shared until one of its holders writes to it. Python counts the holders:

    a[0] := v      if getrefcount(a) > 2: a = copied(a)
                   a[0] = v

A local variable's flag `owns` saves the count on later writes.
"""

import ast
from dataclasses import replace

from opwright.cortex.access import SOLE_IN_ITEM, SOLE_IN_LOCAL
from opwright.cortex.arithmetic import operation
from opwright.cortex.brackets import Brackets, slice_of
from opwright.cortex.emitter import TESTS, Case, Emitter, Known, Value
from opwright.cortex.expressions import Expressions
from opwright.cortex.functions import constant_key, variable_key
from opwright.cortex.scopes import is_push
from opwright.cortex.syntax import Node
from opwright.cortex.templates import all_of, quote, quote_block
from opwright.cortex.values import LONGEST_ARRAY

Index = list[Value]


def refuse_constant(out: Emitter, name: str, node: Node) -> None:
    if out.scope.binds(key := constant_key(name)):
        text = "if MARK is True: raise constant_error(NAME)"
        out.emit(node, text, MARK=out.scope.home(key), NAME=name)


class Assignments:
    def __init__(self, expressions: Expressions) -> None:
        self._expressions, self._out = expressions, expressions.out

    def let(self, node: Node) -> None:
        refuse_constant(self._out, node.value, node)
        self._bind(node.value, node.parts[0])
        if node.kind == "constant":
            self._out.emit(node, "MARK = True", MARK=self._out.scope.home(constant_key(node.value)))

    def assign(self, node: Node) -> None:
        target, source = node.parts
        if target.kind == "apply":
            self._write_element(target, None, source)
        else:
            self._demand_writable(target)
            self._bind(target.value, source)

    def update(self, node: Node) -> None:
        out, target, symbol = self._out, node.parts[0], node.value[0]
        if target.kind == "apply":
            self._write_element(target, symbol, node.parts[1])
        elif target.kind == "name":
            self._demand_writable(target)
            old, other = self._expressions.operands(symbol, node.parts)
            out.bind(
                target.value, operation(out, node, symbol, old, other, "updated(SYMBOL, A, B)")
            )
        else:
            old, other = map(self._expressions.atom, node.parts)
            out.emit(node, "update_tensor(SYMBOL, A, B)", SYMBOL=symbol, A=old.code, B=other.code)

    def _demand_writable(self, target: Node) -> None:
        out, name = self._out, target.value
        if name not in out.facts:
            text = "if HOME is MISSING: check_writable(NAME, OUTER)"
            home, outer = out.scope.variable(name), out.scope.outer_frame()
            out.emit(target, text, HOME=home, NAME=name, OUTER=outer)
        refuse_constant(out, name, target)

    def _bind(self, name: str, source: Node) -> None:
        if is_push(name, source):
            self._push(name, source)
        else:
            self._out.bind(name, self._expressions.compile(source))

    def _push(self, name: str, node: Node) -> None:
        """`xs := push[xs, v]` appends in place if nothing else holds `xs`, or loops would crawl."""
        out = self._out
        self._expressions.borrowed.add(node.parts[1])
        brackets = Brackets(self._expressions, node, as_atoms=True)
        (array, item), home = brackets.arguments, out.scope.variable(name)
        if item.variable == name:
            item = out.saved(item)  # An array that is pushed onto itself has a second holder.
        out.code += out.release(node, keep=[item.code])
        if not array.variable:  # Its temporary was a holder. The name is now read afresh.
            brackets.arguments[0] = self._expressions.compile(node.parts[1])
        with out.block() as general:
            out.store(home, replace(brackets.value(), cases=()))
            out.disown(node, name)
        tests = [] if array.known is Known.ARRAY else [quote(node, TESTS[Known.ARRAY], X=home)]
        is_sole = quote(node, "getrefcount(XS) == SOLE", XS=home, SOLE=self._sole_count(name))
        if flag := out.scope.owns(name):
            is_sole = quote(node, "FLAG is True or (FLAG := IS_SOLE)", FLAG=flag, IS_SOLE=is_sole)
        tests += [is_sole, quote(node, "len(XS) < MOST", XS=home, MOST=LONGEST_ARRAY)]
        if unhidden := out.means_builtin(node, "push"):
            text = "UNHIDDEN or TARGET is builtin('push')"
            tests.append(
                quote(node, text, UNHIDDEN=all_of(node, unhidden), TARGET=brackets.target())
            )
        append = quote_block(node, "XS.append(ITEM)", XS=home, ITEM=item.code)
        out.choose(node, [Case(tests, append)], general)
        out.wish([array], Known.ARRAY)
        out.learn(name, Known.ANYTHING if unhidden else Known.ARRAY)

    def _sole_count(self, name: str) -> int:
        return SOLE_IN_LOCAL if self._out.scope.is_local(variable_key(name)) else SOLE_IN_ITEM

    def _write_element(self, target: Node, symbol: str | None, source: Node) -> None:
        out, root, steps = self._out, target.root, list[list[Node]]()
        while target is not root:
            target, *arguments = target.parts
            steps.insert(0, arguments)
        # Everything is evaluated first, so that a value that holds the target forces a copy.
        indices = [[self._index_atom(x) for x in step] for step in steps]
        value = self._expressions.atom(source)
        if root.kind == "name" and value.variable == root.value:
            value = out.saved(value)
        out.code += out.release(root, [value.code, *(x.code for index in indices for x in index)])
        is_variable = root.kind == "name"
        container = self._owned_variable(root) if is_variable else self._expressions.compile(root)
        container = container if is_variable else out.saved(container)
        for index in indices[:-1]:
            container = self._owned_element(root, container, index)
        general = quote_block(
            root,
            "write(X, [INDEX], SYMBOL, V)"
            if is_variable
            else "write_to_member(X, [INDEX], SYMBOL, V)",
            X=container.code,
            INDEX=[x.code for x in indices[-1]],
            SYMBOL=symbol,
            V=value.code,
        )
        lookups = self._lookups(container, indices[-1]) if is_variable else []
        out.choose(root, self._writes(root, container.code, lookups, symbol, value), general)

    def _index_atom(self, node: Node) -> Value:
        if node.kind == "slice":
            return self._out.atom(slice_of(self._expressions, node))
        return self._expressions.atom(node)

    def _lookups(self, container: Value, index: Index) -> list[Case]:
        is_simple = self._out.is_hot and len(index) == 1
        return self._out.lookups(container, index[0], Known.ARRAY) if is_simple else []

    def _owned_variable(self, root: Node) -> Value:
        out, name = self._out, root.value
        self._demand_writable(root)
        home = out.scope.variable(name, is_bound=name in out.facts)
        if name not in out.facts:
            text = "if HOME is MISSING: HOME = lookup(OUTER, KEY)"
            out.emit(root, text, HOME=home, OUTER=out.scope.outer_frame(), KEY=variable_key(name))
            out.learn(name, Known.ANYTHING)
        text = "if getrefcount(HOME) > SOLE: HOME = copied(HOME)"
        if flag := out.scope.owns(name):
            text = f"if FLAG is not True:\n {text}\n FLAG = True"
        out.emit(root, text, HOME=home, SOLE=self._sole_count(name), FLAG=flag)
        return Value(root, home, out.facts[name], is_atom=True, variable=name)

    def _owned_element(self, root: Node, container: Value, index: Index) -> Value:
        general = quote(root, "owned(X, [INDEX])", X=container.code, INDEX=[x.code for x in index])
        text = "X[KEY] if getrefcount(X[KEY]) == SOLE else GENERAL"
        cases = [
            Case(
                tests,
                quote(root, text, X=container.code, KEY=key, SOLE=SOLE_IN_ITEM, GENERAL=general),
                may_decline=True,
            )
            for tests, key, _ in self._lookups(container, index)
        ]
        return self._out.saved(Value(root, general, cases=cases))

    def _writes(
        self, root: Node, container: ast.expr, lookups: list[Case], symbol: str | None, value: Value
    ) -> list[Case]:
        text, is_number = "X[KEY] = V", self._out.is_a(float, value) if symbol else []
        if is_number is None:
            return []
        if symbol:  # The grammar allows only + - * and /.
            text = (
                f"if (old := X[KEY]).__class__ is float: X[KEY] = old {symbol} V\n"
                "else:\n old = None\n raise LookupError"
            )
        return [
            Case(
                [*tests, *is_number],
                quote_block(root, text, X=container, KEY=key, V=value.code),
                may_decline=True,
            )
            for tests, key, _ in lookups
        ]
