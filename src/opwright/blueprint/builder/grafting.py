"""Adding a blueprint to a model that is already training."""

import functools
from collections.abc import Iterator
from typing import Any

import opwright as ow
from opwright import nn
from opwright.blueprint.builder.bypasses import Watch, bypassed
from opwright.blueprint.builder.model import Model
from opwright.blueprint.errors import BlueprintError, refusal, shown, suggestion
from opwright.errors import DTypeError, ShapeError
from opwright.extras import extra
from opwright.frontend.tensor.tensor import Array
from opwright.ir import dtypes
from opwright.runtime.array_libraries import library_of


class _Blend(nn.Module):
    def __init__(self, seed: nn.Module) -> None:
        self.seed = seed
        self.register_buffer("alpha", ow.zeros(()))

    def forward(self, x: Array) -> Array:
        # At 0, not even a NaN of the seed's may reach the host, forwards or backwards.
        is_off = self.alpha == 0
        grown = self.seed(ow.where(is_off, ow.stop_gradient(x), x))
        if grown.shape != x.shape:
            raise ShapeError(f"A graft must keep the shape {x.shape}, but gives {grown.shape}.")
        return ow.where(is_off, x, (1 - self.alpha) * x + self.alpha * grown).astype(x.dtype)


class _Site:
    """Stands in a layer's place, in either library. Its other attributes are the layer's."""

    def __init__(self, layer: Any, graft: Any, watch: Watch) -> None:
        super().__init__()
        self.layer, self.graft, self._watch = layer, graft, watch

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name.startswith("__") or name in ("layer", "graft", "_watch"):
                raise
            found = getattr(self.layer, name)
            if callable(found) or hasattr(found, "dtype"):
                self._watch.use()
            return found

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._watch.call()
        result = self.layer(*args, **kwargs)
        if isinstance(result, tuple) and result and library_of(result[0]):
            return self._blended(result[0]), *result[1:]
        return self._blended(result)

    def _blended(self, y: Any) -> Any:
        if getattr(y, "is_nested", False):  # PyTorch's encoder drops the padding in inference.
            rows = [self.graft(row[None])[0] for row in y.unbind()]
            return extra("torch", "torch", "This host").nested.as_nested_tensor(rows)
        return self.graft(y)


@functools.cache
def _site_class(base: type) -> type:
    return type("Grafted", (_Site, base), {})


class Graft:
    """The handle that `graft` gives."""

    def __init__(self, parent: Any, name: str, site: Any) -> None:
        self._parent, self._name, self._site = parent, name, site

    @property
    def alpha(self) -> float:
        """The blueprint's share of the result. Changing it compiles nothing."""
        return float(self._site.graft.alpha)

    @alpha.setter
    def alpha(self, value: float) -> None:
        alpha = self._site.graft.alpha
        alpha.fill_(ow.tensor(value, alpha.dtype) if isinstance(alpha, ow.Tensor) else float(value))

    def parameters(self) -> Iterator[Any]:
        """The new ones alone, for an optimizer."""
        yield from self._site.graft.parameters()

    def remove(self) -> None:
        """Puts the layer back as it was before the graft."""
        if getattr(self._parent, self._name) is not self._site:
            raise BlueprintError("wiring", self._name, "Remove a graft once, and later ones first.")
        setattr(self._parent, self._name, self._site.layer)
        self._site._watch.remove()


def graft(host: Any, after: str, blueprint: Model, /, **sizes: int) -> Graft:
    """The output y of the layer named `after` becomes (1 - alpha) y + alpha blueprint(y).

    `host` is one of our modules or PyTorch's. `alpha` starts at 0.
    """
    is_ours = isinstance(host, nn.Module)
    base = nn.Module if is_ours else extra("torch", "torch", "This host").nn.Module
    if not isinstance(host, base) or not isinstance(blueprint, Model):
        raise DTypeError(
            "graft takes a module, the name of a layer in it, and a blueprint's Model."
        )
    layers = dict(host.named_modules())
    if not after or after not in layers:
        message = f"The model has no layer {shown(after)}.{suggestion(str(after), [*layers])}"
        raise BlueprintError("dangling", after, message)
    _check_keeps_shape(blueprint, sizes)

    if type(layers[after]).forward is base.forward:
        raise BlueprintError("wiring", after, f"{after!r} only holds layers. Name one of them.")
    path, _, name = after.rpartition(".")
    if not is_ours and _is_pytorchs_attention(layers[path]):
        raise bypassed(after, "Name the attention itself, whose output is this layer's.")

    blend: Any = _Blend(blueprint.build(**sizes)).train(layers[after].training)
    blend = blend if is_ours else blend.to_torch()
    weights = (*layers[after].parameters(), *host.parameters())
    if floats := [x for x in weights if dtypes.kind(library_of(x).describe(x)[1]) == "f"]:  # type: ignore[union-attr]
        blend.to(floats[0].device, floats[0].dtype)
    above = [x for key, x in layers.items() if not key or after.startswith(f"{key}.")]
    model = next((x for x in above if type(x).forward is not base.forward), host)
    site = _site_class(base)(layers[after], blend, Watch(after, model, layers[after]))
    if not is_ours:
        # PyTorch's transformer layers skip their children in inference, unless one has a hook.
        site.register_forward_hook(lambda *_: None)
    site.training = layers[after].training
    setattr(layers[path], name, site)
    return Graft(layers[path], name, site)


def _is_pytorchs_attention(module: Any) -> bool:
    attention = extra("torch", "torch", "This host").nn.MultiheadAttention
    return type(module).forward is attention.forward


def _check_keeps_shape(blueprint: Model, sizes: dict[str, int]) -> None:
    solution = blueprint._solution(sizes)
    ends = [*solution.flow.having("data"), *solution.flow.outputs.values()]
    if len(solution.flow.outputs) != 1 or len(ends) != 2:
        raise BlueprintError("arity", None, "A graft must have one input and one output.")
    if solution.text(ends[0]) != solution.text(ends[1]):
        given, made = map(solution.text, ends)
        raise refusal("shape", None, f"A graft must give what it takes, {given}, and not {made}.")
