"""Encode checkpoints, and load an agent from the newest good one and the journal after it.

A checkpoint is the state as indented JSON, the last record that it covers, and a digest of both.
Loading only reads. What it finds wrong comes back beside the state, for the next writer to mend.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import NonNegativeInt, ValidationError
from pydantic_core import from_json, to_json, to_jsonable_python

from agent.common.errors import UsageError, cannot_read, explain
from agent.common.redaction import Redactor
from agent.common.text import as_text, one_line
from agent.state.apply import apply
from agent.state.base import FORMAT_VERSION, Frozen, refuse_newer, stated_version
from agent.state.events import Event, StateSnapshot
from agent.state.model import AgentState, Request
from agent.state.queries import messages_of, unpaired
from agent.state.task import Task, Tasks, flattened
from agent.store import journal
from agent.store.journal import ORIGIN, Position, Segment, Walk
from agent.store.layout import AgentPaths
from agent.store.ownership import is_backup

BATCH_SIZE = 1000
RECENT_SEGMENTS = 4  # checked on resume, so that its cost does not grow; --health checks them all
_ENVELOPE = ("format_version", "checkpoint")
_TASKS_OPEN = b'\n  "tasks": ['
T = TypeVar("T")
# Format 1 recorded these facts only as text, and that text can no longer change.
_ENDED_EARLY = re.compile(
    r"(?:The check `.*` failed: )?(timed out after \S+ s|killed by signal \d+"
    r"|exit code (?:124|129|1[3-8]\d|19[0-2])(?<!141)|The \w+ job (?!was refused|could not).*)$",
    re.MULTILINE,
)
_CUT_OFF = ("outcome unknown", "timed out after", "killed by signal")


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
        """Return the file's bytes. Tasks are encoded in batches, to save memory in a large plan."""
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


@dataclass
class Problems:
    faults: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # no damage: an edit, or a crash's traces
    bad_checkpoints: list[Path] = field(default_factory=list)
    bad_segments: list[Path] = field(default_factory=list)
    edited: bool = False
    migrated: bool = False  # the state differs from what format 1 stored
    unrecorded: bool = False  # a tool or command may have run with no record left of it


@dataclass
class Loaded:
    state: AgentState
    end: Position = ORIGIN
    checkpoint_number: int = 0
    next_segment: int = 1
    settled: bool = False  # the checkpoint file holds just this state
    problems: Problems = field(default_factory=Problems)
    backups: list[int] = field(default_factory=list)  # the sound ones, after `audit`
    listed: list[int] = field(default_factory=list)  # all files that are named like a backup


def load(paths: AgentPaths, backups: list[int] | None = None) -> Loaded | None:
    """Load the agent, or return None if none was ever recorded here."""
    try:
        return _load(paths, paths.backups() if backups is None else backups)
    except OSError as error:
        raise cannot_read(error) from None
    except ValidationError as error:
        raise UsageError(
            f"The journal in {paths.journal} has a record that this Stayer does not know "
            f"({explain(error)}). Upgrade Stayer. Nothing was changed."
        ) from None


def for_new_agent(paths: AgentPaths, state: AgentState) -> Loaded:
    """Return a new agent as if loaded. Its journal skips any segments left by a failed start."""
    return Loaded(state, next_segment=max(journal.segment_numbers(paths.journal), default=0) + 1)


def audit(paths: AgentPaths, loaded: Loaded, most_segments: int | None = RECENT_SEGMENTS) -> None:
    """Add to `loaded.problems` any damage in the backups and old records, which loading skips."""
    problems = loaded.problems
    loaded.backups = [number for number in loaded.listed if _is_sound(paths, number)]
    for number in loaded.listed:
        if number not in loaded.backups and is_backup(paths, number, loaded.checkpoint_number):
            backup = paths.backup(number)
            problems.faults.append(f"The backup {backup.name} is damaged; it is set aside.")
            problems.bad_checkpoints.append(backup)
    for segment, first, last in journal.history_gaps(paths.journal, loaded.end, most_segments):
        problems.bad_segments.append(segment.path)
        problems.faults.append(
            f"The journal segment {segment.path.name} is "
            f"{'damaged' if segment.path.exists() else 'missing'}: the history "
            f"{f'from record {first} ' if first else ''}up to record {last} is lost. "
            "The checkpoint holds the state, and the journal goes on from it."
        )


