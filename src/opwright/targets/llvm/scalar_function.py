"""An elementwise graph on float64 scalars, as a function that Python calls as cheaply as `math`'s.

It has the instructions of the graph's kernel, and so gives the same bits.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from opwright.compiler.graph import simplify
from opwright.compiler.graph.passes import prepared
from opwright.compiler.schedule.kernel import LIBRARY
from opwright.ir import ops
from opwright.ir.graph import Graph, ordered
from opwright.ir.rewrite import rewrite
from opwright.targets.llvm import arithmetic, cache, target
from opwright.targets.llvm.assembler import PTR, Module, Register, Type, element_of, literal

_DOUBLE = Type("double")
_METH_FASTCALL = 0x80
_ENTRY = """
define ptr @entry(ptr %self, ptr %arguments, i64 %count) nounwind {
  %result = alloca double
  call void @compute(ptr %arguments, ptr %result)
  %value = load double, ptr %result
  %object = call ptr @PyFloat_FromDouble(double %value)
  ret ptr %object
}
declare ptr @PyFloat_FromDouble(double)
"""


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def scalar_function(graph: Graph) -> Callable[..., float]:
    """The function checks nothing: it must be given one Python float for each input."""
    text = _printed(graph)
    code = cache.machine_code(text, lambda: text, ("entry",))
    definition = _MethodDefinition(b"scalar_function", code["entry"], _METH_FASTCALL, None)
    anything = ctypes.py_object
    prototype = ctypes.PYFUNCTYPE(anything, ctypes.c_void_p, anything, ctypes.c_void_p)
    new: Any = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    # The function holds its `self`, which keeps the definition and the code alive.
    function: Callable[..., float] = new(ctypes.addressof(definition), (definition, code), None)
    return function


def _printed(graph: Graph) -> str:
    graph = prepared(graph, [()] * len(graph.inputs))[0]
    outputs = rewrite(rewrite(graph.outputs, simplify.RULES), target.on_host().traits.kernel_rules)
    module, arguments, result = Module(), Register(PTR, "%arguments"), Register(PTR, "%result")
    f = module.function("compute", arguments, result)
    values = {
        node: f.call(_DOUBLE, "PyFloat_AsDouble", f.load(PTR, f.at(arguments, "ptr", n)))
        for n, node in enumerate(graph.inputs)
    }
    for node in ordered(outputs):
        operands = [values[x] for x in node.inputs]
        if node.op is ops.CONST:
            values[node] = literal(node.attr, Type(element_of(node.dtype)))
        elif node.op is LIBRARY:
            values[node] = arithmetic.library_call(f, node.attr, *operands)
        elif node not in values:
            values[node] = arithmetic.elementwise(f, node, operands)
    f.store(values[outputs[0]], result)
    return _ENTRY + str(module)
