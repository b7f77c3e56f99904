"""The journal's lines. Each is a JSON object that ends in a checksum chained to the one before."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agent.state.base import Frozen
from agent.state.events import Event, Journaled

NO_SUM = "00000000"
_ENDING = len(b',"sum":"00000000"}\n')


class Position(NamedTuple):
    """The end of a record."""

    segment: int
    offset: int
    seq: int
    sum: str


ORIGIN = Position(0, 0, 0, NO_SUM)


@dataclass(frozen=True, kw_only=True, slots=True)
class _Record(Frozen):
    seq: int
    events: list[Journaled]
    sum: str


def add_sum(json_object: bytes, previous: str = NO_SUM) -> bytes:
    body = json_object[:-1]
    return b'%b,"sum":"%08x"}\n' % (body, zlib.crc32(body, int(previous, 16)))


def is_sound(line: bytes, previous: str = NO_SUM) -> bool:
    return line == add_sum(line[:-_ENDING] + b"}", previous)


def sum_of(line: bytes) -> str:
    return line[-11:-3].decode()


def encode(events: Sequence[Event], after: Position) -> bytes:
    """Encode events as one line, so that they are stored all together or not at all."""
    parts = (event.model_dump_json().encode() for event in events)
    return add_sum(b'{"seq":%d,"events":[%b]}' % (after.seq + 1, b",".join(parts)), after.sum)


def decode(line: bytes) -> Sequence[Event]:
    return _Record.model_validate_json(line).events
