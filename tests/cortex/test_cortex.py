"""The core of the Cortex language. Expected outputs are worked by hand."""

import sys
import time

import pytest

from opwright.cortex import CortexError, Interpreter, check

PRINTS = [
    # Syntax
    ("// a\nprint[1] // b\n/* c\n d */ print[/* e */ 2]", "1\n2"),
    (r'print["a\tb\n\"c\" \\ // /* d"]', 'a\tb\n"c" \\ // /* d'),
    ("print[7, 0.25, 3e-4, 1E3]; print[];;", "7 0.25 0.0003 1000\n"),
    ('print[\n[1,\n2,],\n(1 +\n2),\n{\n"a":\n1 +\n1,\n},\n]', '[1, 2] 3 {"a": 2}'),
    ('let d := {\n"a": {\n"b": 1}\n}\nprint[d]', '{"a": {"b": 1}}'),
    ("if [0] | print[1] ^\nelse if [0] { print[2] }\n\n// c\nelse\n{\nprint[3]\n}", "3"),
    ("if [1] | if [0] | print[1] ^ else | print[2] ^ ^ print[3]; if [1] {}; if [1] | ^", "2\n3"),
    ('for k in {"a": 1} { print[k] }\nfor [k in {"b": 1}]\n{ print[k] }', "a\nb"),
    (
        "let n := 0\nwhile [true] | n += 1; if [n == 2] | continue ^; "
        "if [n > 3] | break ^ print[n] ^",
        "1\n3",
    ),
    ('for v in ["a", "b"] | print[v_index, v] ^', "0 a\n1 b"),
    ('for [v in {"z": 1, "a": 2}] { print[v, v_value] }', "z 1\na 2"),
    ("for v in 2 | print[v] ^ for v in 0 | print[v] ^ for v in -1 | print[v] ^", "0\n1"),
    ('for v in 5..7 | print[v, v_index] ^ for c in "é" | print[c] ^', "5 0\n6 1\né"),
    ("for i in 2 | for j in 9 | if [j] | break ^ print[i, j] ^ ^", "0 0\n1 0"),
    ("for i in 0..1e15 | break ^ for j in range[3, 1e15] | break ^ print[i, j]", "0 3"),
    ("let a := [[1, 2]]; a[0][1] := 3; a[0][0] += 4; print[a]; a := 2; print[a]", "[[5, 3]]\n2"),
    (
        "let a: array[number] := 1; let B: number :: 2; func f[x: null, y,] -> [t] {}; print[a, B]",
        "1 2",
    ),
    (
        "func f[a]: number { return a } func g[]: array[t] | return [] ^ func h[]: func {}\n"
        "print[f[1], g[], h[]]",
        "1 null null",
    ),
    ("let n := 0; for i in 3 | let n := n + 1; let last := i ^ print[n, last]", "3 2"),
    (
        "let n := 1; func f[] | n := n + 1; return n ^ print[f[], f[], n]; n := 5; print[f[]]",
        "2 2 1\n6",
    ),
    ("let a := [1]; func f[] | a[0] := 2; return a ^ print[f[], a]", "[2] [1]"),
    ("let A :: 1; func f[] | let A := 2; A := 3; return A ^ print[f[], A]", "3 1"),
    ("func main[] | print[1] ^ print[0]", "0"),
    (
        "func a[] | return[1] ^ func b[] | return 1 + 1 ^ func c[] | "
        "return[] ^ func d[] | return ^\n"
        "func e[] | return[[1, 2]] ^ func f[] | 1 ^ print[a[], b[], c[], d[], e[], f[]]",
        "1 2 null null [1, 2] null",
    ),
    (
        "func f[a] | return[a + 1] * 2 - 1 > 2 ^ func g[] | return [1, 2] ^ print[f[1], g[]]",
        "true [1, 2]",
    ),
    ("func f[a] | return [a] == [1] ^ print[f[1]]", "true"),
    ("for v in 5 / 2 | print[v] ^ for v in -0.5 | print[v] ^", "0\n1"),
    ("func f[] | for i in 9 | while [1] | return[i + 4] ^ ^ ^ print[f[]]", "4"),
    ("func f[i] | return 9 ^ print[f[0]]; let f := [5]; print[f[0]]", "9\n5"),
    ("func abs[x] | return 9 ^ print[abs[1]]", "9"),
    ("let min := min[4, 3]; let min := min[min, 2]; print[min]", "2"),
    ("func f[x] | return x + 1 ^ let f := f[1]; print[f[f]]", "3"),
    ("func f[a, b] | return a - b ^ print[f[b: 1, a: 3], f[3, b: 2]]", "2 1"),
    (
        'let a := 0..5; let i := 1; print[a[i:3], a[::2], a[3:], "abc"[1]]',
        "[1, 2] [0, 2, 4] [3, 4] b",
    ),
    (
        "func by[n] | func f[x] | return x * n ^ return f ^ let g := "
        "by[2]; print[g[4], by[3][4], g]",
        "8 12 <func f>",
    ),
    ("print[late[]]\nfunc late[] | return 1 ^", "1"),
    ("let größe := 1; let iffy := 2; let format := 3; print[größe + iffy + format]", "6"),
    # Operators
    (
        "print[1 || 0 && 0, 0 && 0 == 0, 1 < 2 == 2 < 3, 1 + 1..2 * 2, 1 + 2 * 3, !0 == true]",
        "true false true [2, 3] 7 true",
    ),
    (
        "print[-2 ** 2, 2 ** 3 ** 2, 2 ** -1, 8 - 2 - 1, 8 / 2 / 2, +1 - -1, -[3][0], 2 * 7 % 4]",
        "-4 512 0.5 5 2 2 -3 2",
    ),
    ("print[true || 1 / 0, false && 1 / 0]", "true false"),
    (
        'print[1 <= 1, 1 >= 2, 1 != 1, "a" < "b", 1 == true, 0 == null, "1" == 1]',
        "true false false true false false false",
    ),
    # Values
    (
        "let a := [[1]]; let b := a; let c := a[0]; a[0][0] := 2; b[0][0] := 3; print[a, b, c]",
        "[[2]] [[3]] [1]",
    ),
    ('func f[d] | d["k"][0] := 2 ^ let d := {"k": [1]}; f[d]; print[d]', '{"k": [1]}'),
    ("let r := [0]; let m := [r, r]; m[0][0] := 1; print[m, r]", "[[1], [0]] [0]"),
    ("let a := [1]; a[0] := a; a := push[a, a]; print[a]", "[[1], [[1]]]"),
    ("let a := [1, 2]; for v in a | a[1] := 9; a := push[a, v] ^ print[a]", "[1, 9, 1, 2]"),
    ('let d := {"a": 1}; for k in d | d["b"] := 2 ^ d["a"] := 0; print[d]', '{"a": 0, "b": 2}'),
    (
        'print[[1, [2]] == [1, [2]], [1] == [true], {"a": 1, "b": 2} '
        '== {"b": 2, "a": 1}, [] != {}]',
        "true false true true",
    ),
    ("print[[1][1], [1][-1], [][1e300]]", "null null null"),
    ('for v in [false, null, 0, "", [], {}, "0", [0], 0.1] | if [v] | print[v] ^ ^', "0\n[0]\n0.1"),
    ('print["a" + "b", "n" + 1.0, 2.5 + "x"]', "ab n1 2.5x"),
    ("print[-7 % 3, 7 % -3, 5.5 % 2]", "-1 1 1.5"),
    (
        "print[1e21, 1e-7, 0.1 + 0.2, 100, 0 * -1, 10 ** 400]",
        "1000000000000000000000 0.0000001 0.30000000000000004 100 0 inf",
    ),
    (
        'print[true, null, [4, "b", null], str[{"w": 3, "tag": "red"}] + "!"]',
        'true null [4, b, null] {"w": 3, "tag": red}!',
    ),
    # Builtins
    (
        'print[len["añ"], len[[1]], len[{}], keys[{"b": 1, "a": 2}], values[{"b": 1, "a": 2}]]',
        "2 1 0 [b, a] [1, 2]",
    ),
    (
        "print[range[2], range[1, 3], range[2, 0, -1], range[0, 1, "
        "0.5], 3..1, len[range[1, 1.3, 0.1]]]",
        "[0, 1] [1, 2] [2, 1] [0, 0.5] [] 3",
    ),
    (
        "let a := [1]; let b := a; b := push[b, 2]; print[push[a, 3], pop[b], a, b]",
        "[1, 3] 2 [1] [1, 2]",
    ),
    ("print[abs[-2], sqrt[9], floor[-1.5], ceil[1.2], min[3, 1, 2], max[[3, 4]]]", "2 3 -2 2 1 4"),
    (
        "print[round[0.5], round[2.5], round[-2.5], round[0.49999999999999994], round[-1.2]]",
        "1 3 -3 0 -1",
    ),
    (
        'print[substring["hello", 1, 3], substring["hi", 1, 9], '
        'upper["é"], lower["A"], split["a,,b", ","]]',
        "ell i É a [a, , b]",
    ),
    (
        "func down[n] | if [n == 0] | return 0 ^ for i in 1 | return "
        "1 + down[n - 1] ^ ^ print[down[5000]]",
        "5000",
    ),
    ("if [0] {}" + " else if [0] {}" * 410 + " else { print[1] }", "1"),
    ("print[" + "+".join("1" * 390) + "]", "390"),
]

