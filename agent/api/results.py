"""Show a caller how a run ended, where it stands, and which events it has had."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, cast, get_args

from typing_extensions import TypeVar

from agent.common import threads
from agent.common.errors import Pause, PauseReason, UsageError
from agent.common.text import tally
from agent.common.times import format_time
from agent.state import queries
from agent.state.attempt import handle_of
from agent.state.conclusion import answer_of, warnings_of
from agent.state.events import Event, RunStarted, Stopped
from agent.state.limits import Limit, limits
from agent.state.model import AgentState, Stop
from agent.state.task import Task
from agent.store.checkpoint import Loaded
from agent.store.journal import POLL_SECONDS, later_events, stored_events
from agent.store.layout import AgentPaths
from agent.store.lease import live_holder

if TYPE_CHECKING:
    from agent.tools.context import OutputType

Output = TypeVar("Output", default=Any, covariant=True)
BATCH = 100


@dataclass(frozen=True)
class Outcome(Generic[Output]):
    status: str  # completed, failed, paused, sleeping, interrupted or crashed
    reason: str  # one word, such as approval, budget or SIGINT
    detail: str
    exit_code: int
    id: str | None = None
    result: str | None = None  # of the last task that has one
    tasks: list[dict[str, Any]] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)
    requests: list[dict[str, Any]] = field(default_factory=list)  # those that await an answer
    report: Path | None = None
    wake_at: datetime | None = None
    warnings: list[str] = field(default_factory=list)  # of skipped work, or a changed check
    answer: str | None = None  # the review's, a model's last, or `result`; at a limit, the account
    output: Output | None = None  # the typed result, once the work is done
    branch: dict[str, str] | None = None  # of --worktree, with the commands to review and merge it


class Progress:
    """This is a read-only view of an agent, cheap to make. Tasks are as in `Outcome.tasks`."""

    def __init__(self, state: AgentState) -> None:
        self._state = state
        self.id: str = state.identity.id
        self.goal: str = state.goals[-1]
        self.model: str | None = state.connection.model if state.connection else None
        self.parallel: int = state.options.parallel
        self.steps: int = state.usage.steps
        self.tokens: int = state.usage.tokens
        self.cycle: int = state.cycle.number
        self.next_cycle_at: datetime | None = state.cycle.next_at
        self.tasks_total: int = len(state.tasks)

    @property
    def tasks_done(self) -> int:
        return self._state.tasks.count_done

    @property
    def finished(self) -> bool:
        return queries.is_finished(self._state)

    @property
    def limits(self) -> list[Limit]:
        return limits(self._state)

    @property
    def window(self) -> str | None:
        """Say which context window applies, if the agent uses a model on a server."""
        return queries.window_text(self._state) if queries.has_a_server(self._state) else None

    def task(self, id: str) -> dict[str, Any] | None:
        return task.shown if (task := self._state.tasks.get(id)) else None

    def tasks(self) -> list[dict[str, Any]]:
        return [task.shown for task in self._state.tasks.values()]

    def active(self) -> list[str]:
        """List the ids of the tasks in progress."""
        return [task.id for task in self._state.tasks.in_progress()]

    def activity(self, id: str) -> str:
        """Say what a task in progress is doing, in a few words for a person."""
        return _activity(self._state, self._state.tasks[id])

    def position(self, id: str) -> int:
        """Return a task's place in the order of starting, from 1. Members of sweeps count."""
        tasks = self._state.tasks
        turn = tasks[id].turn
        later = sum(task.turn > turn for task in (*tasks.in_progress(), *tasks.latest_done()))
        if turn and later == self._state.tasks_started - turn and tasks[id].status != "pending":
            return len(tasks) - tasks.count("pending") - later  # without reading every task
        return 1 + sum(task.status != "pending" and task.turn < turn for task in tasks.values())

    def counts(self, sweep: str) -> Counter[str]:
        """Count how many of a sweep's members have each status."""
        return self._state.tasks.statuses(sweep)


