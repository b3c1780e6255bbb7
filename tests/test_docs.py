import doctest
import importlib
import io
import linecache
import re
import textwrap
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from ops import test_ops

import opwright as ow
from examples import four_blocks
from opwright.compiler.loops.passes import lower
from opwright.compiler.loops.printer import text_of
from opwright.compiler.loops.schedule import Binding
from opwright.compiler.schedule.planner import make_plan
from opwright.compiler.traits import Core
from opwright.targets.llvm.target import Llvm
from tools import public_api

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text("utf-8")
    for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md")))
}
WITH_EXAMPLES = [path for path, text in PAGES.items() if "```python" in text]
WITH_OUTPUTS = [ROOT / "docs" / "tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
"""On other pages, a text block after an example may be a diagram."""
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
LENIENCE = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def run_examples(path):
    """Runs them as the parts of one script, and holds what each prints against its text block."""
    examples, names = list(EXAMPLE.finditer(PAGES[path])), {}
    # Reports and errors quote their source. With a script's lines, editing prose changes no output.
    script = path.with_suffix(".py").name
    lines = "".join(example[1] for example in examples).splitlines(keepends=True)
    linecache.cache[script] = (0, None, lines, script)
    checker, lines_before = doctest.OutputChecker(), 0
    for code, shown in (example.groups() for example in examples):
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * lines_before + code, script, "exec"), names)
        lines_before += code.count("\n")
        found = printed.getvalue()
        if shown and path in WITH_OUTPUTS and not checker.check_output(shown, found, LENIENCE):
            difference = checker.output_difference(doctest.Example(code, shown), found, LENIENCE)
            pytest.fail(f"In {path.name}:\n{code}\n{difference}", pytrace=False)
    return names


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.name)
def test_the_examples_run(path):
    assert "ow" in run_examples(path)


@pytest.mark.parametrize("path", WITH_OUTPUTS, ids=lambda path: path.name)
def test_no_output_escapes_the_comparison(path):
    outputs = [example[2] for example in EXAMPLE.finditer(PAGES[path])]
    assert sum(map(bool, outputs)) == PAGES[path].count("```text"), "put it right after its example"
    assert path.name == "gpu.md" or outputs[0], "the first example must show its output"


def test_a_wrong_output_is_noticed(monkeypatch):
    page = WITH_OUTPUTS[0]
    monkeypatch.setitem(PAGES, page, "```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n")
    with pytest.raises(pytest.fail.Exception, match=r"Expected:\s+3\s+Got:\s+2"):
        run_examples(page)


def test_the_row_in_the_guide_passes_every_check():
    row = run_examples(ROOT / "docs" / "guides" / "add-an-op.md")["row"]
    test_ops.test_values_and_two_derivatives(row, torch.float64, 1e-12)
    test_ops.test_numpy_arrays_of_any_strides_and_eager_tensors(row)
    test_ops.test_sixteen_bit_floats_are_computed_in_float32(row)
    with pytest.raises(ow.Error):
        row.op(*row.rejects[0])


def test_the_internals_show_the_real_graph_and_kernel():
    page = ROOT / "docs" / "internals.md"
    op = run_examples(page)["rms_norm"]
    call = op.sorted((ow.ones((4096, 512)), ow.ones(512)), {})
    operation = op.traced(call).operation
    (launch,) = make_plan(operation.graph, [(512, 1), (1,)], Llvm().traits).actions
    assert str(operation.graph) in PAGES[page] and launch.kernel.text in PAGES[page]
    lowered = lower(launch, Llvm().traits._replace(processor=Core(32)), Binding())
    loops = textwrap.dedent(text_of(lowered.function).partition("\n")[2])
    assert str(lowered.sweeps) in PAGES[page] and loops in PAGES[page]


@pytest.mark.parametrize("block", four_blocks.BLOCKS)
def test_the_example_blocks_learn(block):
    ow.seed(0)
    ow.telemetry.reset()
    losses = four_blocks.train(*block())
    assert max(losses[-10:]) < losses[0] / 20
    if block is four_blocks.probe_driven_gate:
        variances = [record.grad.variance for record in ow.telemetry.history("prediction")]
        assert variances[0] > 1e-3 > variances[-1]


def test_the_public_names_and_signatures_are_the_promised_ones():
    """After a change, run `tools/public_api.py`. A break needs an upgrade step in the changelog."""
    assert public_api.promises().splitlines() == public_api.PROMISES.read_text("utf-8").splitlines()


def test_the_api_page_is_the_docstrings():
    assert public_api.reference() == PAGES[public_api.REFERENCE], "run tools/public_api.py"


def test_everything_that_can_be_called_says_what_it_does():
    entries = [x for _, found in public_api.sections() for x in found]
    entries += [x for entry in entries for x in entry.members if x.name != "forward"]
    assert [x.name for x in entries if x.parameters and not x.doc] == []


@pytest.mark.parametrize("package", public_api.PACKAGES)
def test_every_public_name_is_in_the_manual(package):
    pages = (x for x in PAGES if x.parent.name == "reference" and x != public_api.REFERENCE)
    manual, names = "".join(map(PAGES.get, pages)), importlib.import_module(package).__all__
    assert [name for name in names if not re.search(f"`{name}[`(]", manual)] == []


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
