"""The compiler's quick cases and loop versions, against its general form and hand-worked values."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
from cortex.test_cortex import FAILS, PRINTS, place_of_mark

import opwright as ow
from opwright.cortex import CortexError, Interpreter
from opwright.cortex.native import Builtin
from opwright.cortex.scalars import SCALARS
from opwright.cortex.source import Source
from opwright.cortex.syntax import parse

# Code that runs once has only the general form. These give it cases, versions and other homes.
SETTINGS = {
    "loop": "for once in 1 |\n%s\n^",
    "function": "func whole[] |\n%s\n^\nwhole[]",
    "loop in a function": "func whole[] | for once in 1 |\n%s\n^ ^\nwhole[]",
    "deep loops": "func whole[] |" + " for once in 1 |" * 12 + "\n%s\n" + "^ " * 13 + "whole[]",
}
EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -2.5, 710.0, 5e-324, 1e308, math.inf, -math.inf, math.nan]


def parses(program):
    try:
        return bool(parse(Source("", program.replace("§", ""))))
    except CortexError:
        return False


def outcome(cortex, program):
    try:
        return repr(cortex.run(program))
    except CortexError as error:
        return error.reason


@pytest.mark.parametrize("setting", SETTINGS)
def test_programs_print_the_same_wherever_they_stand(setting, capsys):
    for program, output in PRINTS:
        # A function inside a loop cannot be called from above, and nesting has its limit.
        if "late[]" not in program and len(program) < 700:
            Interpreter().run(SETTINGS[setting] % program)
            assert capsys.readouterr().out == output + "\n", program


@pytest.mark.parametrize("setting", ["loop", "deep loops"])
def test_mistakes_are_the_same_wherever_they_stand(setting):
    for program, reason in FAILS:
        # A block would change a mistake of syntax or of position, and limits are slow to reach.
        if any(x in reason for x in ("outside", "at most", "nested")) or not parses(program):
            continue
        with pytest.raises(CortexError) as caught:
            Interpreter().run((placed := SETTINGS[setting] % program).replace("§", ""))
        assert reason in caught.value.reason, program
        assert (caught.value.line, caught.value.column) == place_of_mark(placed), program


@pytest.mark.parametrize(
    "expression",
    [
        *(f"a {symbol} b" for symbol in ["+", "/", "%", "**", "<=", "==", "&&"]),
        *("-a", "a[b]", "a[b:]", "a[::b]", "min[a, b]", "max[a, b]", "len[a]", "upper[a]"),
        *(f"{name}[a]" for name in ["abs", "sqrt", "floor", "ceil", "round"]),
    ],
)
def test_quick_cases_agree_with_the_general_form(expression):
    values = [*EDGES, True, "ab", [1.0, 2.0], {1.0: 3.0, "ab": 4.0}]
    seconds = [0, 1, 2, 3, 5, 10, 12, 13, 14] if "b" in expression.replace("abs", "") else [0]
    for a in values:
        cortex = Interpreter({"a": a, "all": values})
        cortex.run(f"func f[a, b] | return ({expression}) ^")
        for n in seconds:
            general = outcome(cortex, f"let b := all[{n}]; {expression}")
            assert outcome(cortex, "f[a, b]") == general, (a, values[n])


@pytest.mark.parametrize(
    "name", ["exp", "log", "sin", "tanh", "lgamma", "arccosh", "power", "clip"]
)
def test_elementwise_builtins_give_numbers_the_bits_of_tensors(name):
    count, random = SCALARS[name].arity, np.random.default_rng(0)
    rows = [*itertools.product(EDGES, repeat=count)][:: count**2]
    rows += [*random.uniform(-9, 9, (200, count)).tolist(), [1e22] * count]
    args = ", ".join(f"row[{n}]" for n in range(count))
    program = f"let found := []; for row in rows | found := push[found, {name}[{args}]] ^ found"
    expected = getattr(ow, name)(*map(ow.tensor, np.array(rows).T.copy())).tolist()
    assert repr(Interpreter({"rows": rows}).run(program)) == repr(expected)


def test_every_scalar_builtin_compiles():
    for name, builtin in SCALARS.items():
        args = [0.5, 0.25, 0.75][: builtin.arity]
        with ow.portable():
            expected = getattr(ow, name)(*map(np.array, args))
        assert builtin.on_numbers(*args) == pytest.approx(float(expected), 1e-9, nan_ok=True), name


def test_a_builtin_can_be_passed_to_a_function():
    cortex = Interpreter()
    cortex.run("func at[f, x] | return f[x] ^")
    assert cortex.run("[at[exp, 0], at[exp, [0]].shape, at[abs, -2]]") == [1, [1], 2]
    assert "missing a required argument" in outcome(cortex, "at[power, 2]")


def test_debug_still_sees_numbers():
    cortex = Interpreter()
    assert math.isnan(cortex.run("func f[x] | return log[x] ^ f[-1]"))
    with pytest.raises(CortexError, match="NaN"):
        cortex.run("debug[f][-1]")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        # What a loop's special version assumes stops being true on a later pass.
        ('let x := 1; for i in 3 | x := x + 1; if [i == 1] | x := "s" ^ ^ return x', "s1"),
        ("let j := 0; let r := []; for i in 2 | r := push[r, xs[j]]; j += 0.5 ^", "whole number"),
        (
            "let j := 1; let r := []; for i in 3 | r := push[r, xs[j]]; j -= 1 ^ return r",
            [6, 5, None],
        ),
        ("let r := []; for i in 2 | i += 1; r := push[r, xs[i]] ^ return r", [6, 7]),
        ("let a := xs; let t := 0; for i in 2 | t += a[i]; a := {1: 9} ^ return t", 14),
        ("let t := 0; for i in 2 | t += len[xs]; let len := max ^ return t", 10),
        ("let t := 0; for i in 2 | t += abs[i]; func abs[x] | return 9 ^ ^ return t", 9),
        (
            "let a := 1; let b := 1; let c := 1; let d := 1; let e := 1\n"
            "for i in 6 | a := b * 2; b := c * 2; c := d * 2; d := e * 2; e := true ^",
            "a boolean and a number",
        ),
        ('let r := ""; for i in 3 | let x := [1, "a", 2][i]; r += x + x ^ return r', "2aa4"),
        ("let t := 0; for i in 2 | for j in 1 | let i := 2 ^ t += xs[i] ^ return t", 14),
        ("let t := 0; for i in -1..1 | if [xs[i]] | t += xs[i] ^ ^ return t", 5),
        ("let t := 0; for i in 1022..1026 | t += i + i_index ^ return t", 4100),
        # An array that was written to is then handed on.
        ("for i in 2 | let old := xs; xs[0] += 1 ^ return [old, xs]", [[6, 6, 7], [7, 6, 7]]),
        ("xs[0] := 0; let b := [xs]; xs := push[xs, 1]; return b", [[0, 6, 7]]),
        ("xs[0] := 0; let m := [[1]]; for xs in m | xs[0] := 2 ^ return m", [[1]]),
        ("func peek[] | return xs ^ xs[0] := 0; let b := peek[]; xs[0] := 1; return b", [0, 6, 7]),
        ("func g[a] | let b := a; b[0] := 0 ^ let ys := [1]; g[ys]; return ys", [1]),
        # The left operand fails before the right one runs.
        ("return xs / 2 + nope[1]", "an array and a number"),
        ("return nope[1 / 0]", "nope is not defined"),
    ],
)
def test_assumptions_are_not_outlived(body, expected):
    try:
        found = Interpreter().run(f"func f[xs] | {body} ^ f[[5, 6, 7]]")
    except CortexError as error:
        assert expected in error.reason
    else:
        assert found == expected


@pytest.mark.parametrize("setting", [*SETTINGS, "closure"])
def test_reading_leaves_no_holder_that_would_force_a_copy(setting):
    seen = set()
    note = Builtin("note", lambda *arrays: seen.add(tuple(map(id, arrays))))
    program = """
        let m := [[1, 2]]; let xs := [0]
        func first[row] | return row[0] ^
        for i in 3 |
          note[m, m[0], xs]
          if [m[0] && len[m[0]] > 1 && m != xs] | m[0][1] := first[m[0]] + len[m[0]] ^
          for row in m | row := 0 ^
          while [m[0] == []] {}
          m[0][0] += len[m[0]]
          xs := push[xs, len[[xs]]]
        ^
    """
    text = SETTINGS.get(setting, "func whole[] | func peek[] | m; xs ^ %s ^ whole[]")
    Interpreter({"note": note}).run(text % program)
    assert len(seen) == 1


def test_a_later_program_can_hide_or_replace_what_a_function_calls():
    cortex = Interpreter()
    cortex.run("func g[x] | return 1 ^ func f[] | for i in 1 | return [g[0], abs[0]] ^ ^")
    steps = ["", "func g[x] | return 2 ^", "let g := [3]", "let g := 0", "func abs[x] | return 4 ^"]
    assert [cortex.run(f"{x}\nf[]") for x in steps] == [[1, 0], [2, 0], [3, 0], [2, 0], [2, 4]]
    cortex = Interpreter()
    cortex.run("func g[x] {} func f[] | return g[0] ^")
    assert "takes 2 arguments" in outcome(cortex, "func g[x, y] {} f[]")


def test_names_never_meet_pythons():
    names = ["None", "float", "room", "direct", "MISSING", "__builtins__", "class", "X", "ﬁ", "fi"]
    bound = "; ".join(f"let {name} := {n}" for n, name in enumerate(names))
    text = f"{bound}; func error[binary] | return [{', '.join(names)}, binary + 1] ^ error[9]"
    assert Interpreter().run(text) == [*range(11)]
    for name in ["getrefcount", "globals", "__import__", "__builtins__", "runtime"]:
        assert f"{name} is not defined" in outcome(Interpreter(), f"func f[] | {name}[] ^ f[]")


@pytest.mark.parametrize(
    "body",
    [
        "for i in 1 | " * 190 + "x += 1; return x" + " ^" * 190,
        "while [true] | " * 30 + "x += 1; break" + " ^ break" * 29 + " ^ return x",
        "return " + "[" * 190 + "x + 1" + "][0]" * 190,
        "if [" + "[x][0] && (" * 150 + "x" + ")" * 150 + "] | return 2 ^",
        "if [!x] {}" + " else if [[x][0] == 0] {}" * 600 + " else { return 2 }",
    ],
    ids=["for", "while", "index", "and", "else if"],
)
def test_nesting_beyond_pythons_own_limits(body):
    assert Interpreter().run(f"func f[x] | {body} ^ f[1]") == 2


def test_deep_recursion_needs_no_c_stack_even_under_dynamos_hook():
    script = """if True:
        import threading, torch
        from opwright.cortex import Interpreter
        def run():
            hook = torch._C._dynamo.eval_frame.set_eval_frame
            hook(False)
            text = "func f[n, m] | if [n] | return 1 + f[m: 0, n: n - 1] ^ return 0 ^ f[9990, 0]"
            print(Interpreter().run(text), hook(None))
        threading.stack_size(1 << 20)
        threading.Thread(target=run).start()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "9990.0 False\n", done.stderr
