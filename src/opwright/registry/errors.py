"""What a registry refuses."""

from opwright.errors import Error, Origin, abridged


class RegistryError(Error, ValueError):
    """The base of a registry's refusals. By itself: a name, a range or a file that is no good."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__("\n".join(map(abridged, message.split("\n"))), origin)


class NotFoundError(RegistryError, LookupError):
    """No entry has that name, or none of its versions is in the range."""


class ValidationError(RegistryError):
    """A layer that fails a check, and so is not published."""


class DependencyError(RegistryError):
    """Dependencies that are missing, conflicting or circular."""


class ConflictError(RegistryError):
    """One version with two contents."""


class DamagedError(RegistryError):
    """An entry that is not as it was published."""


class RemoteError(RegistryError):
    """A git remote that cannot be read or written."""
