"""The agents in a folder. It only reads, so it works while they run."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from agent.errors import UsageError
from agent.fs import Disk
from agent.state.apply import replay
from agent.state.model import AgentState
from agent.state.next_run import QUEUED, NextRun, next_run
from agent.store.backoff import read_backoff
from agent.store.changes import has_workers
from agent.store.checkpoint import UnreadableError, read_unverified
from agent.store.head import read_head
from agent.store.inbox import Inbox, outlasts_a_run
from agent.store.layout import Home, is_id, scan
from agent.store.lease import Holder, live_holder
from agent.store.ownership import is_agent, start_of
from agent.store.records import Position
from agent.store.recovery import Loaded, load
from agent.store.segments import sealed_path, segment_path
from agent.store.summary import CachedSummary, read_cache, summarise, with_backoff
from agent.store.summary import Summary as Summary

_USER = re.compile(rb'"identity":\s*\{[^{}]*?"user":\s*("(?:[^"\\]|\\.)*")')


def summaries(dir: Path, user: str | None = None) -> list[Summary]:
    """Newest first. Given a user, those of others are passed over without being loaded."""
    found = []
    for name, backups in scan(dir).items():
        home = Home(dir, name)
        if user and user_in(start_of(home.checkpoint)) not in (user, None):
            continue
        if summary := _if_stopped_cleanly(home, backups) or _read(home, backups):
            found.append(summary)
    return sorted(of_user(found, user), key=_age, reverse=True)


def user_in(data: bytes) -> str | None:
    """Of a checkpoint or a journal's first segment, which may be damaged."""
    with suppress(ValueError):
        return str(json.loads(found[1])) if (found := _USER.search(data)) else None
    return None


def user_of(home: Home) -> str | None:
    if user := user_in(start_of(home.checkpoint)):
        return user
    loaded = load(home)
    return loaded.state.identity.user if loaded else None


def of_user(agents: list[Summary], user: str | None) -> list[Summary]:
    """With those whose user is not known: opening one checks that."""
    return [one for one in agents if user is None or one.user in (user, None)]


def check_user(state: AgentState, user: str | None) -> None:
    if user not in (None, state.identity.user):
        raise UsageError(f"Agent {state.identity.id} belongs to another user, and not to {user}.")


def _if_stopped_cleanly(home: Home, backups: list[int]) -> Summary | None:
    """Most agents have, and then the journal need not be read, and often not the state either."""
    with suppress(UnreadableError, UsageError, OSError):
        if (cached := read_cache(home)) and not Inbox(home, Disk()).waiting():
            is_latest = _is_latest(home, backups, cached.checkpoint_number, cached.end)
            return with_backoff(cached.summary, read_backoff(home)) if is_latest else None
        saved = read_unverified(home.checkpoint, home.id)  # an edit at the journal's end counts
        if saved.state.stop and _is_latest(home, backups, saved.number, saved.position):
            return summary_of(home, Loaded(saved.state))
    return None


def _is_latest(home: Home, backups: list[int], number: int, end: Position) -> bool:
    """Whether nothing was stored after the checkpoint with this number and journal position."""
    head = read_head(home.journal)
    if number < max(backups, default=0) or not head or head[:2] != (end.segment, end.seq):
        return False
    last, *later = (f"{home.journal}/{name}" for name in _file_names(end.segment))
    # The head may lag behind the journal.
    return os.path.getsize(last) == end.offset and not any(os.access(p, os.F_OK) for p in later)  # noqa: PTH202


@lru_cache
def _file_names(segment: int) -> list[str]:
    """Of a segment, and then of what may follow it. As text, since making a Path is slow."""
    home = Home(Path(), "any")
    following = (path(home.journal, segment + 1) for path in (segment_path, sealed_path))
    return [p.name for p in (segment_path(home.journal, segment), *following, home.unrecorded)]


def _age(summary: Summary) -> tuple[datetime, str]:
    return summary.updated_at, summary.id


