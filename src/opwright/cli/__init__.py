"""The `opwright` command. Results go to standard output, and progress to standard error."""

import sys
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import opwright as ow
from opwright import distributed
from opwright.cli import blueprints, language, registry, searching
from opwright.cli.demo import run_demo
from opwright.cli.encoding import as_text, prepare_streams
from opwright.cli.language import Recipe
from opwright.cli.text import pieces_of
from opwright.search.running import CANDIDATES, FLOPS
from opwright.search.trials import BATCH, STEPS

__all__: list[str] = []

app = typer.Typer(
    help="Write an op once; get its derivatives and fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(registry.app, name="registry")
Steps = Annotated[int, typer.Option(min=1, help="Optimizer steps.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, opencl, opencl:N or triton-cpu.")]
Size = Annotated[int, typer.Option(min=1)]


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class Picture(StrEnum):
    MERMAID = "mermaid"
    GRAPHVIZ = "graphviz"


def _typed(call: typer.Context, names: list[str]) -> dict[str, Any]:
    """The options that are not left at their defaults, which a resumed run must agree with."""
    sources = {name: call.get_parameter_source(name) for name in names}
    return {name: call.params[name] for name, x in sources.items() if x and x.name != "DEFAULT"}


@app.command()
def demo(
    text: Annotated[Path | None, typer.Argument(help="Default: Python's own manual.")] = None,
    steps: Steps = 1000,
) -> None:
    """Speed up a PyTorch layer. Then define an activation, and train a GPT that uses it."""
    run_demo("".join(pieces_of(text)) if text else None, steps)


@app.command()
def train(
    call: typer.Context,
    text: Annotated[Path, typer.Argument(help="A UTF-8 text file.")],
    out: Annotated[
        Path, typer.Option(help="The folder for the model, its checkpoint and its log.")
    ],
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint, with its options.")
    ] = False,
    steps: Steps = Recipe.steps,
    layers: Size = Recipe.layers,
    heads: Size = Recipe.heads,
    width: Size = Recipe.width,
    context: Size = Recipe.context,
    dropout: Annotated[float, typer.Option(min=0, max=1)] = Recipe.dropout,
    bpe: Annotated[
        int | None, typer.Option(min=256, help="Learn this many byte-pair tokens.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Windows for each process.")] = Recipe.batch,
    accumulate: Annotated[
        int, typer.Option(min=1, max=1 << 20, help="Batches in a step.")
    ] = Recipe.accumulate,
    lr: Annotated[float, typer.Option(min=0, help="The peak learning rate.")] = Recipe.lr,
    precision: Precision = Precision.FLOAT32,
    gradient_checkpointing: Annotated[bool, typer.Option(help="Trade time for memory.")] = False,
    validate_every: Steps = Recipe.validate_every,
    patience: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many validations with no gain.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, help="In steps. Default: each minute.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = Recipe.seed,
    device: Device = "cpu",
) -> None:
    """Train a GPT on a text, and print its validation loss."""
    given = _typed(call, [x.name for x in fields(Recipe)])
    loss = language.train(text, out, given, resume, device)
    if distributed.get_rank() == 0:
        print(f"validation loss {loss:.4f}")


@app.command()
def generate(
    model: Annotated[
        str, typer.Argument(help="A model's folder, or a GPT-2's name on the Hugging Face hub.")
    ],
    prompt: Annotated[
        str | None, typer.Option(help="The text to continue.", callback=as_text)
    ] = None,
    tokens: Annotated[int, typer.Option(min=0, help="How many to add, at most.")] = 500,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest.")] = 0.8,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Choose among this many of the likeliest.")
    ] = None,
    top_p: Annotated[
        float, typer.Option(help="Choose among the likeliest that add up to this.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    device: Device = "cpu",
) -> None:
    """Continue a prompt with a trained model."""
    ow.zeros(0, device=device)  # A missing GPU should be named before a long download.
    gpt, tokenizer = language.load(model)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    language.write(gpt.to(device), tokenizer, prompt, tokens, **sampling)


@app.command()
def search(
    call: typer.Context,
    data: Annotated[
        Path, typer.Argument(help="A folder of MNIST's files, an .npz file, or a UTF-8 text.")
    ],
    out: Annotated[
        Path, typer.Option(help="The folder for the trials, the best model and a plot.")
    ],
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last trial, with its options.")
    ] = False,
    candidates: Annotated[int, typer.Option(min=1, help="Models to train in all.")] = CANDIDATES,
    flops: Annotated[int, typer.Option(min=1, help="The most for one example.")] = FLOPS,
    steps: Steps = STEPS,
    batch: Annotated[int, typer.Option(min=2)] = BATCH,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    evolve: Annotated[bool, typer.Option(help="Breed the best, or only draw at random.")] = True,
) -> None:
    """Evolve a classifier within a budget of FLOPs, and print its test accuracy."""
    given = _typed(call, ["flops", "steps", "batch", "seed", "evolve"])
    searching.run(data, out, candidates, given, resume)


@app.command()
def run(file: Annotated[Path, typer.Argument(help="A Cortex program.")]) -> None:
    """Run a Cortex program."""
    from opwright.cli import programs

    programs.run(file)


@app.command()
def repl() -> None:
    """Run Cortex statements as they are typed."""
    from opwright.cli import programs

    programs.repl()


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="A Cortex program (.ctx), or a JSON blueprint.")],
    size: Annotated[
        list[str] | None,
        typer.Option(help="A named length, as in batch=8. Others count as 32.", callback=as_text),
    ] = None,
    draw: Annotated[Picture | None, typer.Option(help="Print a picture's source instead.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Answer in JSON, for programs.")] = False,
) -> None:
    """Find the mistakes in a Cortex program or a blueprint, and print a blueprint's cost."""
    if draw and as_json:
        raise typer.BadParameter("Choose one of --draw and --json.")
    if file.suffix.lower() != ".ctx":
        blueprints.check(file, size or [], draw, as_json)
    elif size or draw:
        raise typer.BadParameter("--size and --draw are for blueprints.")
    else:
        from opwright.cli import programs

        programs.check(file, as_json)


def main() -> None:
    """Runs the command, and makes a mistake one line on standard error."""
    prepare_streams()
    try:
        app()
    except ow.Error as error:
        sys.exit(f"opwright: {error.message}")
    except (OSError, MemoryError, UnicodeEncodeError) as error:
        sys.exit(f"opwright: {error}")
