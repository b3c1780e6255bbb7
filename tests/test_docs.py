import importlib
import re
from pathlib import Path

import pytest
import test_ops
import torch

import opwright as ow
from examples import four_blocks

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text("utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
WITH_EXAMPLES = [path for path, text in PAGES.items() if "```python" in text]


def run_examples(path):
    code, names = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[path], re.DOTALL)), {}
    exec(compile(code, path, "exec"), names)
    return names


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.name)
def test_the_examples_run(path):
    assert "ow" in run_examples(path)


def test_the_row_in_the_guide_passes_every_check():
    row = run_examples(ROOT / "docs" / "guides" / "add-an-op.md")["row"]
    test_ops.test_values_and_two_derivatives(row, torch.float64, 1e-12)
    test_ops.test_numpy_arrays_of_any_strides_and_eager_tensors(row)
    test_ops.test_sixteen_bit_floats_are_computed_in_float32(row)
    with pytest.raises(ow.Error):
        row.op(*row.rejects[0])


@pytest.mark.parametrize("block", four_blocks.BLOCKS)
def test_the_example_blocks_learn(block):
    ow.seed(0)
    ow.telemetry.reset()
    losses = four_blocks.train(*block())
    assert max(losses[-10:]) < losses[0] / 20
    if block is four_blocks.probe_driven_gate:
        variances = [record.grad.variance for record in ow.telemetry.history("prediction")]
        assert variances[0] > 1e-3 > variances[-1]


@pytest.mark.parametrize(
    "package",
    [
        "",
        ".telemetry",
        ".nn",
        ".nn.init",
        ".nn.utils",
        ".optim",
        ".optim.lr_scheduler",
        ".data",
        ".metrics",
        ".distributed",
        ".train",
        ".gpt",
        ".blueprint",
        ".networks",
        ".registry",
        ".blending",
        ".cortex",
        ".clifford",
        ".clifford.torch",
    ],
)
def test_every_public_name_is_in_the_reference(package):
    reference = "".join(text for path, text in PAGES.items() if path.parent.name == "reference")
    names = importlib.import_module("opwright" + package).__all__
    assert [name for name in names if not re.search(f"`{name}[`(]", reference)] == []


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
