"""Early stopping."""

import math
from dataclasses import dataclass
from typing import Any

from opwright import nn


@dataclass
class Best:
    """The lowest validation loss so far, and the weights that gave it."""

    loss: float = math.inf
    step: int = 0
    checks_since: int = 0
    weights: dict[str, Any] | None = None

    def compare(self, loss: float, step: int, model: nn.Module) -> None:
        if loss < self.loss:
            self.loss, self.step, self.checks_since = loss, step, 0
            self.weights = {name: x.clone() for name, x in model.state_dict().items()}
        else:
            self.checks_since += 1