def read_checkpoint(path: Path, agent_id: str, *, verify: bool = True) -> Checkpoint:
    """Read a checkpoint. Without `verify`, it is checked as if edited, but is not redacted."""
    document = _read_document(path)
    edited = not (verify and _has_its_digest(document))
    document.pop("digest", None)
    if edited and verify:
        document = Redactor().value(document, depth=100)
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


def _load(paths: AgentPaths, backups: list[int]) -> Loaded | None:
    problems = Problems()
    head = journal.read_head(paths.journal)  # first, so that a live writer cannot make it lead
    segments = journal.segment_numbers(paths.journal)
    base, is_latest = _newest_good(paths, backups, problems)
    state = base.state if base else None
    walk = Walk(paths.journal, base.position if base else ORIGIN)
    problems.edited = bool(base and base.edited)
    for line in walk:
        events = journal.decode(line)
        if problems.edited and not (state and _is_snapshot_of(state, events[0])):
            raise UsageError(
                f"{paths.checkpoint} was edited, but the journal has moved past it, so the edit "
                "would undo recorded work. Copy the newest backup over it, resume, stop the run "
                "with Ctrl+C, and edit it then. Nothing was changed."
            )
        problems.edited = False  # the edit is in the journal already
        for event in events:
            if isinstance(event, StateSnapshot):
                state = event.state
            if state is not None:
                state = apply(state, event)
    if state is None:
        if head or walk.broken or backups or paths.checkpoint.exists():
            raise UsageError(
                f"Agent {paths.id} cannot be repaired: {paths.checkpoint} is unreadable or "
                "missing, and neither a backup nor the journal can stand in for it. "
                "Nothing was changed."
            )
        return None

    last = walk.last
    if not (last and last.number == walk.end.segment):  # a later one has no record yet
        last = Segment.read(paths.journal, walk.end.segment)
    if stated_version(last.data) == 1:
        stored, state = state, _upgrade_state(state)
        problems.migrated = state is not stored
    if problems.edited:
        problems.remarks.append(f"{paths.checkpoint.name} was edited by hand; the edit is adopted.")
    if walk.broken or (head and (head.segment, head.seq) > (walk.end.segment, walk.end.seq)):
        damaged = walk.broken or (walk.last.path if walk.last else paths.journal)
        problems.bad_segments.append(damaged)
        problems.faults.append(
            f"The journal is damaged or cut short at {damaged.name}: what it recorded after "
            f"record {walk.end.seq} ({state.updated_at:%Y-%m-%d %H:%M:%S} UTC) is lost."
        )
        problems.unrecorded = bool(walk.broken) or (head is not None and head.effect > walk.end.seq)
    elif walk.torn:
        problems.remarks.append(f"Dropped the torn last record of {walk.torn.name}.")
    if head is None and state.stop is None and (walk.last is None or walk.last.after is None):
        problems.unrecorded = True
    elif head is None and walk.end.seq > 1 and segments:
        problems.remarks.append("journal/head.json was missing or damaged, and is written anew.")
    if os.access(paths.unrecorded, os.F_OK):
        problems.faults.append(paths.unrecorded.read_text(errors="replace"))
        problems.bad_checkpoints.append(paths.unrecorded)
        problems.unrecorded = True
    return Loaded(
        state,
        walk.end,
        checkpoint_number=base.number if base else 0,
        next_segment=max(*segments, walk.end.segment, head.segment if head else 0) + 1,
        settled=is_latest and base is not None and walk.end == base.position,
        problems=problems,
        listed=backups,
    )


