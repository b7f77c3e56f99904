"""Find and summarise the agents in a folder. This takes no lock, so it works while they run."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from agent.common.errors import UsageError
from agent.common.fs import Disk, read_quickly, start_of
from agent.common.text import GENERATED_ID
from agent.state.apply import replay
from agent.state.base import FORMAT_VERSION, Frozen
from agent.state.model import AgentState
from agent.state.queries import is_planning, unanswered, wake_at
from agent.state.readiness import QUEUED, NextRun, next_run, readiness
from agent.store.checkpoint import Loaded, UnreadableError, load, read_checkpoint
from agent.store.inbox import Inbox, has_workers, outlasts_a_run, read_backoff
from agent.store.journal import Position, add_sum, is_sound, read_head, sealed_path, segment_path
from agent.store.layout import AgentPaths, is_id, scan
from agent.store.lease import Holder, live_holder
from agent.store.ownership import is_agent

_USER = re.compile(rb'"identity":\s*\{[^{}]*?"user":\s*("(?:[^"\\]|\\.)*")')
_CACHE = "summary.json"  # in the journal's folder


@dataclass(frozen=True)
class Summary:
    """Holds an agent's row in `--list`."""

    id: str
    goal: str
    status: str
    reason: str | None
    detail: str
    wake_at: datetime | None
    tasks_done: int
    tasks_total: int
    updated_at: datetime
    user: str | None = None  # None if it is beyond repair, or in a mirror of format 1
    tasks_stale: int = 0  # as the last run found them


@dataclass(frozen=True, kw_only=True, slots=True)
class _CachedSummary(Frozen):
    """This is stored when an agent stops, so that `--list` need not load the agent."""

    format_version: int = FORMAT_VERSION
    summary: Summary
    next_run: NextRun
    checkpoint_number: int
    checkpoint_crc: int
    end: Position
    sum: str = ""  # of the file itself


def summaries(dir: Path, user: str | None = None) -> list[Summary]:
    """List the agents, newest first. Given a user, those of others are not even loaded."""
    found = []
    for name, backups in scan(dir).items():
        paths = AgentPaths(dir, name)
        if user and user_in(start_of(paths.checkpoint)) not in (user, None):
            continue
        if summary := _if_stopped_cleanly(paths, backups) or _read(paths, backups):
            found.append(summary)
    return sorted(of_user(found, user), key=lambda one: (one.updated_at, one.id), reverse=True)


def summary_of(paths: AgentPaths, loaded: Loaded, earlier_holder: Holder | None = None) -> Summary:
    """Summarise an agent as it will be once its inbox has been read."""
    state = replay(loaded.state, Inbox(paths, Disk()).unread(loaded.state))
    running = state.stop is None and (earlier_holder or live_holder(paths))
    return _with_backoff(paths, _summarise(loaded, state, running=bool(running)))


def write_cache(paths: AgentPaths, loaded: Loaded, checkpoint: bytes) -> None:
    """Cache a stopped agent's summary. A failure is harmless: readers then load the agent."""
    cached = _CachedSummary(
        summary=_summarise(loaded, loaded.state, running=False),
        next_run=next_run(loaded.state),
        checkpoint_number=loaded.checkpoint_number,
        checkpoint_crc=zlib.crc32(checkpoint),
        end=loaded.end,
    )
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with suppress(OSError), os.fdopen(os.open(paths.journal / _CACHE, flags, 0o600), "wb") as file:
        file.write(add_sum(cached.model_dump_json(exclude={"sum"}).encode()))


def next_run_of(paths: AgentPaths, loaded: Loaded) -> NextRun:
    unread = [one for one in Inbox(paths, Disk()).unread(loaded.state) if outlasts_a_run(one)]
    planned = next_run(loaded.state, unread)
    if loaded.problems.unrecorded and planned.is_planned:  # at once, to ask a person about that
        return replace(planned, at=loaded.state.updated_at)
    return planned


def next_run_in_store(paths: AgentPaths) -> NextRun:
    """Read an agent's next run without listing the folder, and from its cache if possible."""
    if (cached := _current_cache(paths, [])) and Inbox(paths, Disk()).is_empty():
        return cached.next_run
    loaded = load(paths, []) if is_agent(paths, []) else None
    return next_run_of(paths, loaded) if loaded else NextRun()


def is_served(paths: AgentPaths, state: AgentState) -> bool:
    """Return whether the agent is queued, uses Temporal, or is in a folder that has had workers."""
    return state.stop == QUEUED or bool(state.options.temporal) or has_workers(paths.dir)


def backups_after_a_clean_stop(paths: AgentPaths) -> list[int] | None:
    """Find the backups without listing the folder. Return None unless the stop was clean."""
    if cached := _current_cache(paths, []):
        numbers = range(cached.checkpoint_number, 0, -1)
        return list(takewhile(lambda number: paths.backup(number).exists(), numbers))
    return None


