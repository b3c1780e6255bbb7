"""The point between two drafts of one shape: weights, ways to learn and metadata."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opwright.blending.drafts import Array, Config, Draft
from opwright.networks.specs import is_float

_LEVELS = ("general", "audited", "regulated")
_VERSION = "1.0.0"
_PART_OF_A_NAME = 28  # Two of these and what joins them fit in a registry's 64 characters.
_LONGEST_TEXT = 256


def merged(a: Draft, b: Draft, weight: float) -> Draft:
    """Whatever cannot be interpolated comes from the nearer source, and from a at a tie."""
    optimizers = [x.config.get("global_optimizer") for x in (a, b)]
    layers = [_layer(x, y, weight, optimizers) for x, y in zip(a.layers, b.layers, strict=True)]
    config = (
        _network(a.config, b.config, weight) | {"layers": layers} if a.is_network else layers[0]
    )
    return Draft(config, between(a.tensors, b.tensors, weight))


def between(a: dict[str, Array], b: dict[str, Array], weight: float) -> dict[str, Array]:
    return {
        name: np.asarray(
            _linear(x, b[name], weight)
            if is_float(x) and 0 < weight < 1
            else _nearer(x, b[name], weight)
        )
        for name, x in a.items()
    }


def authors_of(neurons: Iterable[Config]) -> str:
    names = (name for x in neurons for name in x["author"].split(", ") if name)
    return ", ".join(dict.fromkeys(names))[:_LONGEST_TEXT]


def _nearer(a: Any, b: Any, weight: float) -> Any:
    return a if weight <= 0.5 else b


def _linear(a: Any, b: Any, weight: float) -> Any:
    return a if np.array_equal(a, b) else (1 - weight) * a + weight * b


def _rate(a: float | None, b: float | None, weight: float) -> Any:
    if a is None or b is None or a == b:
        return _nearer(a, b, weight)
    return a ** (1 - weight) * b**weight


def _options(a: Config, b: Config, weight: float) -> Config:
    """Numbers are interpolated only if the rest agrees, as some options exclude others."""
    try:
        return {key: _option(a[key], b[key], weight) for key in a | b}
    except (KeyError, ValueError):
        return dict(_nearer(a, b, weight))


def _option(a: Any, b: Any, weight: float) -> Any:
    if a == b:
        return a
    if isinstance(a, list) and isinstance(b, list):
        return [_option(x, y, weight) for x, y in zip(a, b, strict=True)]
    if not {type(a), type(b)} <= {int, float}:
        raise ValueError
    found = _linear(a, b, weight)
    return round(found) if type(a) is type(b) is int else found


def _network(a: Config, b: Config, weight: float) -> Config:
    found = dict(_nearer(a, b, weight))
    if a["global_optimizer"] == b["global_optimizer"]:
        found["optimizer_options"] = _options(
            a["optimizer_options"], b["optimizer_options"], weight
        )
    if a["meta_learning"] and b["meta_learning"]:
        found["meta_learning"] = _options(a["meta_learning"], b["meta_learning"], weight)
    return found | {
        "input_specs": found["input_specs"] or a["input_specs"] or b["input_specs"],
        "validation_required": a["validation_required"] or b["validation_required"],
        "compliance_level": max(a["compliance_level"], b["compliance_level"], key=_LEVELS.index),
    }


def _domain(a: str, b: str) -> str:
    return a if a.casefold() == b.casefold() else f"{a[:_PART_OF_A_NAME]}_to_{b[:_PART_OF_A_NAME]}"


def _layer(a: Config, b: Config, weight: float, optimizers: list[Any]) -> Config:
    pairs = list(zip(a["neurons"], b["neurons"], strict=True))
    neurons = [
        x
        | {"domain": _domain(x["domain"], y["domain"]), "version": _VERSION}
        | {"author": authors_of([x, y])}
        for x, y in pairs
    ]
    domains = [(x["domain"], y["domain"]) for x, y in pairs]
    algorithms = a["learning_algorithm"], b["learning_algorithm"]
    names = dict.fromkeys(x["name"][:_PART_OF_A_NAME] for x in (a, b))
    return a | {
        "neurons": neurons,
        "learning_algorithm": _algorithm(*algorithms, weight, optimizers, domains),
        "name": "-".join([*names, "blend"]),
        "domain": _domain(a["domain"], b["domain"]),
        "version": _VERSION,
        **{key: list(dict.fromkeys(a[key] + b[key])) for key in ("capabilities", "dependencies")},
    }


def _algorithm(
    a: Config, b: Config, weight: float, optimizers: list[Any], domains: list[tuple[str, str]]
) -> Config:
    found = dict(_nearer(a, b, weight))
    # A rate means something else to another optimizer, so only the same one's are interpolated.
    is_same = (a["optimizer"] or optimizers[0]) == (b["optimizer"] or optimizers[1])

    def amounts(x: Config, y: Config) -> Config:
        rate = (_rate if is_same else _nearer)(x["learning_rate"], y["learning_rate"], weight)
        return {"learning_rate": rate} | {k: _linear(x[k], y[k], weight) for k in ("l1", "l2")}

    found |= amounts(a, b) | {"dropout": _linear(a["dropout"], b["dropout"], weight)}
    if is_same and a["optimizer"] and b["optimizer"]:
        found["optimizer_options"] = _options(
            a["optimizer_options"], b["optimizer_options"], weight
        )
    has_like_rates = is_same and bool(a["learning_rate"]) == bool(b["learning_rate"])
    if has_like_rates and a["scheduler"] == b["scheduler"]:
        found["scheduler_options"] = _options(
            a["scheduler_options"], b["scheduler_options"], weight
        )
    if found["learning_rate"] == 0:  # A schedule cannot keep such a rate above a floor.
        options = found["scheduler_options"].items()
        found["scheduler_options"] = {k: x for k, x in options if k not in ("eta_min", "min_lr")}
    if a["patience"] and b["patience"]:
        found |= {key: _option(a[key], b[key], weight) for key in ("patience", "min_delta")}
    found["domain_config"] = {}
    for x, y in domains:
        own = amounts(a | a["domain_config"].get(x, {}), b | b["domain_config"].get(y, {}))
        if overrides := {k: v for k, v in own.items() if v is not None and v != found[k]}:
            found["domain_config"][_domain(x, y)] = overrides
    return found
