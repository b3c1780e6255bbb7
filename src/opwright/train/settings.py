"""Telling the settings that a user has changed from the state that a checkpoint restores.

A checkpoint keeps the optimizer's and the schedule's settings as the user gave them, beside what
training has made of them. On resuming, a setting that is now given otherwise wins.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import opwright as ow
from opwright import optim
from opwright.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Values = dict[tuple[int | str, str], Any]
"""By the number of a parameter group, or "scheduler", and then by name."""

_PROGRESS = ("last_epoch", "_last_lr", "best", "num_bad_epochs", "cooldown_counter")
_earlier: WeakKeyDictionary[optim.Optimizer, tuple[Values, Values]] = WeakKeyDictionary()
"""For an optimizer that has been in a run: what was given, and what that run left."""


class Settings:
    def __init__(self, optimizer: optim.Optimizer, scheduler: LRScheduler | None) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        given, left = _earlier.get(optimizer, ({}, {}))
        self.given = {
            key: given[key] if key in given and _same(x, left.get(key)) else x
            for key, x in self._present().items()
        }

    def remember(self) -> None:
        """Call it when a run ends, so that what training changed is not taken for the user's."""
        _earlier[self._optimizer] = self.given, self._present()

    def _present(self) -> Values:
        schedule = self._scheduler.state_dict() if self._scheduler else None
        return _values(self._optimizer.param_groups, schedule)

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Loads the optimizer and the schedule from a checkpoint, but for what was changed."""
        scheduler, groups = self._scheduler, [dict(x) for x in saved["optimizer"]["param_groups"]]
        before = saved.get("settings") or _unscheduled(groups, saved.get("scheduler"))
        changed = {k: x for k, x in self.given.items() if not _same(x, before.get(k, x))}
        schedule = dict(saved.get("scheduler", {}))
        for (owner, name), value in changed.items():
            (groups[owner] if isinstance(owner, int) else schedule)[name] = value
            if name == "initial_lr" and isinstance(owner, int):
                groups[owner]["lr"] = self.given[owner, "lr"]
        rates = scheduler.get_last_lr() if scheduler else []
        self._optimizer.load_state_dict(saved["optimizer"] | {"param_groups": groups})
        if scheduler is None:
            return
        is_new = any(owner == "scheduler" or name == "lr" for owner, name in changed)
        if is_new and scheduler.last_epoch == 0 and not isinstance(scheduler, ReduceLROnPlateau):
            # Most schedules scale the rate that they find, so the new one runs from its start.
            scheduler._set(rates)
            for _ in range(schedule["last_epoch"]):
                scheduler.step()
        else:
            own = {"_schedulers": saved["scheduler"].get("_schedulers")}
            scheduler.load_state_dict(schedule | own | {"_last_lr": [x["lr"] for x in groups]})


def _values(groups: list[Any], schedule: Mapping[str, Any] | None) -> Values:
    values: Values = {("scheduler", k): x for k, x in _without_progress(schedule or {}).items()}
    for n, group in enumerate(groups):
        values |= {(n, name): x for name, x in group.items() if name != "params"}
    return {key: _copied(x) for key, x in values.items()}


def _unscheduled(groups: list[Any], schedule: Mapping[str, Any] | None) -> Values:
    """For a checkpoint without `settings`. Under a schedule, only `initial_lr` is the user's."""
    return {k: x for k, x in _values(groups, schedule).items() if not (schedule and k[1] == "lr")}


def _without_progress(schedule: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: list(map(_without_progress, x)) if name == "_schedulers" else x
        for name, x in schedule.items()
        if name not in _PROGRESS
    }


def _copied(value: Any) -> Any:
    """Training may change a tensor or a list in place."""
    if isinstance(value, dict):
        return {key: _copied(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.detach().clone() if isinstance(value, ow.Tensor) else value


def _same(a: Any, b: Any) -> bool:
    a, b = (x.tolist() if hasattr(x, "tolist") else x for x in (a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b or (a != a and b != b))
