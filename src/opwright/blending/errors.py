"""What blending refuses."""

from typing import Any

from opwright.errors import Error


class BlendError(Error, ValueError):
    """Sources, settings or data that cannot give a blend."""


class MismatchError(BlendError):
    """Sources whose weights cannot be laid over each other."""


class AccuracyError(BlendError):
    """A blend that loses more accuracy than is allowed. Its `report` has the figures."""

    report: Any
