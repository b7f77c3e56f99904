"""A checkpoint: the state as indented JSON, the last record it covers, and a digest of both."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import NonNegativeInt, ValidationError
from pydantic_core import from_json, to_json, to_jsonable_python

from agent.errors import UsageError, explain
from agent.state.base import FORMAT_VERSION, Frozen
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.state.queries import messages_of, unpaired
from agent.state.task import flattened
from agent.state.tasks import Tasks
from agent.state.versions import refuse_newer
from agent.store.records import Position

BATCH_SIZE = 1000
_ENVELOPE = ("format_version", "checkpoint")
_TASKS_OPEN = b'\n  "tasks": ['

T = TypeVar("T")


class UnreadableError(Exception):
    """The file is not a checkpoint, or no longer is."""


@dataclass(frozen=True, kw_only=True, slots=True)
class _Header(Frozen):
    number: NonNegativeInt
    journal: Position


@dataclass(frozen=True, kw_only=True, slots=True)
class _Envelope(Frozen):
    format_version: NonNegativeInt
    checkpoint: _Header


@dataclass(frozen=True)
class Checkpoint:
    state: AgentState
    number: int
    position: Position
    edited: bool = False

    def encode(self) -> bytes:
        """Make the bytes. Tasks go a batch at a time, so a large plan needs little memory."""
        document = {
            "format_version": FORMAT_VERSION,
            **replace(self.state, tasks=Tasks()).model_dump(mode="json"),
            "checkpoint": {"number": self.number, "journal": self.position._asdict()},
        }
        # Only a top-level key has this indent, and a JSON string holds no line break.
        before, opening, after = to_json(document, indent=2).partition(_TASKS_OPEN)
        out = io.BytesIO()
        out.write(before + opening)

        def written_batches() -> Iterator[list[Any]]:
            separator = b""
            for tasks in _batches(self.state.tasks.values()):
                dumped = to_jsonable_python({"tasks": list(map(flattened, tasks))})
                text = to_json(dumped, indent=2).partition(_TASKS_OPEN)[2]
                out.write(separator + text.removesuffix(b"\n  ]\n}"))
                separator = b","
                yield dumped["tasks"]
            out.write(b"\n  " if separator else b"")

        digest = _digest(document, written_batches())
        out.write(after.removesuffix(b"\n}"))
        out.write(b',\n  "digest": "%b"\n}\n' % digest.encode())
        return out.getvalue()


def read_checkpoint(path: Path, agent_id: str) -> Checkpoint:
    document, edited = read_document(path)
    if edited:
        document = Cleaner().value(document, depth=100)
    return _validated(document, path, agent_id, edited=edited)


def read_unverified(path: Path, agent_id: str) -> Checkpoint:
    """Read a checkpoint without its digest. It is checked as if edited, but is not cleaned."""
    return _validated(_read(path)[0], path, agent_id, edited=True)


def _validated(document: dict[str, Any], path: Path, agent_id: str, *, edited: bool) -> Checkpoint:
    fields = {name: value for name, value in document.items() if name not in _ENVELOPE}
    envelope = {name: document[name] for name in _ENVELOPE if name in document}
    try:
        header = _Envelope.model_validate(envelope).checkpoint
        state = AgentState.model_validate(fields)
    except ValidationError as error:
        raise _invalid(path, explain(error)) from None
    if state.identity.id != agent_id:
        raise _invalid(path, f"identity.id is {state.identity.id!r}, which is not the file's name")
    if edited:
        for task in state.tasks.values():
            if task.attempt and (call_id := unpaired(messages_of(state, task.id))):
                raise _invalid(path, f"transcript: call {call_id} and its result are parted")
            if task.parent and task.parent not in state.tasks and task.status == "pending":
                raise _invalid(path, f"tasks.{task.id}.parent: there is no task {task.parent!r}")
        active = {task.id for task in state.tasks.in_progress()}
        still_open = (r for r in state.requests if r.task_id in active or r.kind == "unrecorded")
        state = replace(state, requests=tuple(still_open))
    return Checkpoint(state, header.number, header.journal, edited)


def read_document(path: Path) -> tuple[dict[str, Any], bool]:
    """Return the file's content, and whether that differs from what its digest says."""
    document, stated = _read(path)
    tasks = document.get("tasks")
    return document, not isinstance(tasks, list) or stated != _digest(document, _batches(tasks))


def _read(path: Path) -> tuple[dict[str, Any], object]:
    """Return the file's content, and the digest that it states."""
    try:
        document = _parse(path.read_bytes())
    except FileNotFoundError:
        raise UnreadableError("is missing") from None
    except IsADirectoryError:
        raise UnreadableError("is a folder") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"is not valid JSON ({error})") from None
    if not isinstance(document, dict) or not {"identity", "checkpoint"} & document.keys():
        raise UnreadableError("is not a checkpoint")
    refuse_newer(document.get("format_version"), path)
    return document, document.pop("digest", None)


def _parse(data: bytes) -> Any:
    try:
        return from_json(data)  # faster than `json`, and it makes no decoded copy of the file
    except ValueError:
        return json.loads(data)  # it also takes what an editor may save, such as UTF-16


def _digest(document: dict[str, Any], task_batches: Iterable[list[Any]]) -> str:
    """Return the SHA-256 of `json.dumps(document, sort_keys=True)`, with these as its tasks.

    It is of the content and not the bytes: saving with other spacing or line ends is no edit.
    """
    before = {name: value for name, value in document.items() if name < "tasks"}
    after = {name: value for name, value in document.items() if name > "tasks"}
    digest = hashlib.sha256(_canonical(before | {"tasks": []}).removesuffix(b"]}"))
    for place, batch in enumerate(task_batches):
        digest.update((b", " if place else b"") + _canonical(batch)[1:-1])
    digest.update(_canonical({"tasks": []} | after).removeprefix(b'{"tasks": ['))
    return digest.hexdigest()


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, BATCH_SIZE)):
        yield batch


def _invalid(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"{path} is invalid: {cause}. Correct it, or copy the newest backup over it. "
        "Nothing was changed."
    )