# `§` marks where the caret belongs.
FAILS = [
    ("let A :: 1; §A := 2", "A is a constant"),
    ("let A :: 1; let §A := 2", "A is a constant"),
    ("let A :: [1]; §A[0] := 2", "A is a constant"),
    ("let A :: 1; §A += 2", "A is a constant"),
    ("let A :: 1; for §A in 2 {}", "A is a constant"),
    ("let A :: 1; func f[] | §A := 2 ^ f[]", "A is a constant"),
    ("§a := 1", "Bind it with let"),
    ("let total := 1; print[§totl]", "Did you mean total?"),
    ("§prnt[1]", "Did you mean print?"),
    ("func f[] | let a := 1 ^ f[]; §a", "a is not defined"),
    ("let a := [1]; §a[1] := 2", "write at 1 in an array of length 1"),
    ("let a := [1]; §a[0.5]", "whole number, not 0.5"),
    ('let d := {"a": 1}; §d["b"]', 'no key "b"'),
    ('let s := "a"; §s[0] := "b"', "cannot be changed"),
    ("let n := 1; §n[0]", "Cannot index or call a number"),
    ("let keys := [1]; §keys[{}]", "hides the function"),
    ("{§[]: 1}", "key is a string or a number"),
    ("1 §/ 0", "Division by zero"),
    ("1 §% 0", "Division by zero"),
    ("(-8) §** 0.5", "no fractional power"),
    ("§sqrt[-1]", "no square root"),
    ('"a" §+ null', "a string and null"),
    ("true §+ 1", "a boolean and a number"),
    ("2 §@ 2", "a number and a number"),
    ("for v in §null {}", "Cannot loop over null"),
    ("func f[a] {}; §f[1, 2]", "takes 1 argument, but got 2"),
    ("func f[a] {}; §f[b: 1]", "no parameter named b"),
    ("print[a: 1, §2]", "cannot follow a named one"),
    ("§len[1, 2]", "len[value]"),
    ("§pop[[]]", "empty"),
    ("if [1] | §break ^", "outside a loop"),
    ("for i in 1 | func f[] | §continue ^ ^", "outside a loop"),
    ("§return 1", "outside a function"),
    ("func f[a, §a] {}", "two parameters"),
    ("§1 := 2", "Only a variable"),
    ("let a §= 1", "Bind with :="),
    ("print§(1)", "square brackets"),
    ("let a := 1 +§\n2", "Unexpected end of the line. Expected a value"),
    ("let a :=§", "end of the program"),
    ("let a := 1 §let b := 2", "Unexpected let"),
    ("if [1] §|\nprint[1]\n", "never closed with ^"),
    ("print[1\n§let a := 1", "The [ on line 1 is still open"),
    ("if [1] { 1 §^", "The { on line 1"),
    ('print[§"a]', "string is not closed"),
    ("1 §/* a", "comment is never closed"),
    (r'"a§\q"', "not an escape"),
    ("print[§\u201ca\u201d]", "straight double quotes"),
    ("§1e999", "too large"),
    ("func f[n] | return §f[n + 1] ^ f[0]", "more than 10,000 deep"),
    ("let a := 0§..1e12", "at most 20,000,000"),
    ("§range[0, 1, 0]", "step other than 0"),
    ('let s := "ab"; while [true] | s := s §+ s ^', "at most 200,000,000"),
    ("let a := []; for i in 5000 | a := [a] ^ §print[a]", "nested more than 1,000"),
]


