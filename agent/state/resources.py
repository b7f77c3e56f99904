"""What a command asks of a batch scheduler."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, PositiveInt

from agent.state.base import Frozen
from agent.state.durations import Duration


def _one_word(text: str) -> str:
    # PSI/J writes these into a script, and its quoting breaks on anything else.
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        raise ValueError(f"{text[:40]!r} may hold only letters, digits and _@%+=:,./-")
    return text


def _in_bytes(given: object) -> object:
    if given is None or (isinstance(given, int) and given >= 1024**2):  # bytes, as it is stored
        return given
    text = str(given).strip()
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) *([MGT])I?B?", text.upper())):
        raise ValueError(f"{text[:40]!r} is not a size with a unit, such as 500M or 4G")
    return max(int(float(size[1]) * 1024 ** ("MGT".index(size[2]) + 2)), 1024**2)


Word = Annotated[str, AfterValidator(_one_word)]


@dataclass(frozen=True, kw_only=True, slots=True)
class Resources(Frozen):
    queue: Word | None = None
    account: Word | None = None
    nodes: PositiveInt | None = None
    cpus: PositiveInt | None = None  # on each node
    gpus: PositiveInt | None = None
    memory: Annotated[PositiveInt, BeforeValidator(_in_bytes)] | None = None
    time: Duration | None = None
    options: dict[Word, Word] | None = None  # the scheduler's own
