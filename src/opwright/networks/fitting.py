"""The loops of `fit`: epochs over one set of data, and Reptile's rounds over several."""

import math
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from statistics import fmean
from typing import Any

import opwright as ow
from opwright import data, nn
from opwright.errors import ArgumentError, DTypeError, NonFiniteError
from opwright.networks.algorithm import MetaLearning
from opwright.networks.learner import Learner, snapshot
from opwright.networks.specs import is_float, is_sparse
from opwright.signals import uninterrupted
from opwright.train import Trainer

_USUAL_BATCH = 32


class Batcher:
    """Makes loaders. Floats that are not yet tensors take the network's dtype."""

    def __init__(self, dtype: Any, batch_size: int | None, shuffle: bool, is_graph: bool) -> None:
        if is_graph and batch_size is not None:
            raise ArgumentError("A graph trains whole, so it takes no batch_size.")
        self._dtype, self._shuffle, self._is_graph = dtype, shuffle, is_graph
        self._size, self._has_cut = batch_size, False

    def loader(self, what: str, given: Any, *, trains: bool = True) -> data.DataLoader:
        if isinstance(given, data.DataLoader):
            if trains and given.shuffle and not self._shuffle:
                raise ArgumentError(f"shuffle=False cannot apply, as the {what} shuffles itself.")
            return given
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise DTypeError(f"The {what} must be a pair (inputs, targets), or a DataLoader.")
        inputs, targets = given
        if targets is None:
            raise ArgumentError(f"The {what} has no targets.")
        arrays = [
            *map(self._tensor, (*(inputs if isinstance(inputs, tuple) else [inputs]), targets))
        ]
        if self._is_graph or any(map(is_sparse, arrays)):
            return data.DataLoader([arrays], collate_fn=itemgetter(0))
        self._has_cut, size = True, self._size or _USUAL_BATCH
        return data.DataLoader(data.TensorDataset(*arrays), size, self._shuffle and trains)

    def check_size(self, loaders: Iterable[data.DataLoader]) -> None:
        """Call it once all loaders are made."""
        if self._size and not self._has_cut and any(x.batch_size != self._size for x in loaders):
            raise ArgumentError(
                "batch_size cannot apply: a DataLoader has its own, and sparse inputs train whole."
            )

    def _tensor(self, x: Any) -> Any:
        if is_sparse(x) or isinstance(x, ow.Tensor):
            return x if is_sparse(x) else x.detach()
        made = ow.tensor(x)
        return ow.tensor(x, self._dtype) if is_float(made) else made


def plain_epochs(trainer: Trainer, loader: data.DataLoader) -> Iterator[dict[str, Any]]:
    while True:
        yield {"loss": trainer._epoch(loader)}


def reptile_rounds(
    trainer: Trainer, learner: Learner, domains: Mapping[str, data.DataLoader], meta: MetaLearning
) -> Iterator[dict[str, Any]]:
    """In a round, each domain in turn adapts the weights, which then go part of the way back."""
    places = {domain: loader.state_dict() for domain, loader in domains.items()}
    while True:
        losses = {}
        for domain, loader in domains.items():
            start = snapshot(trainer.model)
            learner.forget_moments()
            # A Trainer skips the rest of an epoch, so a round would always see the first batches.
            loader.load_state_dict(place := places[domain])
            steps = trainer.fit(loader, steps=meta.inner_steps, progress=False)
            passes, batches = divmod(place["batches"] + meta.inner_steps, len(loader))
            place.update(epoch=place["epoch"] + passes, batches=batches)
            _keep_share(trainer.model, start, meta.outer_rate)
            losses[domain] = steps[-1]["loss"]
        learner.forget_moments()
        yield {"loss": fmean(losses.values()), "domains": losses}


@ow.no_grad()
@uninterrupted()
def _keep_share(model: nn.Module, start: Mapping[str, ow.Tensor], share: float) -> None:
    for name, weight in model.named_parameters():
        weight.copy_(_between(start[name], weight, share))


@ow.primitive
def _between(start: Any, end: Any, share: float) -> Any:
    return start + share * (end - start)


def _undone_if_it_diverges(
    epochs: Iterator[dict[str, Any]], number: int, learner: Learner, start: Mapping[str, ow.Tensor]
) -> dict[str, Any]:
    try:
        return next(epochs)
    except NonFiniteError:
        learner.network.load_state_dict(start)
        learner.forget_moments()
        raise NonFiniteError(
            f"The loss or a weight stopped being finite in epoch {number}, which was undone. Lower "
            "the learning rate, or check the data."
        ) from None


def _validation_loss(trainer: Trainer, loader: data.DataLoader) -> float:
    if not math.isfinite(loss := trainer.evaluate(loader)["loss"]):
        raise NonFiniteError(f"The validation loss is {loss}. Check the validation data.")
    return loss


def run_epochs(
    epochs: Iterator[dict[str, Any]],
    count: int,
    trainer: Trainer,
    learner: Learner,
    validation: data.DataLoader | None,
    is_one_step: bool,
) -> list[dict[str, Any]]:
    history, modes = [], [(x, x.training) for x in trainer.model.modules()]
    learner.restart_stopping()
    trainer.model.train()
    try:
        for number in range(1, count + 1):
            record = {"epoch": number, "learning_rates": learner.status()["learning_rates"]}
            start = snapshot(learner.network)
            record |= _undone_if_it_diverges(epochs, number, learner, start)
            if validation is not None:
                record["validation_loss"] = _validation_loss(trainer, validation)
                learner.observe(record["validation_loss"])
            else:  # A step's loss is that of the weights before it.
                learner.observe(record["loss"], start if is_one_step else None)
            history.append(record | {"stopped": learner.status()["stopped"]})
            if learner.has_stopped:
                break
    finally:
        learner.restart_stopping()
        for module, mode in modes:
            module.training = mode
    return history