@pytest.mark.parametrize(("program", "output"), PRINTS, ids=lambda text: text[:30])
def test_programs_print(program, output, capsys):
    Interpreter().run(program)
    assert capsys.readouterr().out == output + "\n"
    assert check(program) == []


def place_of_mark(program):
    before = program[: program.index("§")].split("\n")
    return len(before), len(before[-1]) + 1


@pytest.mark.parametrize(("program", "reason"), FAILS, ids=lambda text: text[:30])
def test_mistakes_are_named_and_placed(program, reason):
    limit = sys.getrecursionlimit()
    with pytest.raises(CortexError) as caught:
        Interpreter().run(program.replace("§", ""))
    assert reason in caught.value.reason
    assert (caught.value.line, caught.value.column) == place_of_mark(program)
    assert sys.getrecursionlimit() == limit


def test_the_caret_allows_for_tabs_and_wide_characters():
    with pytest.raises(CortexError) as caught:
        Interpreter().run('func f[] |\n\tprint["語🙂", 1 / 0]\n^\nf[]', "a.ctx")
    assert str(caught.value).split("\n") == [
        "a.ctx:2:16: Division by zero.",
        '      print["語🙂", 1 / 0]',
        " " * 22 + "^",
        "  called from a.ctx:4:1",
    ]


