"""`opwright registry`."""

from __future__ import annotations

import json
import os
import re
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

import opwright as ow
from opwright import blueprint
from opwright.cli.encoding import as_text
from opwright.errors import ArgumentError
from opwright.files import replacing

if TYPE_CHECKING:
    from opwright.registry import Entry, LayerRegistry

app = typer.Typer(
    help="Publish, find and share layers.", no_args_is_help=True, pretty_exceptions_enable=False
)
_NAME = "domain:name, domain:name:1.2.0 or 'domain:name>=1.2,<2'."
Name = Annotated[str, typer.Argument(help=_NAME, callback=as_text)]
Names = Annotated[
    list[str] | None,
    typer.Argument(help="With their dependencies. Default: all.", callback=as_text),
]
Remote = Annotated[str, typer.Argument(help="A git remote's URL or folder.")]
Branch = Annotated[str, typer.Option(help="The remote's branch.")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait while no data moves.")]
Folder = Annotated[
    Path | None,
    typer.Option("--registry", help="Default: $OPWRIGHT_REGISTRY, or your data directory."),
]
Checks = Annotated[
    list[str] | None,
    typer.Option("--check", help="Also: gradients, deterministic, documented or input_specs."),
]
Json = Annotated[bool, typer.Option("--json", help="Answer in JSON, for programs.")]
Several = Annotated[list[str] | None, typer.Option(help="Give it once for each.", callback=as_text)]
Text = Annotated[str, typer.Option(callback=as_text)]
Filter = Annotated[str | None, typer.Option(callback=as_text)]


def _opened(folder: Path | None) -> LayerRegistry:
    from opwright.registry import LayerRegistry  # Here, to keep the other commands quick.

    return LayerRegistry(folder)


@app.command()
def register(
    file: Annotated[Path, typer.Argument(help="A blueprint (.json), or a saved network.")],
    name: Annotated[str, typer.Argument(help="domain:name:version", callback=as_text)],
    weights: Annotated[
        Path | None, typer.Option(help="A blueprint's weights, as safetensors.")
    ] = None,
    example: Annotated[
        Path | None, typer.Option(help="An array for each input by name, as safetensors.")
    ] = None,
    author: Text = "",
    description: Text = "",
    license: Text = "",
    documentation: Annotated[Path | None, typer.Option(help="A UTF-8 text file.")] = None,
    capability: Several = None,
    dependency: Several = None,
    check: Checks = None,
    folder: Folder = None,
) -> None:
    """Validate a layer and publish it."""
    from opwright import networks

    if len(parts := name.split(":")) != 3:
        raise ArgumentError(f"Name it as in vision:edges:1.0.0, and not {name!r}.")
    said = dict(zip(("domain", "name", "version"), parts, strict=True))
    entry = _opened(folder).register_layer(
        blueprint.load(file) if file.suffix.lower() == ".json" else networks.load(file),
        said | ({"author": author} if author else {}),
        weights=weights,
        example=ow.load(example) if example else None,
        checks=check or (),
        description=description,
        license=license,
        documentation=_text_of(documentation) if documentation else "",
        capabilities=capability or (),
        dependencies=dependency or (),
    )
    print(entry.id)


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not UTF-8 text. Save it as that.") from None


@app.command()
def validate(name: Name, check: Checks = None, folder: Folder = None) -> None:
    """Run an entry's checks here, and record its status."""
    registry = _opened(folder)
    entry = registry.show(name)
    if not (result := registry.validate_layer(entry, checks=check or ())):
        raise ArgumentError("\n  ".join((f"{entry} fails validation.", *result.errors)))
    print(f"{entry} passes {', '.join(result.checks)}")


@app.command()
def search(
    words: Annotated[
        list[str] | None, typer.Argument(help="Each must be in the metadata.", callback=as_text)
    ] = None,
    domain: Filter = None,
    capability: Filter = None,
    all_versions: Annotated[bool, typer.Option("--all-versions")] = False,
    as_json: Json = False,
    folder: Folder = None,
) -> None:
    """List the entries that fit."""
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always", UserWarning)
        found = _opened(folder).search(
            " ".join(words or ()), domain=domain, capability=capability, all_versions=all_versions
        )
    for warning in skipped:
        print(f"opwright: {_printable(warning.message)}", file=sys.stderr)
    if as_json:
        _print_json(list(map(asdict, found)))
        return
    width = max((len(x.id) for x in found), default=0)
    for x in found:
        summary = " ".join(x.metadata.description.split())
        print(_printable(f"{x.id:{width}}  {x.status:9}  {summary}".rstrip()))


@app.command()
def show(name: Name, as_json: Json = False, folder: Folder = None) -> None:
    """Print an entry's metadata and status."""
    entry = _opened(folder).show(name)
    if as_json:
        _print_json(asdict(entry))
    else:
        print(_printable(_described(entry)))


def _described(entry: Entry) -> str:
    facts = asdict(entry)
    said = msgspec.structs.asdict(facts.pop("metadata"))
    documentation = said.pop("documentation").strip()
    lines = [
        f"{key:13} {', '.join(x) if isinstance(x, tuple) else x}"
        for key, x in ({"id": entry.id} | said | facts).items()
        if x not in ("", ())
    ]
    return "\n".join(lines + ["", documentation] * bool(documentation))


@app.command("import")
def import_(
    name: Annotated[str, typer.Argument(help=f"An export's file, or {_NAME}")],
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the layer's blueprint and weights.")
    ] = None,
    folder: Folder = None,
) -> None:
    """Add an export to the registry, or take a layer out of it and print its graph."""
    registry = _opened(folder)
    if os.path.isfile(name) or name.lower().endswith(".zip"):
        if out:
            raise ArgumentError("--out goes with a layer's name, and not with an export.")
        _print_moved(registry.import_archive(name))
        return
    entry = registry.show(as_text(name))
    module = registry.import_layer(entry, as_blueprint=True)
    source = entry.folder / "blueprint.json"
    if out:
        out = out.expanduser()
        targets = out / source.name, out / "weights.safetensors"
        for taken in filter(os.path.lexists, targets):
            raise ArgumentError(f"{taken} exists. Give --out another folder.")
        out.mkdir(parents=True, exist_ok=True)
        ow.save(module.state_dict(), targets[1])
        with replacing(targets[0]) as draft:
            draft.write_bytes(source.read_bytes())
    print(f"{entry}\n{blueprint.load(source)}")


