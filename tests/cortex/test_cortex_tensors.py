"""Tensors, derivatives and `jit` in Cortex, against NumPy and hand-worked values."""

import numpy as np
import pytest
from cortex.test_cortex import place_of_mark

import opwright as ow
from opwright.cortex import CortexError, Interpreter, check

A = np.array([[1.0, 2], [3, 4]])
SETUP = """
let a := tensor[[1, 2], [3, 4]]
let x := tensor[3, requires_grad: true]
let v := tensor[[1, 2], requires_grad: true]
"""


def run(program):
    assert check(SETUP + program) == []
    cortex = Interpreter()
    cortex.run(SETUP)
    return cortex.run(program)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("tensor[[[1, 2], [3, 4]]]", A),
        ('tensor[0..4, shape: [2, 2], device: "cpu"] + 1', A),
        ("tensor[a[0], [3, 4]]", A),
        ('tensor[1, 2, dtype: "int32"]', np.int32([1, 2])),
        ("tensor[0.1, dtype: float32] * 2", np.float32(0.2)),
        ("zeros[2, 3]", np.zeros((2, 3))),
        ("ones[[2, 2]] + eye[2]", 1 + np.eye(2)),
        ("arange[1, 3]", A[0]),
        ('arange[1, 3, 1, "int32"]', np.int32([1, 2])),
        ("sum[sparse[[[0], [1]], [2], [2, 2]]]", np.float64(2)),
        ("rand[2, 2] * 0 + randn[a.shape] * 0", A * 0),
        ("randint[4, 5, [2]] + 1", np.int64([5, 5])),
        ("1 + a @ a.T", 1 + A @ A.T),
        ("a[0] ⊗ a[1] + outer[a[0], a[1]]", 2 * np.outer(*A)),
        ("a.reshape[1, 2, 2][0, :, 0:1]", A[:, :1]),
        ("let i := 1; a[i:2, ::-1]", A[1:, ::-1]),
        ("a[arange[2], [1, 0]]", np.array([2.0, 3])),
        ("a[a > 2]", A[1]),
        ("sum[a, axis: 0] + a.sum[0]", 2 * A.sum(0)),
        ("concat[[a, a], axis: 1]", np.hstack([A, A])),
        ("max[a, axis: 0] + min[a]", A.max(0) + 1),
        ("sqrt[a]", np.sqrt(A)),
        ("split[a, 2][1]", A[1:]),
        ("(tensor[1, 2, 3] > 2).mean[]", np.float64(1 / 3)),
        ("where[a > 2, 0.1, 0]", np.where(A > 2, 0.1, 0)),
        ('tensor[1, 2, dtype: "int64"] / 3', A[0] / 3),
        ("cross_entropy[a, tensor[0, 1]]", np.log1p(np.exp([1, -1])).mean()),
        ("cross_entropy[a, one_hot[[0, 1], 2]]", np.log1p(np.exp([1, -1])).mean()),
        ("tensor[tensor[1, dtype: float32], 0.1, dtype: float64]", np.array([1, 0.1])),
        ("let b := a; b += 1; b *= 4; b -= 2; b /= 2; a", 2 * A + 1),
        ("a[0, 1] := 9; a[1] += 1; a[1][0] := 0; a", np.array([[1.0, 9], [0, 5]])),
        (
            'sparse[[[0, 0], [1, 1]], values: [2, 3], shape: [2, 2], layout: "axes"] @ a',
            np.array([[15.0, 20], [0, 0]]),
        ),
        ("force[lazy[a @ a + 1] * 2]", 2 * (A @ A + 1)),
        (
            "func step[c, y] | return[[c + y, c + y]] ^\nscan[step, 0, [1, 2]][1]",
            np.array([1.0, 3]),
        ),
        ("func f[t] | return t * x ^ grad[f][2]", np.float64(3)),
    ],
)
def test_values(program, expected):
    found = run(program)
    assert type(found) is ow.Tensor
    np.testing.assert_allclose(found.detach().numpy(), expected, rtol=1e-14, strict=True)


def test_numbers_stay_numbers_and_tensors_print_as_in_python(capsys):
    assert run("[exp[1], sum[[1, 2]], a.shape, a.dtype, len[a], [a] == [a + 0], a == null]") == [
        pytest.approx(np.e, 1e-15), 3, [2, 2], "float64", 2, True, False,
    ]  # fmt: skip
    assert run('"x is " + x') == "x is 3.0"
    run("print[a, x]; for row in a | print[row_index, row] ^")
    assert capsys.readouterr().out == f"{ow.tensor(A)} 3.0\n0 [1. 2.]\n1 [3. 4.]\n"


