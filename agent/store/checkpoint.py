"""A checkpoint: the state as indented JSON, the last record it covers, and a digest of both."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, ValidationError
from pydantic_core import to_json

from agent.errors import UsageError, explain
from agent.state.base import FORMAT_VERSION, Frozen
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.state.queries import messages_of, unpaired
from agent.state.versions import refuse_newer
from agent.store.records import Position

_ENVELOPE = ("format_version", "checkpoint")


class UnreadableError(Exception):
    """The file is not a checkpoint, or no longer is."""


@dataclass(frozen=True, kw_only=True, slots=True)
class _Cover(Frozen):
    number: NonNegativeInt
    journal: Position


@dataclass(frozen=True, kw_only=True, slots=True)
class _Envelope(Frozen):
    format_version: NonNegativeInt
    checkpoint: _Cover


@dataclass(frozen=True)
class Checkpoint:
    state: AgentState
    number: int
    position: Position
    edited: bool = False

    def encode(self) -> bytes:
        document = {
            "format_version": FORMAT_VERSION,
            **self.state.model_dump(mode="json"),
            "checkpoint": {"number": self.number, "journal": self.position._asdict()},
        }
        return to_json({**document, "digest": _digest(document)}, indent=2) + b"\n"


def read_checkpoint(path: Path, agent_id: str) -> Checkpoint:
    document, edited = read_document(path)
    if edited:
        document = Cleaner().value(document, depth=100)
    fields = {name: value for name, value in document.items() if name not in _ENVELOPE}
    envelope = {name: document[name] for name in _ENVELOPE if name in document}
    try:
        cover = _Envelope.model_validate(envelope).checkpoint
        state = AgentState.model_validate(fields)
    except ValidationError as error:
        raise _invalid(path, explain(error)) from None
    if state.identity.id != agent_id:
        raise _invalid(path, f"identity.id is {state.identity.id!r}, which is not the file's name")
    if edited:
        for task in state.tasks.values():
            if task.work and (call_id := unpaired(messages_of(state, task.id))):
                raise _invalid(path, f"transcript: call {call_id} and its result are parted")
    return Checkpoint(state, cover.number, cover.journal, edited)


def read_document(path: Path) -> tuple[dict[str, Any], bool]:
    """The file's content, and whether that differs from what its digest says."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UnreadableError("is missing") from None
    except IsADirectoryError:
        raise UnreadableError("is a folder") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"is not valid JSON ({error})") from None
    if not isinstance(document, dict) or not {"identity", "checkpoint"} & document.keys():
        raise UnreadableError("is not a checkpoint")
    refuse_newer(document.get("format_version"), path)
    return document, document.pop("digest", None) != _digest(document)


def _digest(document: dict[str, Any]) -> str:
    # Of the content and not the bytes: saving it with other spacing or line ends is no edit.
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _invalid(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"{path} is invalid: {cause}. Correct it, or copy the newest backup over it. "
        "Nothing was changed."
    )