class EventStream:
    """This reads an agent's events on demand, and so holds few however far behind it is."""

    def __init__(self, events: Iterator[Event | None], check_may_block: Callable[[], None]) -> None:
        self._events, self._check_may_block = events, check_may_block
        self._ready, self._has_ended = deque[Event](), False
        self._reading: asyncio.Future[None] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not (self._ready or self._has_ended):
            self._read()
            if not (self._ready or self._has_ended):
                self._check_may_block()
                time.sleep(POLL_SECONDS)
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """Return the next event. Cancelling this, as a timeout does, loses no event."""
        while self._reading or not (self._ready or self._has_ended):
            self._reading = self._reading or threads.run(self._read)
            await asyncio.wait([self._reading])
            finished, self._reading = self._reading, None
            finished.result()
            if not (self._ready or self._has_ended):
                await asyncio.sleep(POLL_SECONDS)
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    def _read(self) -> None:
        for event in self._events:
            if event:
                self._ready.append(event)
            if not event or len(self._ready) >= BATCH:
                return
        self._has_ended = True


def not_queued(outcome: Outcome) -> Exception:
    """Turn any other ending of `submit` into an error, since that returns only an id."""
    if outcome.reason in get_args(PauseReason):
        return Pause(cast(PauseReason, outcome.reason), outcome.detail)
    if outcome.id is None and outcome.status != "interrupted":
        return UsageError(outcome.detail)
    detail = f"It was not queued: {outcome.status} ({outcome.reason}). {outcome.detail}"
    return Pause("stopped", detail.strip())


def outcome_of(
    stop: Stop, paths: AgentPaths, state: AgentState | None, output_type: "OutputType | None"
) -> Outcome:
    """Say how a run ended. There is an id only for a stored agent, and details only with state."""
    id = paths.id if state or (paths.id and paths.checkpoint.exists()) else None
    outcome: Outcome = Outcome(stop.status, stop.reason, stop.detail, stop.exit_code, id)
    if state is None:
        return outcome
    output, warnings = None, warnings_of(state)
    if output_type and state.recovery.output and queries.is_finished(state):
        try:
            output = output_type.parse(state.recovery.output)
        except ValueError as error:
            warnings.append(f"The stored result no longer fits the output's type: {error}.")
    return replace(
        outcome,
        result=queries.last_result(state),
        tasks=[task.shown for task in state.tasks.values()],
        findings={key: finding.value for key, finding in state.findings.items()},
        requests=[request.shown for request in queries.unanswered(state)],
        report=paths.folder / "report.md" if stop.has_a_report else None,
        wake_at=queries.wake_at(state),
        warnings=warnings,
        output=output,
        answer=answer_of(state),
        branch=state.options.branch.shown if state.options.branch else None,
    )


def events_of(
    load: Callable[[], tuple[AgentPaths, Loaded]],
    is_starting: Callable[[], bool],
    after: int,
    wait: bool,
) -> Iterator[Event | None]:
    """Yield events, or None to wait. A run here that `is_starting` may have no lease yet."""
    while True:
        may_appear = is_starting()
        try:
            paths, loaded = load()
            break
        except UsageError:
            if not may_appear:
                raise
        yield None
    stop = loaded.state.stop

    def goes_on() -> bool:
        has_ended = stop and stop.status in ("completed", "failed")
        is_awaited = wait and not has_ended and paths.journal.exists()
        return bool(is_starting() or is_awaited or live_holder(paths))

    yield from stored_events(paths, loaded.end, after)
    for event in later_events(paths, loaded.end, goes_on):
        if isinstance(event, RunStarted | Stopped):
            stop = event.stop if isinstance(event, Stopped) else None
        yield event


def _activity(state: AgentState, task: Task) -> str:
    is_command = task.kind == "command"
    if job := task.job:
        number = f"job {job.native_id}: " if job.native_id else ""
        return number + (task.description if task.parent and is_command else job.command)
    if awaited := queries.awaited_job(state, task):
        return f"waiting for {handle_of(awaited)}: {awaited.command}"
    if task.wake_at:
        return f"sleeping until {format_time(task.wake_at)}"
    if any(request.task_id == task.id for request in queries.unanswered(state)):
        return "waiting for you"
    if queries.awaits_a_delegate(state, task):
        return "waiting for the tasks that it has delegated"
    if task.is_sweep:
        return tally(state.tasks.statuses(task.id))
    calls = queries.open_calls(state, task.id)
    return calls[0].name if calls else "starting" if is_command else "waiting for the model"