def test_every_function_of_the_library_is_a_builtin():
    left_out = {"Error", "ShapeError", "Tensor", "from_torch"}
    assert {name for name in ow.__all__ if check(name)} == left_out


def test_lazy_runs_nothing_until_forced():
    assert "not evaluated" in repr(run("lazy[a @ a] + 1"))
    assert run("func f[t] | return t * t ^ no_grad[f][x].requires_grad") is False


DERIVATIVES = [
    ("∇[x ** 2 + 5 * x, x]", 11),
    ("∇[grad[∂[x ** 3, x], x], x]", 6),
    ("∇[∇[2 * x, x], x]", 0),
    ('let g := ∇[x * sum[v * v], {"x": x, "v": [v]}]; g["v"][0] + g["x"]', [11, 17]),
    ("let h := x * x; stack[∇[h * x, [x, h]]]", [27, 3]),
    ("∇[sum[v * v], v[1]]", 4),
    ("partial[v * x, x]", [1, 2]),
    ("∂[v * v[0], v]", [2, 1]),
    ("jacobian[v * v[0], v]", [[2, 0], [2, 1]]),
    ("hessian[v[0] ** 2 * v[1], v]", [[4, 2], [2, 0]]),
    ("∇[sum[hessian[v[0] ** 2 * v[1], v]], v]", [4, 2]),
    ("∇[sum[tensor[x, x * x]], x]", 7),
    ("x -= 0.5 * ∇[x * x * 3, x]; ∇[x * x, x]", -12),
]


@pytest.mark.parametrize(("program", "expected"), DERIVATIVES)
def test_derivatives(program, expected):
    assert run(program).tolist() == expected


@pytest.mark.parametrize(("program", "expected"), DERIVATIVES)
def test_derivatives_in_jit(program, expected):
    *start, last = program.split("; ")
    assert run(f"func f[x] | {'; '.join(start)}; return {last} ^ jit[f][x]").tolist() == expected


@pytest.mark.parametrize(
    "step",
    ["update_parameters[adam, ∇[loss, [v]]]", "adam.zero_grad[]; loss.backward[]; adam.step[]"],
)
@pytest.mark.parametrize("function", ["step", "jit[step]"])
def test_optimizers_and_schedules_match_numpy(step, function):
    found = run(f"""
        let adam := Adam[[v], lr: 0.1]; let schedule := StepLR[adam, 2, gamma: 0.5]
        func step[] | let loss := sum[v * v]; {step}; schedule.step[] ^
        let go := {function}; for i in 5 | go[] ^ v
    """)
    v, mean, square = A[0], 0, 0
    for n, rate in enumerate([0.1, 0.1, 0.05, 0.05, 0.025], 1):
        mean, square = 0.9 * mean + 0.2 * v, 0.999 * square + 0.004 * v**2
        v = v - rate * mean / (1 - 0.9**n) / (np.sqrt(square / (1 - 0.999**n)) + 1e-8)
    np.testing.assert_allclose(found.tolist(), v.tolist(), rtol=1e-7)


@pytest.mark.parametrize(
    ("body", "change"),
    [
        ("return t * n + k", "k += 0.5"),
        ("return t * (n % -2) + round[k]", "k += 0.5"),
        ("if [n > 1] | return t ^ return -t", ""),
        ("for j in n | t := t + 1 ^ return t", ""),
        ("return t * helper[]", "k += 1"),
        ('return t * table["k"][0]', 'table["k"][0] += 1'),
        ("return t + a", "a := a * 2"),
        ("return t + a", "a += 1"),
        ("return t + k", "k := [a, 2, a, 3][i]"),
        ("return t * helper[]", "func helper[] | return 7 ^"),
        ("return t * abs[2]", "func abs[z] | return 7 ^"),
        ('return[[t * len["" + n * 5], n / 3, exp[k]]]', "k += 1"),
        ('if [mode == "a"] | return t ^ return t * 2', 'mode := "b"'),
        ('return t * sgd.param_groups[0]["lr"]', "schedule.step[]"),
        ("print[n, t * k]; return t", "k += 1"),
        ("return[[-sum[[n, 2]] % 4, reshape[t, [prod[t.shape]]]]]", ""),
        ("let z := one_hot[1, 2]; z += 1; return z + n", ""),
        ("a += 1; return t + a", "t := a"),
    ],
)
def test_jit_freezes_nothing(body, change, capsys):
    def printed(function):
        run(f"""
            let k := 1; let table := {{"k": [1]}}; let mode := "a"; let t := a[0].clone[]
            let sgd := SGD[[v], lr: 1]; let schedule := ExponentialLR[sgd, 0.5]
            func helper[] | return k ^
            func f[t, n] | {body} ^
            let g := {function}
            for i in 4 | print[g[t, i]]; {change} ^
        """)
        return capsys.readouterr().out

    plain = printed("f")
    assert len(set(plain.splitlines())) > 1 and printed("jit[f]") == plain


