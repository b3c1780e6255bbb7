"""The `opwright` command. Results go to standard output, and progress to standard error."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import opwright as ow
from opwright.cli.demo import run_demo
from opwright.cli.progress import fit, stream
from opwright.gpt import GPT, GPTConfig
from opwright.train import store
from opwright.train.loop import Recipe
from opwright.train.sample import sample
from opwright.train.text import Alphabet, read_text, split

__all__: list[str] = []

app = typer.Typer(
    help="Write an op once; get its derivatives and fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Steps = Annotated[int, typer.Option(min=1, help="Optimizer steps.")]


@app.command()
def demo(
    text: Annotated[Path | None, typer.Argument(help="Default: Python's own manual.")] = None,
    steps: Steps = 1000,
) -> None:
    """Define a new activation, check it, time it, and train a GPT that uses it."""
    run_demo(read_text(text) if text else None, steps)


@app.command()
def train(
    text: Annotated[Path, typer.Argument(help="A UTF-8 text file.")],
    out: Annotated[Path, typer.Option(help="The folder for the trained model.")],
    steps: Steps = Recipe.steps,
    layers: Annotated[int, typer.Option(min=1)] = GPTConfig.layers,
    heads: Annotated[int, typer.Option(min=1)] = GPTConfig.heads,
    width: Annotated[int, typer.Option(min=1)] = GPTConfig.width,
    context: Annotated[int, typer.Option(min=1)] = GPTConfig.context,
    batch: Annotated[int, typer.Option(min=1)] = Recipe.batch,
    lr: Annotated[float, typer.Option(min=0, help="The peak learning rate.")] = Recipe.lr,
    seed: Annotated[int, typer.Option(min=0)] = Recipe.seed,
) -> None:
    """Train a character-level GPT on a text, and print its validation loss."""
    content = read_text(text)
    alphabet = Alphabet(content)
    parts = split(alphabet.encode(content), context)
    config = GPTConfig(
        vocab_size=len(alphabet), context=context, layers=layers, heads=heads, width=width
    )
    store.prepare(out)
    ow.seed(seed)
    model = GPT(config)
    loss = fit(model, *parts, Recipe(steps, batch, lr, seed))
    print(f"Saved {store.save(out, model, alphabet)}", file=sys.stderr)
    print(f"validation loss {loss:.4f}")


@app.command()
def generate(
    folder: Annotated[Path, typer.Argument(help="A folder written by `opwright train`.")],
    prompt: Annotated[str | None, typer.Option(help="The text to continue.")] = None,
    tokens: Annotated[int, typer.Option(min=0, help="How many to add.")] = 500,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest.")] = 0.8,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
) -> None:
    """Continue a prompt with a trained model."""
    model, alphabet = store.load(folder)
    if prompt is None:
        prompt = "\n" if "\n" in alphabet.characters else alphabet.characters[0]
    stream(prompt, sample(model, alphabet, prompt, tokens, temperature, seed))


def main() -> None:
    try:
        app()
    except ow.Error as error:
        sys.exit(f"opwright: {error.message}")
    except (OSError, MemoryError, UnicodeEncodeError) as error:
        sys.exit(f"opwright: {error}")
