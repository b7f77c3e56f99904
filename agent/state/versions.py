"""Every stored format has a version, and one from a later release is left alone."""

import re
from pathlib import Path

from agent.errors import UsageError
from agent.state.base import FORMAT_VERSION

_STATED = re.compile(rb'"format_version":\s*(\d{1,9})')


def stated_version(data: bytes) -> int | None:
    """Read the version without parsing the rest, which a later format may write in any way."""
    found = _STATED.search(data, endpos=100)
    return int(found[1]) if found else None


def refuse_newer(version: object, path: Path) -> None:
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format_version {version}, and this Stayer reads up to {FORMAT_VERSION}. "
            "Upgrade Stayer. Nothing was changed."
        )