def find(dir: Path, id: str) -> AgentPaths:
    """Return the agent that has exactly this id."""
    paths = AgentPaths(dir, id)
    if not (is_id(id) and is_agent(paths)):
        raise UsageError(f"There is no agent {id!r} in {dir}. --list shows those there are.")
    return paths


def find_by_part(dir: Path, part: str, user: str) -> AgentPaths:
    """Return the agent with this id, or the only one of this user's that it is short for."""
    with suppress(UsageError):
        return find(dir, part)
    agents = (AgentPaths(dir, name) for name in scan(dir) if is_short_for(part, name))
    users = {paths.id: known_user_of(paths) for paths in agents}
    return AgentPaths(dir, choose(users, part, dir, user))


def choose(users: Mapping[str, str | None], part: str, place: object, user: str) -> str:
    """Pick the id that `part` stands for. `users` maps ids to users; only ours may be short."""
    if part in users:
        return part
    alike = sorted(name for name in users if users[name] == user and is_short_for(part, name))
    if len(alike) > 1:
        raise UsageError(f"{part!r} fits several agents: {', '.join(alike[:10])}.")
    if not alike:
        raise UsageError(
            f"There is no agent {part!r} in {place}, and none of {user}'s that it is short for. "
            "--list shows those there are."
        )
    return alike[0]


def is_short_for(part: str, name: str) -> bool:
    """Return whether `part` starts or ends this id, and is unlikely to be a deleted agent's id.

    So `job-1` is not short for `job-12`, and a whole generated id is short for no other.
    """
    if GENERATED_ID.fullmatch(part) or not part:
        return part == name
    cuts = [len(part)] if name.startswith(part) else []
    if name.endswith(part):
        cuts.append(len(name) - len(part))
    if GENERATED_ID.fullmatch(name) or part == name:
        return bool(cuts)
    return any(not name[cut - 1 : cut + 1].isdigit() for cut in cuts)


def latest(dir: Path, user: str | None = None) -> AgentPaths:
    if not (agents := summaries(dir, user)):
        whose = f" of {user}" if user else ""
        raise UsageError(f"There is no agent{whose} in {dir}. Start one with --goal.")
    return AgentPaths(dir, agents[0].id)


def must_load(paths: AgentPaths) -> Loaded:
    if (loaded := load(paths)) is None:
        raise UsageError(f"There is no agent {paths.id!r} in {paths.dir}.")
    return loaded


def load_if_readable(paths: AgentPaths) -> Loaded | None:
    """Load the agent, or return None if it is missing or beyond repair."""
    with suppress(UsageError):
        return load(paths)
    return None


def readable_state(paths: AgentPaths) -> AgentState | None:
    return loaded.state if (loaded := load_if_readable(paths)) else None


def check_no_undo_is_open(state: AgentState) -> None:
    if undoing := state.history.undoing:
        at = f" --at {undoing.before}" if undoing.before else ""
        raise UsageError(f"An undo was cut off. Finish it first: --undo {state.identity.id}{at}")


def user_in(data: bytes) -> str | None:
    """Find the user in the start of a checkpoint or of a journal, which may be damaged."""
    with suppress(ValueError):
        return str(json.loads(found[1])) if (found := _USER.search(data)) else None
    return None


def user_of(paths: AgentPaths) -> str | None:
    if user := user_in(start_of(paths.checkpoint)):
        return user
    return loaded.state.identity.user if (loaded := load(paths)) else None


def known_user_of(paths: AgentPaths) -> str | None:
    """Return the agent's user, or None if it is too damaged to tell."""
    with suppress(UsageError):
        return user_of(paths) if is_agent(paths) else None
    return None


def of_user(agents: list[Summary], user: str | None) -> list[Summary]:
    """Keep a user's agents, and those whose user is unknown: opening one checks that."""
    return [one for one in agents if user is None or one.user in (user, None)]


def check_user(state: AgentState, user: str | None) -> None:
    if user is not None and user != state.identity.user:
        raise of_another_user(state.identity.id, user)


def of_another_user(id: str, user: str) -> UsageError:
    return UsageError(f"Agent {id} belongs to another user, and not to {user}.")


def _read(paths: AgentPaths, backups: list[int]) -> Summary | None:
    if not is_agent(paths, backups):
        return None
    holder = live_holder(paths)  # first: a run that ends in between must not look crashed
    try:
        loaded = load(paths, backups)
    except UsageError as error:
        newest = paths.checkpoint if paths.checkpoint.exists() else paths.dir
        at = datetime.fromtimestamp(newest.stat().st_mtime, UTC)
        return Summary(paths.id, "", "damaged", "unreadable", str(error), None, 0, 0, at)
    return summary_of(paths, loaded, holder) if loaded else None


