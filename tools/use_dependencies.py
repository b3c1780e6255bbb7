"""Uses each required dependency once, through Opwright. `check_install.py` runs it.

python tools/use_dependencies.py          # in a folder that it may write to
python tools/use_dependencies.py --gpt2   # also downloads GPT-2, and generates from it
"""

import importlib.metadata
import re
import sys
from pathlib import Path

import opwright as ow
from opwright import cli, nn
from opwright.gpt import GPT, BPETokenizer, Tokenizer
from opwright.registry import LayerRegistry

TEXT = "añ 語🙂 and back.\n"
IDS = [258, 109, 220, 261, 262, 247, 224, 263, 67, 220, 259, 74, 13, 198]
STORED_MODEL = Path(__file__).resolve().parents[1] / "tests/fixtures/model-format-2"


def command(*words: str) -> None:
    cli.app(words, standalone_mode=False)


def compile_and_store() -> None:
    """llvmlite, ml_dtypes, NumPy, safetensors and filelock."""
    ow.save(ow.tensor([1.5, -2], ow.bfloat16) * 2, "x.safetensors")
    assert ow.load("x.safetensors").tolist() == [3, -4]


def convert_a_sparse_tensor() -> None:
    """SciPy."""
    assert ow.sparse([[0], [1]], [3.0], (1, 2)).to_scipy().toarray().tolist() == [[0, 3]]


def publish_a_layer() -> None:
    """msgspec and packaging."""
    registry, inputs = LayerRegistry("registry"), {"x": {"shape": [1, 3], "dtype": "float32"}}
    registry.register_layer(nn.Tanh(), domain="demo", name="tanh", version="1.2.0", inputs=inputs)
    assert registry.show("demo:tanh", ">=1,<2").id == "demo:tanh:1.2.0"


def run_a_program() -> None:
    """Lark and Typer."""
    Path("program.ctx").write_text("print[6 * 7]", "utf-8")
    command("run", "program.ctx")


def tokenize() -> None:
    """regex and tokenizers. The stored tokenizer was written by tokenizers 0.23."""
    stored = Tokenizer.from_pretrained(STORED_MODEL)
    for tokenizer in (stored, BPETokenizer.train([TEXT] * 9, stored.vocab_size)):
        assert tokenizer.encode(TEXT).tolist() == IDS
        assert tokenizer.decode(IDS) == TEXT


def train_a_bpe_model() -> None:
    """Rich."""
    Path("text.txt").write_text(TEXT * 200, "utf-8")
    sizes = ["--layers=1", "--heads=1", "--width=16", "--context=8"]
    command("train", "text.txt", "--out=model", "--bpe=280", "--steps=2", *sizes)
    assert Tokenizer.from_pretrained("model").vocab_size > 256


def continue_with_gpt2() -> None:
    model, tokenizer = (x.from_pretrained("openai-community/gpt2") for x in (GPT, Tokenizer))
    text = tokenizer.decode(model.generate(tokenizer.encode("One, two, three,"), 4, temperature=0))
    assert text == "One, two, three, four, five,", text
    print(text)


def main() -> None:
    assert ow.__version__ == importlib.metadata.version("opwright")
    compile_and_store()
    convert_a_sparse_tensor()
    publish_a_layer()
    run_a_program()
    tokenize()
    train_a_bpe_model()
    if "--gpt2" in sys.argv:
        continue_with_gpt2()
    required = (x for x in importlib.metadata.requires("opwright") if "extra ==" not in x)
    names = [re.split(r"\W", requirement)[0] for requirement in required]
    if unused := [name for name in names if name not in sys.modules]:
        sys.exit(f"Nothing in {Path(__file__).name} uses {', '.join(unused)}.")
    print("Works with", ", ".join(f"{x} {importlib.metadata.version(x)}" for x in names))


if __name__ == "__main__":
    main()
