"""Learning-rate schedules."""

from collections.abc import Callable

from opwright.errors import TraceError
from opwright.frontend.context import current
from opwright.optim.optimizer import Optimizer

__all__ = ["LambdaLR"]


class LambdaLR:
    """Sets each group's rate to its first rate times `lr_lambda(number of steps so far)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self.optimizer, self._factor, self.last_epoch = optimizer, lr_lambda, -1
        self.step()

    def step(self) -> None:
        if current.trace:
            raise TraceError("A schedule counts its steps in Python. Step it outside ow.jit.")
        self.last_epoch += 1
        for group in self.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * self._factor(
                self.last_epoch
            )

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]
