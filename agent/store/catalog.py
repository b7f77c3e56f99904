"""The agents in a folder. It only reads, so it works while they run."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from agent.errors import UsageError
from agent.fs import Disk
from agent.state.apply import replay
from agent.state.model import AgentState
from agent.state.queries import count_done, is_planning, unanswered, wake_at
from agent.store.checkpoint import UnreadableError, read_document
from agent.store.head import read_head
from agent.store.inbox import Inbox
from agent.store.layout import Home, scan
from agent.store.lease import Holder, live_holder
from agent.store.ownership import is_agent as is_agent
from agent.store.recovery import Loaded, load


@dataclass(frozen=True)
class Summary:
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


Listed = tuple[Summary, AgentState | None]  # without a state if it is beyond repair


def summaries(dir: Path) -> list[Summary]:
    """Newest first."""
    found = []
    for name, backups in scan(dir).items():
        home = Home(dir, name)
        if summary := _at_a_glance(home, backups):
            found.append(summary)
        elif listed := _read(home, backups):
            found.append(listed[0])
    return sorted(found, key=_age, reverse=True)


def of_user(agents: list[Summary], user: str | None) -> list[Summary]:
    """With those whose user is not known: opening one checks that."""
    return [one for one in agents if user is None or one.user in (user, None)]


def check_user(state: AgentState, user: str | None) -> None:
    if user not in (None, state.identity.user):
        raise UsageError(f"Agent {state.identity.id} belongs to another user, and not to {user}.")


def agents_in(dir: Path) -> list[Listed]:
    """Newest first."""
    found = (_read(Home(dir, name), backups) for name, backups in scan(dir).items())
    return sorted(filter(None, found), key=lambda listed: _age(listed[0]), reverse=True)


def _at_a_glance(home: Home, backups: list[int]) -> Summary | None:
    """Most agents stopped cleanly, and their checkpoint says it all, at a third of the cost."""
    try:
        state, edited = read_document(home.checkpoint)
    except (UnreadableError, UsageError, OSError):
        return None
    if edited or not (stop := state["stop"]) or state["identity"]["id"] != home.id:
        return None
    cover, head, tasks = state["checkpoint"], read_head(home.journal), state["tasks"]
    is_latest = head and head.seq == cover["journal"]["seq"] and [cover["number"]] >= backups[:1]
    waits = any(task.get("work") and task["work"]["wake_at"] for task in tasks)
    excused = any(task.get("allow_failure") and task["status"] == "failed" for task in tasks)
    if (
        not is_latest
        or waits
        or excused
        or state["cycle"]["next_at"]
        or state["quirks"]["not_before"]
        or Inbox(home, Disk()).waiting()
    ):
        return None
    how = (stop["status"], stop["reason"], stop["detail"])
    done = sum(task["status"] in ("completed", "skipped") for task in tasks)
    at = datetime.fromisoformat(state["updated_at"])
    user, stale = state["identity"]["user"], sum(bool(task.get("stale")) for task in tasks)
    return Summary(home.id, state["goals"][-1], *how, None, done, len(tasks), at, user, stale)


def _age(summary: Summary) -> tuple[datetime, str]:
    return summary.updated_at, summary.id


def _read(home: Home, backups: list[int]) -> Listed | None:
    if not is_agent(home, backups):
        return None
    holder = live_holder(home)  # first: a run that ends in between must not look crashed
    try:
        loaded = load(home, backups)
    except UsageError as error:
        newest = home.checkpoint if home.checkpoint.exists() else home.dir
        at = datetime.fromtimestamp(newest.stat().st_mtime, UTC)
        return Summary(home.id, "", "damaged", "unreadable", str(error), None, 0, 0, at), None
    return (summary_of(home, loaded, holder), loaded.state) if loaded else None


def summary_of(home: Home, loaded: Loaded, earlier_holder: Holder | None = None) -> Summary:
    """As it will be once its inbox is read."""
    state = replay(loaded.state, Inbox(home, Disk()).unread(loaded.state))
    due, at = wake_at(loaded.state), loaded.state.updated_at
    running = state.stop is None and (earlier_holder or live_holder(home))
    status, reason, detail = ("running", None, "") if running else _how_it_stopped(loaded, state)
    if running and due and due > datetime.now(UTC):
        status = "sleeping"
    done, total, goal = count_done(state), len(state.tasks), state.goals[-1]
    user, stale = state.identity.user, sum(bool(task.stale) for task in state.tasks.values())
    return Summary(home.id, goal, status, reason, detail, due, done, total, at, user, stale)


def _how_it_stopped(loaded: Loaded, state: AgentState) -> tuple[str, str | None, str]:
    stop = loaded.state.stop
    if loaded.problems.unrecorded:
        return "damaged", "journal", " ".join(loaded.problems.faults)
    if stop is None:
        return "crashed", "killed", "The process ended without a word."
    if stop.status == "completed" and count_done(loaded.state) < len(loaded.state.tasks):
        return "paused", "edited", "A hand edit left tasks to do."
    if stop.status == "completed" and is_planning(state):
        return "paused", "told", "It has a further goal, and is ready to go on."
    if stop.reason in ("approval", "question"):
        if not (waiting := unanswered(state)):
            return "paused", "answered", "It has been answered, and is ready to go on."
        reason = "question" if waiting[0].kind == "question" else "approval"
        return "paused", reason, waiting[0].question
    return stop.status, stop.reason, stop.detail


def find(dir: Path, part: str) -> Home:
    """The agent with this id, or the only one whose id starts or ends so."""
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
    if not (agents := of_user(summaries(dir), user)):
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
