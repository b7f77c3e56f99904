"""Every stored format has a version, and one from a later release is left alone."""

from pathlib import Path

from agent.errors import UsageError
from agent.state.base import FORMAT_VERSION


def refuse_newer(version: object, path: Path) -> None:
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format_version {version}, and this Stayer reads up to {FORMAT_VERSION}. "
            "Upgrade Stayer. Nothing was changed."
        )
