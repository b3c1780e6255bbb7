"""What `import opwright` gives, and what it leaves until it is needed."""

import graphlib

import grimp
import numpy as np
import pytest
from helpers import run_python

import opwright as ow


def test_ml_dtypes_waits_for_the_first_bfloat16(tmp_path):
    code = f"""
        import sys, opwright as ow
        from opwright import nn, optim, train
        model = nn.Linear(2, 2)
        train.Trainer(model, optim.SGD(model.parameters(), 0.1), print)
        model(ow.rand(2, 2)).sum().backward()
        ow.save(model.state_dict(), {str(tmp_path / "a")!r})
        ow.load({str(tmp_path / "a")!r})
        print("ml_dtypes" in sys.modules, "bfloat16" in dir(ow), ow.bfloat16)
    """
    assert run_python(code) == "False True bfloat16"


@pytest.mark.parametrize(
    "first_use",
    [
        "x = ow.tensor([1.5], 'bfloat16')",
        "x = ow.load(path)",
        "import ml_dtypes; x = ow.Tensor(np.array([1.5], ml_dtypes.bfloat16))",
        "from opwright.distributed import messages; x = messages._decoded(ow.load(sent).numpy())",
        "from opwright import nn, optim, train; model = nn.Linear(1, 1); "
        "train.Trainer(model, optim.SGD(model.parameters(), 0.1), print, precision='bfloat16'); "
        "x = ow.load(path)",
    ],
    ids=["name", "file", "array", "message", "trainer"],
)
def test_bfloat16_can_first_arrive_by_any_way(tmp_path, first_use):
    from opwright.distributed import messages

    x, path, sent = ow.tensor([1.5], ow.bfloat16), str(tmp_path / "x"), str(tmp_path / "sent")
    ow.save(x, path)
    ow.save(np.asarray(messages._encoded(x)), sent)
    start = f"import numpy as np, opwright as ow; path, sent = {path!r}, {sent!r}"
    assert run_python(f"{start}; {first_use}; print(x.dtype, x.item())") == "bfloat16 1.5"


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'opwright' has no attribute 'bfloat'"):
        _ = ow.bfloat


def test_no_import_cycle_but_dynamos():
    """Imports inside functions, and those for the type checker, count too."""
    graph = grimp.build_graph("opwright", "bench", cache_dir=None)
    graph.remove_import(
        importer="opwright.frontend.tracing.dynamo", imported="opwright.bridges.torch.eager.dynamo"
    )
    imports = {x: graph.find_modules_directly_imported_by(x) for x in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 400
