"""Names, versions and ranges, and the folders that stand for them."""

import re
import reprlib
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from opwright.registry.errors import RegistryError

LONGEST = 64
LAYERS = "layers"
"""The folder that holds the entries, in a registry, a remote and an export alike."""
_ENCODED = "+"
_PLAIN = re.compile(r"[a-z0-9]([a-z0-9_.-]*[a-z0-9_-])?")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\..*)?")

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100
shown = _short.repr


def folded(text: str) -> str:
    """The same for texts that differ only in case or in Unicode form."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def name_of(text: object, what: str = "name") -> str:
    """The one spelling of a domain, a name or a capability."""
    name = folded(text).strip(" ") if isinstance(text, str) else ""
    allowed = all(x in "_-. " or unicodedata.category(x)[0] in "LNM" for x in name)
    if not (allowed and name[:1].isalnum()):
        raise RegistryError(
            f"{shown(text)} cannot be a {what}. Start with a letter or a digit, and go on with "
            "letters, digits, spaces, '_', '-' and '.'."
        )
    if len(name) > LONGEST or len(_folder_of(name)) > 2 * LONGEST:
        raise RegistryError(f"The {what} {shown(text)} is too long. The most is {LONGEST} letters.")
    return name


def _folder_of(name: str) -> str:
    """Lower-case ASCII, which no file system changes or keeps for itself."""
    if _PLAIN.fullmatch(name) and not _WINDOWS_DEVICE.fullmatch(name):
        return name
    return _ENCODED + name.encode("punycode").decode()


def _name_in(folder: str) -> str:
    return name_of(folder[1:].encode().decode("punycode") if folder[:1] == _ENCODED else folder)


def version_of(text: object) -> Version:
    """With three numbers, so that equal versions are spelled alike."""
    try:
        version = Version(text) if isinstance(text, str) and len(text) <= LONGEST else None
    except ValueError:
        version = None
    # Semantic versioning puts 1.0.0-1 before 1.0.0, and `packaging` puts it after.
    if not version or version.epoch or version.local or version.is_postrelease:
        raise RegistryError(f"{shown(text)} is not a version. Write '1.2.0' or '1.2.0-rc.1'.")
    if len(version.release) > 3:
        raise RegistryError(f"The version {shown(text)} has more than three numbers.")
    stage = str(version).removeprefix(version.base_version)
    return Version(f"{version.major}.{version.minor}.{version.micro}{stage}")


class LayerId(NamedTuple):
    domain: str
    name: str

    def __str__(self) -> str:
        return f"{self.domain}:{self.name}"

    @property
    def path(self) -> str:
        return f"{LAYERS}/{_folder_of(self.domain)}/{_folder_of(self.name)}"


class EntryId(NamedTuple):
    layer: LayerId
    version: Version

    def __str__(self) -> str:
        return f"{self.layer}:{self.version}"

    @property
    def path(self) -> str:
        return f"{self.layer.path}/{self.version}"


def entry_at(path: str) -> EntryId | None:
    """The entry whose `path` is exactly this, so nothing else that a stranger wrote is opened."""
    try:
        _, domain, name, version = path.split("/")
        found = EntryId(LayerId(_name_in(domain), _name_in(name)), version_of(version))
    except (ValueError, IndexError):
        return None
    return found if found.path == path else None


@dataclass(frozen=True)
class Requirement:
    layer: LayerId
    range: SpecifierSet

    def __str__(self) -> str:
        return f"{self.layer}{self.range}"

    def allows(self, version: Version) -> bool:
        return self.range.contains(version, prereleases=True)


def requirement_of(text: object, version: object = None) -> Requirement:
    """From `domain:name`, `domain:name:1.2.0` or `domain:name>=1.2,<2`."""
    parts = isinstance(text, str) and re.fullmatch(r"([^:]*):([^:<>=!~^]*):?(.*)", text, re.DOTALL)
    if not parts:
        raise RegistryError(
            f"{shown(text)} does not name a layer. Write domain:name, domain:name:1.2.0 or "
            "domain:name>=1.2,<2."
        )
    layer = LayerId(name_of(parts[1], "domain"), name_of(parts[2]))
    if version is not None and parts[3]:
        raise RegistryError(f"{shown(text)} has a version, so it cannot also be {shown(version)}.")
    return Requirement(layer, _range_of(parts[3] if version is None else version))


def _range_of(given: object) -> SpecifierSet:
    if not isinstance(given, str):
        raise RegistryError(f"Give the version {shown(given)} as text, since 1.10 is not 1.1.")
    text = given.strip()
    if text in ("", "*", "latest"):
        return SpecifierSet()
    if text[0].isalnum():
        text = f"=={text if text.endswith('.*') else version_of(text)}"
    try:
        found = SpecifierSet(text)
        for clause in found:
            version_of(clause.version.removesuffix(".*"))
    except ValueError:
        raise RegistryError(
            f"{shown(given)} is not a range of versions. Write '>=1.2,<2', '~=1.2' or '1.*'."
        ) from None
    return found


def exactly(entry: EntryId) -> Requirement:
    return Requirement(entry.layer, SpecifierSet(f"=={entry.version}"))
