import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text("utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
WITH_EXAMPLES = [path for path, text in PAGES.items() if "```python" in text]


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.name)
def test_the_examples_run(path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[path], re.DOTALL))
    exec(compile(code, path, "exec"), {})


@pytest.mark.parametrize(
    "package",
    ["", ".nn", ".nn.init", ".nn.utils", ".optim", ".optim.lr_scheduler", ".gpt", ".clifford"],
)
def test_every_public_name_is_in_the_reference(package):
    reference = "".join(text for path, text in PAGES.items() if path.parent.name == "reference")
    names = importlib.import_module("opwright" + package).__all__
    assert [name for name in names if not re.search(f"`{name}[`(]", reference)] == []


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