@app.command()
def resolve(
    names: Annotated[list[str], typer.Argument(help=_NAME, callback=as_text)], folder: Folder = None
) -> None:
    """List the versions that these layers need, each after its dependencies."""
    print(*_opened(folder).resolve(*names), sep="\n")


@app.command()
def export(
    name: Name, file: Annotated[Path, typer.Argument(help="A zip file.")], folder: Folder = None
) -> None:
    """Write a layer and its dependencies as one file."""
    _print_moved(_opened(folder).export(name, file))


@app.command()
def push(
    remote: Remote,
    names: Names = None,
    branch: Branch = "main",
    timeout: Timeout = 30,
    folder: Folder = None,
) -> None:
    """Send the entries that a git remote lacks."""
    _print_moved(_opened(folder).push(remote, *names or (), branch=branch, timeout=timeout))


@app.command()
def pull(
    remote: Remote,
    names: Names = None,
    branch: Branch = "main",
    timeout: Timeout = 30,
    folder: Folder = None,
) -> None:
    """Fetch the entries of a git remote that are not here."""
    _print_moved(_opened(folder).pull(remote, *names or (), branch=branch, timeout=timeout))


def _print_moved(entries: list[str]) -> None:
    print("\n".join(entries) or "Nothing is new.", file=sys.stdout if entries else sys.stderr)


def _print_json(data: Any) -> None:
    print(json.dumps(msgspec.to_builtins(data, enc_hook=os.fspath)))


def _printable(text: object) -> str:
    """What a stranger wrote must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", str(text).replace("\r\n", "\n"))