def _is_snapshot_of(state: AgentState, event: Event) -> bool:
    return isinstance(event, StateSnapshot) and event.state in (state, _upgrade_state(state))


def _newest_good(
    paths: AgentPaths, backups: list[int], problems: Problems
) -> tuple[Checkpoint | None, bool]:
    """Return the checkpoint to start from, and whether it is the latest one's own file."""
    latest = None
    try:
        latest = read_checkpoint(paths.checkpoint, paths.id)
    except UnreadableError as cause:
        source = "a backup and the journal" if backups else "the journal"
        problems.faults.append(f"{paths.checkpoint.name} {cause}; it is rebuilt from {source}.")
        problems.bad_checkpoints.append(paths.checkpoint)
    for number in backups:
        if latest and (latest.edited or latest.number >= number):
            break
        if _is_sound(paths, number):
            if latest:
                problems.remarks.append(
                    f"{paths.checkpoint.name} was behind; it is rolled forward."
                )
            return read_checkpoint(paths.backup(number), paths.id), False
    return latest, latest is not None


def _is_sound(paths: AgentPaths, number: int) -> bool:
    with suppress(UnreadableError, PermissionError):
        if _has_its_digest(saved := _read_document(paths.backup(number))):
            return (saved["identity"]["id"], saved["checkpoint"]["number"]) == (paths.id, number)
    return False


def _read_document(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        try:
            document = from_json(data)  # faster than `json`, and makes no decoded copy of the file
        except ValueError:
            document = json.loads(data)  # it also takes what an editor may save, such as UTF-16
    except FileNotFoundError:
        raise UnreadableError("is missing") from None
    except IsADirectoryError:
        raise UnreadableError("is a folder") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"is not valid JSON ({error})") from None
    if not isinstance(document, dict) or not {"identity", "checkpoint"} & document.keys():
        raise UnreadableError("is not a checkpoint")
    refuse_newer(document.get("format_version"), path)
    return document


def _has_its_digest(document: dict[str, Any]) -> bool:
    rest = {name: value for name, value in document.items() if name != "digest"}
    tasks = document.get("tasks")
    return isinstance(tasks, list) and document.get("digest") == _digest(rest, _batches(tasks))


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


def _upgrade_state(state: AgentState) -> AgentState:
    """Add what format 1 did not store. Return the same object if nothing has to change."""
    for task in state.tasks.values():
        if not (task.done or task.outcome_unknown) and (cut := tuple(_cut_off(state, task))):
            marked = replace(task, outcome_unknown=cut)
            state = replace(state, tasks=state.tasks.with_task(marked))
    requests = tuple(_upgrade_request(state, one) for one in state.requests)
    if requests != state.requests:
        state = replace(state, requests=requests)
    if state.unheard and state.stop and state.stop.status == "completed":
        state = replace(state, unheard=())  # it had no model to read them; they start no new work
    return state


def _upgrade_request(state: AgentState, request: Request) -> Request:
    """Add the call, and the subject, which format 1 had after the question's first line."""
    if not request.subject and request.kind != "question":
        request = replace(request, subject=request.question.partition("\n")[2])
    calls = (call for one in state.transcript for call in one.calls if call.id == request.call_id)
    call = next(calls, None)
    return replace(request, tool=call.name, arguments=call.arguments) if call else request


def _cut_off(state: AgentState, task: Task) -> Iterator[str]:
    if task.kind == "command":
        if not task.attempt and (found := _ENDED_EARLY.match(task.result or "")):
            yield f"`{one_line(task.definition.run or '', 80)}` ({found[1]})"
        return
    messages = [one for one in state.transcript if one.task_id == task.id]
    results = {one.call_id: one.content for one in messages}
    for call in (call for one in messages for call in one.calls):
        if results.get(call.id, "").startswith(_CUT_OFF):
            yield one_line(f"{call.name}({as_text(call.arguments)})", 300)