def _read(home: Home, backups: list[int]) -> Summary | None:
    if not is_agent(home, backups):
        return None
    holder = live_holder(home)  # first: a run that ends in between must not look crashed
    try:
        loaded = load(home, backups)
    except UsageError as error:
        newest = home.checkpoint if home.checkpoint.exists() else home.dir
        at = datetime.fromtimestamp(newest.stat().st_mtime, UTC)
        return Summary(home.id, "", "damaged", "unreadable", str(error), None, 0, 0, at)
    return summary_of(home, loaded, holder) if loaded else None


def summary_of(home: Home, loaded: Loaded, earlier_holder: Holder | None = None) -> Summary:
    """As it will be once its inbox is read."""
    state = replay(loaded.state, Inbox(home, Disk()).unread(loaded.state))
    running = state.stop is None and (earlier_holder or live_holder(home))
    return with_backoff(summarise(loaded, state, running=bool(running)), read_backoff(home))


def next_run_of(home: Home, loaded: Loaded) -> NextRun:
    unread = [one for one in Inbox(home, Disk()).unread(loaded.state) if outlasts_a_run(one)]
    planned = next_run(loaded.state, unread)
    if loaded.problems.unrecorded and planned.is_planned:  # at once, to ask a person about that
        return replace(planned, at=loaded.state.updated_at)
    return planned


def is_served(home: Home, state: AgentState) -> bool:
    """Whether it is queued, or is kept where workers have been at work."""
    return state.stop == QUEUED or bool(state.options.temporal) or has_workers(home.dir)


def next_run_in_store(home: Home) -> NextRun:
    """It does not list the folder, and after a clean stop does not load the agent."""
    if (cached := _current_cache(home)) and Inbox(home, Disk()).is_empty():
        return cached.next_run
    loaded = load(home, []) if is_agent(home, []) else None
    return next_run_of(home, loaded) if loaded else NextRun()


def backups_after_a_clean_stop(home: Home) -> list[int] | None:
    """They then end with the checkpoint's number, so a large folder need not be listed."""
    if cached := _current_cache(home):
        numbers = range(cached.checkpoint_number, 0, -1)
        return list(takewhile(lambda number: home.backup(number).exists(), numbers))
    return None


def _current_cache(home: Home) -> CachedSummary | None:
    with suppress(OSError):
        cached = read_cache(home)
        if cached and _is_latest(home, [], cached.checkpoint_number, cached.end):
            return cached
    return None


def find(dir: Path, part: str) -> Home:
    """The agent with this id, or the only one whose id starts or ends so."""
    if is_id(part) and is_agent(Home(dir, part), []):
        return Home(dir, part)
    names = scan(dir)
    alike = (name for name in names if name.startswith(part) or name.endswith(part))
    return Home(
        dir, choose([one for one in alike if is_agent(Home(dir, one), names[one])], part, dir)
    )


def choose(names: list[str], part: str, place: object) -> str:
    alike = sorted(name for name in names if name.startswith(part) or name.endswith(part))
    if part in alike or len(alike) == 1:
        return part if part in alike else alike[0]
    if alike:
        raise UsageError(f"{part!r} fits several agents: {', '.join(alike[:10])}.")
    raise UsageError(f"There is no agent {part!r} in {place}. --list shows those there are.")


def latest(dir: Path, user: str | None = None) -> Home:
    if not (agents := summaries(dir, user)):
        whose = f" of {user}" if user else ""
        raise UsageError(f"There is no agent{whose} in {dir}. Start one with --goal.")
    return Home(dir, agents[0].id)


def readable_state(home: Home) -> AgentState | None:
    """None also for an agent that is beyond repair."""
    try:
        loaded = load(home)
    except UsageError:
        return None
    return loaded.state if loaded else None


def must_load(home: Home) -> Loaded:
    if (loaded := load(home)) is None:
        raise UsageError(f"There is no agent {home.id!r} in {home.dir}.")
    return loaded


def check_no_undo_is_open(state: AgentState) -> None:
    if undoing := state.history.undoing:
        at = f" --at {undoing.before}" if undoing.before else ""
        raise UsageError(f"An undo was cut off. Finish it first: --undo {state.identity.id}{at}")