@pytest.mark.parametrize(
    "parts", [("(", "1", ")"), ("[", "", "]"), ("-", "1", ""), ("if [1] {", "", "}")]
)
def test_runaway_nesting(parts):
    opening, middle, closing = parts
    Interpreter().run(opening * 190 + middle + closing * 190)
    with pytest.raises(CortexError, match="nested more than") as caught:
        Interpreter().run(opening * 500 + middle + closing * 500)
    assert len(str(caught.value)) < 500


def test_writing_and_pushing_do_not_copy():
    program = """
        func at[xs, i] | return xs[i] ^
        for i in 1000 | m[0][i] := at[m[0], i] + len[m[0]]; row := push[row, i] ^
    """

    def seconds(length):
        cortex = Interpreter({"n": length})
        cortex.run("let m := [0..n]; let row := 0..n")
        start = time.process_time()
        cortex.run(program)
        return time.process_time() - start

    assert seconds(300_000) < 10 * seconds(1000) + 0.1


def test_python_shares_no_arrays_with_a_program():
    given = [1, (2, 3)]
    cortex = Interpreter({"a": given})
    assert cortex.run("a[0] := 5; func twice[x] | return 2 * x ^ a") == [5, [2, 3]]
    cortex["a"].clear()
    assert (given[0], cortex["twice"](4), cortex.run("len[a]")) == (1, 8, 2)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("if [0] | print[§nope] ^", "nope is not defined"),
        ("print[§a]; let a := 1", "bound further down"),
        ("func f[] | §g[] ^", "g is not defined"),
        ("func f[] | §b := 1 ^", "Bind it with let"),
        ("let A :: 1; if [0] | §A := 2 ^", "constant"),
        ("func f[] | §A[0] += 1 ^ let A :: [1]", "constant"),
        ("func f[] | §break ^", "outside a loop"),
        ("func g[] | §f[1] ^ func f[a, b] {}", "takes 2 arguments"),
        ("§softmax[1, axes: 0]", "softmax[x, axis]"),
        ("§substring[1]", "missing a required argument"),
        ("let a := §]", "Unexpected ]"),
    ],
)
def test_check_finds(program, reason):
    (problem,) = check(program.replace("§", ""))
    assert reason in problem.reason and (problem.line, problem.column) == place_of_mark(program)


@pytest.mark.parametrize(
    "program",
    [
        "for i in 2 | if [i] | print[seen] ^ let seen := 1 ^",
        "if [1] | let A :: 1 ^ else | let A :: 2 ^",
        "if [0] | let A :: 1 ^ else | let A := 2 ^ A := 3",
        "if [1] | func f[a] {} ^ else | func f[] {} ^ f[1]",
        "if [0] | func len[] {} ^ len[[]]",
        "func f[] | return later ^ let later := 1; f[]",
        "func f[len] | return len[1, 2] ^ f[max]",
        "let A :: 1; func f[A] | A := 2 ^ f[1]",
    ],
)
def test_check_raises_no_false_alarm(program):
    assert check(program) == []
    Interpreter().run(program)
