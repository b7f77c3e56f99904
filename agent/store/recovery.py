"""Loading is the newest good checkpoint, then the journal after it. It only reads.

What it finds wrong comes back beside the state, for the next writer to mend and announce.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from agent.errors import UsageError, cannot_read, explain
from agent.state.apply import apply
from agent.state.events import Event, StateSnapshot
from agent.state.format_1 import upgrade_state
from agent.state.model import AgentState
from agent.state.versions import stated_version
from agent.store.checkpoint import Checkpoint, UnreadableError, read_checkpoint, read_document
from agent.store.head import read_head
from agent.store.layout import Home
from agent.store.ownership import is_backup
from agent.store.records import ORIGIN, Position, decode
from agent.store.segments import Segment, Walk, history_gaps, segment_numbers

RECENT_SEGMENTS = 4  # checked on resume, so that its cost does not grow; --health checks them all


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
    backups: list[int] = field(default_factory=list)  # the sound ones, once it is audited
    listed: list[int] = field(default_factory=list)  # all that are named like one


def load(home: Home, backups: list[int] | None = None) -> Loaded | None:
    """Load the agent, or return None if none was ever recorded here."""
    try:
        return _load(home, home.backups() if backups is None else backups)
    except OSError as error:
        raise cannot_read(error) from None
    except ValidationError as error:
        raise UsageError(
            f"The journal in {home.journal} has a record that this Stayer does not know "
            f"({explain(error)}). Upgrade Stayer. Nothing was changed."
        ) from None


def for_new_agent(home: Home, state: AgentState) -> Loaded:
    """Start a journal after any empty segments that a start which died early has left."""
    return Loaded(state, next_segment=max(segment_numbers(home.journal), default=0) + 1)


def _load(home: Home, backups: list[int]) -> Loaded | None:
    problems = Problems()
    head = read_head(home.journal)  # first, so that a live writer cannot make it lead
    segments = segment_numbers(home.journal)
    base, is_latest = _newest_good(home, backups, problems)
    state = base.state if base else None
    walk = Walk(home.journal, base.position if base else ORIGIN)
    problems.edited = bool(base and base.edited)
    for line in walk:
        events = decode(line)
        if problems.edited and not (state and _is_snapshot_of(state, events[0])):
            raise UsageError(
                f"{home.checkpoint} was edited, but the journal has moved past it, so the edit "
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
        if head or walk.broken or backups or home.checkpoint.exists():
            raise UsageError(
                f"Agent {home.id} cannot be repaired: {home.checkpoint} is unreadable or missing, "
                "and neither a backup nor the journal can stand in for it. Nothing was changed."
            )
        return None

    last = walk.last
    if not (last and last.number == walk.end.segment):  # a later one has no record yet
        last = Segment.read(home.journal, walk.end.segment)
    if stated_version(last.data) == 1:
        stored, state = state, upgrade_state(state)
        problems.migrated = state is not stored
    if problems.edited:
        problems.remarks.append(f"{home.checkpoint.name} was edited by hand; the edit is adopted.")
    cut_short = head is not None and (head.segment, head.seq) > (walk.end.segment, walk.end.seq)
    if walk.broken or cut_short:
        damaged = walk.broken or (walk.last.path if walk.last else home.journal)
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
    if os.access(home.unrecorded, os.F_OK):
        problems.faults.append(home.unrecorded.read_text(errors="replace"))
        problems.bad_checkpoints.append(home.unrecorded)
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
    return isinstance(event, StateSnapshot) and event.state in (state, upgrade_state(state))


def _newest_good(
    home: Home, backups: list[int], problems: Problems
) -> tuple[Checkpoint | None, bool]:
    """Return the checkpoint to start from, and whether it is the latest one's own file."""
    latest = None
    try:
        latest = read_checkpoint(home.checkpoint, home.id)
    except UnreadableError as cause:
        source = "a backup and the journal" if backups else "the journal"
        problems.faults.append(f"{home.checkpoint.name} {cause}; it is rebuilt from {source}.")
        problems.bad_checkpoints.append(home.checkpoint)
    for number in backups:
        if latest and (latest.edited or latest.number >= number):
            break
        if _is_sound(home, number):
            if latest:
                problems.remarks.append(f"{home.checkpoint.name} was behind; it is rolled forward.")
            return read_checkpoint(home.backup(number), home.id), False
    return latest, latest is not None


def _is_sound(home: Home, number: int) -> bool:
    try:
        document, edited = read_document(home.backup(number))
    except (UnreadableError, PermissionError):
        return False
    if edited:
        return False
    return (document["identity"]["id"], document["checkpoint"]["number"]) == (home.id, number)


def audit(home: Home, loaded: Loaded, most_segments: int | None = RECENT_SEGMENTS) -> None:
    """Add the damage that loading had no need to meet: in backups, and in earlier records."""
    problems = loaded.problems
    numbers = loaded.listed
    loaded.backups = [number for number in numbers if _is_sound(home, number)]
    for number in numbers:
        if number not in loaded.backups and is_backup(home, number, loaded.checkpoint_number):
            backup = home.backup(number)
            problems.faults.append(f"The backup {backup.name} is damaged; it is set aside.")
            problems.bad_checkpoints.append(backup)
    for segment, first, last in history_gaps(home.journal, loaded.end, most_segments):
        problems.bad_segments.append(segment.path)
        problems.faults.append(
            f"The journal segment {segment.path.name} is "
            f"{'damaged' if segment.path.exists() else 'missing'}: the history "
            f"{f'from record {first} ' if first else ''}up to record {last} is lost. "
            "The checkpoint holds the state, and the journal goes on from it."
        )