def _if_stopped_cleanly(paths: AgentPaths, backups: list[int]) -> Summary | None:
    """Summarise an agent that stopped cleanly, as most have, without reading its journal."""
    with suppress(UnreadableError, UsageError, OSError):
        if (cached := _current_cache(paths, backups)) and Inbox(paths, Disk()).is_empty():
            return _with_backoff(paths, cached.summary)
        # The digest is skipped, since an edit counts if the journal has not moved past it.
        saved = read_checkpoint(paths.checkpoint, paths.id, verify=False)
        if saved.state.stop and _is_latest(paths, backups, saved.number, saved.position):
            return summary_of(paths, Loaded(saved.state))
    return None


def _current_cache(paths: AgentPaths, backups: list[int]) -> _CachedSummary | None:
    """Return the cached summary, if it is intact and nothing was stored or edited after it."""
    base = f"{paths.dir}/{paths.id}"
    with suppress(OSError, ValueError):
        if is_sound(line := read_quickly(f"{base}/journal/{_CACHE}")):
            cached = _CachedSummary.model_validate_json(line)
            stated = (cached.format_version, cached.summary.id, cached.checkpoint_crc)
            found = (FORMAT_VERSION, paths.id, zlib.crc32(read_quickly(f"{base}.json")))
            if stated == found and _is_latest(paths, backups, cached.checkpoint_number, cached.end):
                return cached
    return None


def _is_latest(paths: AgentPaths, backups: list[int], number: int, end: Position) -> bool:
    """Return whether nothing was stored after the checkpoint with this number and position."""
    head = read_head(paths.journal)
    if number < max(backups, default=0) or not head or head[:2] != (end.segment, end.seq):
        return False
    last, *later = (f"{paths.journal}/{name}" for name in _file_names(end.segment))
    # The head may lag behind the journal.
    return os.path.getsize(last) == end.offset and not any(os.access(p, os.F_OK) for p in later)  # noqa: PTH202


@lru_cache
def _file_names(segment: int) -> list[str]:
    """Return the names of a segment and of the files that may follow it. Paths would be slow."""
    paths = AgentPaths(Path(), "any")
    following = (path(paths.journal, segment + 1) for path in (segment_path, sealed_path))
    return [p.name for p in (segment_path(paths.journal, segment), *following, paths.unrecorded)]


def _summarise(loaded: Loaded, state: AgentState, *, running: bool) -> Summary:
    """Summarise an agent. `state` is the loaded state with the unread messages applied.

    The summary of an agent that is not running is cached, so it must not depend on the time.
    """
    due, at = wake_at(loaded.state), loaded.state.updated_at
    status, reason, detail = ("running", None, "") if running else _how_it_stopped(loaded, state)
    if running and due:
        ready = readiness(loaded.state, datetime.now(UTC))
        status = "running" if ready.can_go_on or ready.jobs else "sleeping"
    done, total, goal = state.tasks.count_done, len(state.tasks), state.goals[-1]
    user, stale = state.identity.user, sum(bool(task.stale) for task in state.tasks.values())
    how = (status, reason, detail)
    return Summary(state.identity.id, goal, *how, due, done, total, at, user, stale)


def _how_it_stopped(loaded: Loaded, state: AgentState) -> tuple[str, str | None, str]:
    stop = loaded.state.stop
    if loaded.problems.unrecorded:
        return "damaged", "journal", " ".join(loaded.problems.faults)
    if stop is None:
        return "crashed", "killed", "The process ended without a word."
    if stop.status == "completed" and loaded.state.tasks.count_done < len(loaded.state.tasks):
        return "paused", "edited", "A hand edit left tasks to do."
    if stop.reason in ("done", "unverified") and is_planning(state):
        return "paused", "told", "It has a further goal, and is ready to go on."
    if stop.reason == "task" and state.revisions_made > loaded.state.revisions_made:
        return "paused", "skipped", "A task has been skipped, and it is ready to go on."
    if stop.reason in ("approval", "question"):
        if not (waiting := unanswered(state)):
            return "paused", "answered", "It has been answered, and is ready to go on."
        reason = "question" if waiting[0].kind == "question" else "approval"
        return "paused", reason, waiting[0].question
    return stop.status, stop.reason, stop.detail


def _with_backoff(paths: AgentPaths, summary: Summary) -> Summary:
    if summary.reason is None or not (backoff := read_backoff(paths)).cause:
        return summary
    status, until = ("crashed", None) if backoff.has_given_up else ("paused", backoff.until)
    return replace(summary, status=status, reason="backoff", detail=backoff.detail, wake_at=until)
