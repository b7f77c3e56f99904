"""Whether an edit would break a file that a program must be able to parse."""

import json
import tomllib
from collections.abc import Callable
from pathlib import Path

_PARSERS: dict[str, Callable[[str], object]] = {".json": json.loads, ".toml": tomllib.loads}


def new_fault(file: Path, before: str, after: str) -> str:
    """Empty if the file did not parse before either."""
    parse = _PARSERS.get(file.suffix.lower())
    return _fault(parse, after) if parse and not _fault(parse, before) else ""


def _fault(parse: Callable[[str], object], text: str) -> str:
    try:
        parse(text)
    except (ValueError, RecursionError) as error:
        return str(error)
    return ""