@pytest.mark.parametrize("second", ["x * x", "(x * x).reshape[1][0]"])
def test_a_derivative_in_jit_refuses_to_miss_earlier_history(second):
    start = "func f[p, q] | return ∇[p * q, p] ^ let g := jit[f]; "
    unrelated = "[g[x, v[1]], g[v[0], v[1]], g[x * x, x], g[x, (x * x).detach[]], g[x, x]]"
    assert [x.item() for x in run(start + unrelated)] == [2, 2, 3, 9, 6]
    for before in ("", unrelated):  # A program that is compiled already must notice too.
        with pytest.raises(CortexError, match="would miss a part"):
            run(f"{start}{before}; g[x, {second}]")


def test_jit_fuses_and_does_not_trace_again_for_new_numbers_or_tensors():
    cortex = Interpreter()
    cortex.run("""
        let w := ones[2]; let k := 1
        func f[t, n] | return t * (n / 2) + w * k ^
        let g := jit[f]
        for i in 20 | let y := g[w, i]; k += 1; w := w + 1 ^
    """)
    assert cortex["y"].tolist() == [20 * 9.5 + 400] * 2 and cortex["g"]._traces <= 2
    assert len(cortex.run("func h[t] | return tanh[t] * t + 1 ^ explain[h, w].kernels")) == 1


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("a §@ ones[3]", "(2, 2) and (3,)"),
        ("func f[t] | return t §+ ones[3] ^ jit[f][a]", "(3,)"),
        ("func f[t] | if [t §> 0] {} ^ jit[f][x]", "where[condition, a, b]"),
        ("func f[t] | §str[t + 1] ^ jit[f][x]", "Pass it to print"),
        ("func f[] | §seed[1] ^ jit[f][]", "only once"),
        ("func f[t] | return §grad[f][t] ^ f[x]", "more than 200 deep"),
        ("§reshape[a, [3]]", "(2, 2)"),
        ("§a[2]", "2"),
        ("§a[0.5]", "whole number"),
        ("a.§shap", "Did you mean shape?"),
        ("a.§_array", "no member"),
        ("a §+ [1, 2]", "make it a tensor"),
        ("if [§a] {}", "neither true nor false"),
        ("§max[a, 0]", "use maximum"),
        ("§tensor[[1, 2], [3]]", "does not form an array"),
        ('§tensor["1"]', "made of numbers"),
        ("§zeros[1e7, 1e7]", "not enough memory"),
        ("§randn[1e7, 1e7]", "memory"),
        ("§∇[sum[a], a]", "requires_grad: true"),
        ("§∇[v, v]", "jacobian"),
        ("§∇[1, x]", "not a number"),
        ("func f[y] | return §∇[y, x] ^ jit[f][x * x]", "would miss a part"),
        ("func f[] | return §∇[x * x, x] ^ no_grad[f][]", "no history"),
        ("§sparse[[[0], []], [2], [2, 2]]", "differ in length"),
    ],
)
def test_mistakes(program, reason):
    with pytest.raises(CortexError) as caught:
        run(program.replace("§", ""))
    assert reason in caught.value.reason and ".py" not in str(caught.value)
    assert (caught.value.line, caught.value.column) == place_of_mark(program)


@pytest.mark.parametrize(
    "loss",
    [
        "nll_loss[log_softmax[z], [2]]",
        "nll_loss[target: [2], input: softmax[z]]",
        "cross_entropy[clip[softmax[z], 1e-7, 1], [2]]",
        "multi_margin_loss[z, [2], margin: 1 + 3 * log[1 + exp[-1] + exp[-2]]]",
    ],
)
def test_each_loss_over_classes_takes_an_array_of_labels(loss):
    found = Interpreter().run(f"let z := tensor[[[1, 2, 3]]]; {loss}")
    shortfall = 3 * np.log(1 + np.exp(-1) + np.exp(-2))
    extra = (shortfall - 1) / 3 if "margin" in loss else 0
    assert found.item() == pytest.approx(shortfall / 3 + extra)
