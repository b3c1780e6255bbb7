"""The files of a model, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opwright.errors import ArgumentError
from opwright.extras import extra

Source = str | os.PathLike[str]
LARGEST_TEXT = 256 << 20

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class _AbsentError(ArgumentError):
    """The source lacks one file, and may have others."""


def holds(source: Source, name: str) -> bool:
    try:
        file_in(source, name)
    except _AbsentError:
        return False
    return True


def file_in(source: Source, name: str) -> Path:
    if Path(name).anchor or ".." in Path(name).parts:
        raise ArgumentError(f"it names the file {name}, which is outside its folder.")
    if (folder := Path(source).expanduser()).is_dir():
        if not os.path.isfile(folder / name):
            raise _AbsentError(f"{source} holds no {name}.")
        return folder / name
    if not (isinstance(source, str) and _HUB_NAME.fullmatch(source)) or Path(source).exists():
        raise ArgumentError(f"{source} is not a folder.")
    hub = extra("huggingface_hub", "hub", f"There is no folder {source}, and a model from the hub")
    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:  # Its HTTP client's errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        kind = _AbsentError if isinstance(error, hub.errors.EntryNotFoundError) else ArgumentError
        raise kind(f"{source} is no folder, and the hub gave no {name}: {cause}") from None


def text_in(source: Source, name: str) -> str:
    text: str = _parsed(source, name, "UTF-8", lambda content: content.decode("utf-8-sig"))
    return text


def object_in(source: Source, name: str) -> dict[str, Any]:
    if not isinstance(facts := _parsed(source, name, "JSON", json.loads), dict):
        raise ArgumentError(f"its {name} is not a JSON object.")
    return facts


def _parsed(source: Source, name: str, form: str, parse: Callable[[bytes], Any]) -> Any:
    if (path := file_in(source, name)).stat().st_size > LARGEST_TEXT:
        raise ArgumentError(f"its {name} is larger than {LARGEST_TEXT >> 20} MiB.")
    try:
        return parse(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"its {name} is not {form}: {error}.") from None
