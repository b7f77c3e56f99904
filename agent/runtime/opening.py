"""Open an agent for writing: take its lease, load it, catch up from its mirror, and repair it.

A run opens it in this way, and so does whatever changes it between runs, such as `--undo`. Under
the lease, a run then checks whether the agent is due and can go on, and records what has changed.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.redaction import Redactor
from agent.common.settings import Settings
from agent.common.text import as_text
from agent.common.times import format_time
from agent.jobs.runner import cancel_all, is_running
from agent.llm.interface import Backends
from agent.runtime.decisions.approvals import request, request_events
from agent.runtime.event_log import EventLog, Observer
from agent.runtime.prompts import feedback
from agent.runtime.setup import Setup
from agent.state import events as ev
from agent.state.attempt import InTool, Job
from agent.state.model import AGENTS_FILE, AgentState, Stop
from agent.state.queries import is_finished, open_calls, successful_calls
from agent.state.readiness import QUEUED, Role, Scheduler, is_stopped, readiness
from agent.state.stopping import STOPPED, StopRequest
from agent.store.catalog import backups_after_a_clean_stop, next_run_of
from agent.store.checkpoint import Loaded, audit, for_new_agent, load
from agent.store.inbox import Backoff, clear_backoff, read_backoff, write_backoff
from agent.store.layout import AgentPaths
from agent.store.lease import Lease
from agent.store.mirror import Mirror
from agent.store.writer import Writer, hold_lease
from agent.tools.toolbox import MOST_TOOLS, OPTIONAL
from agent.workspace.authors import last_sign_of_work
from agent.workspace.restore import restore_workspace
from agent.workspace.worktree import Worktree

_UNRECORDED = (
    "Part of the journal is lost, so tools or commands may have run with no record of them: "
    "outcome unknown. Look over the workspace. Go on from the last recorded step?"
)
_NOT_REPORTED = {
    "functions",
    "mock",
    "until_given_at",
    "workspace_from_dir",
}  # when they change
_NOT_QUOTED = ("system", "output_schema", "key_checksum")
_NOT_DUE = Stop(status="sleeping", reason="schedule", detail="It is not due.", exit_code=75)


@dataclass
class OpenAgent:
    """This process holds the agent's lease. Nothing is recorded until its log is opened."""

    paths: AgentPaths
    lease: Lease
    found: Loaded | None  # None if nothing has been recorded yet
    mirror: Mirror | None
    backends: Backends
    announce: Callable[..., None]
    held: AsyncExitStack  # it is closed before the lease is released
    is_workspace_restored: bool = False

    @property
    def loaded(self) -> Loaded:
        if self.found is None:
            raise UsageError(f"There is no agent {self.paths.id!r} in {self.paths.dir}.")
        return self.found

    async def restore_workspace(self, given: Mapping[str, Any]) -> None:
        """Bring the workspace up to the file history, if `--mirror-files` calls for that."""
        work = partial(restore_workspace, self.paths, self.loaded.state, given, self.backends.disk)
        for text in await threads.run_to_end(work, may_wait=True):
            self.is_workspace_restored = True
            self.announce(text)

    async def open_log(
        self, state: AgentState, redactor: Redactor, observer: Observer = lambda _: None
    ) -> EventLog:
        """Claim the agent in its mirror, and record its repairs, or a new agent's first state."""
        paths, found = self.paths, self.found
        state = replace(state, identity=replace(state.identity, id=paths.id))

        def open_log() -> EventLog:
            stored = found or for_new_agent(paths, state)
            writer = Writer(paths, self.backends.disk, self.lease, stored, self.announce)
            self.held.push_async_callback(threads.run_to_end, writer.close)
            log = EventLog(state, writer, self.backends.clock, redactor, observer)
            log.record(*_repairs(found) if found else [ev.StateSnapshot(state=state)])
            log.record(*self._end_of_work(state))
            return log

        if self.mirror:
            await self.mirror.claim()
        return await threads.run_to_end(open_log)

    async def restore_worktree(self) -> None:
        """Check out the agent's branch, if it has one and its worktree is not there."""
        if not (branch := self.loaded.state.options.branch):
            return
        if await threads.run_to_end(Worktree(branch).make, may_wait=True):
            self.announce(f"There was no worktree, so it is made from {branch.name} as committed.")

    @asynccontextmanager
    async def recording(
        self, redactor: Redactor, cancel: Iterable[Job] = ()
    ) -> AsyncIterator[EventLog]:
        """Record events between runs. An agent that a person has stopped stays stopped."""
        loaded = self.loaded
        audit(self.paths, loaded)
        log = await self.open_log(loaded.state, redactor)
        await cancel_all(self.paths.folder, cancel)
        yield log
        if is_stopped(loaded.state) and not is_stopped(log.state) and log.state.stop:
            log.record(ev.Stopped(stop=replace(STOPPED, detail=log.state.stop.detail)))
        await log.write(lambda: log.writer.keep_damaged_files(loaded.problems))
        await log.checkpoint()
        if self.mirror:
            await self.mirror.send(*log.synced())

    def _end_of_work(self, state: AgentState) -> Iterator[ev.Event]:
        """Date a crashed run's last work first, since any other event would pass for later work."""
        history = state.history
        if not (history.head and (history.active or history.written)):
            return
        if self.is_workspace_restored:  # what the mirror lacked was not deleted by a task
            yield ev.FilesRecorded(head=history.head, number=history.number)
        elif not history.until and (
            until := last_sign_of_work(self.paths, state, self.lease.predecessor)
        ):
            yield ev.WorkEnded(until=until)


@asynccontextmanager
async def open_agent(
    paths: AgentPaths,
    settings: Settings,
    backends: Backends,
    announce: Callable[..., None],
    stop: StopRequest | None = None,
    *,
    given: Mapping[str, Any] | None = None,
    role: Role = "run",
    is_new: bool = False,
) -> AsyncIterator[OpenAgent]:
    """Hold the agent's lease for the block. The `given` options may name its mirror."""
    stop, given, disk = stop or StopRequest(), given or {}, backends.disk
    named = given.get("mirror")

    def load_local() -> Loaded | None:
        return load(paths, None if role == "run" else backups_after_a_clean_stop(paths))

    def mirror_at(url: str, local: Loaded | None) -> Mirror:
        moves = given.get("temporal") or (local and local.state.options.temporal)
        make, is_required = bool(named) and role != "temporal", bool(moves) or role == "temporal"
        return Mirror(paths, url, settings, stop, announce, make=make, is_required=is_required)

    holding = hold_lease(paths, disk, settings.stayer_lease_seconds, stop, announce)
    async with holding as lease, AsyncExitStack() as held:
        try:
            found, is_unreadable = await threads.run(load_local), False
        except UsageError:
            if named in (None, "off") or paths.checkpoint.exists():
                raise
            found, is_unreadable = None, True  # what is left of a deleted folder
        url = named or (found.state.options.mirror if found else None)
        mirror = await threads.run(partial(mirror_at, url, found)) if url and url != "off" else None
        is_restored = mirror and not is_new and await mirror.catch_up(found, disk)
        if found and mirror and role == "temporal" and not mirror.has_a_manifest:
            raise Pause("mirror", f"The mirror {url} lacks it, and the copy here may be old.")
        if is_restored:
            clear_backoff(paths)  # it has gone on elsewhere, or was queued again there
        if is_restored or is_unreadable:
            found = await threads.run(partial(load, paths))
        yield OpenAgent(paths, lease, found, mirror, backends, announce, held)


def refusal(
    paths: AgentPaths, loaded: Loaded, now: datetime, *, queue: str | None, has_crashed: bool
) -> Stop | None:
    """Return why a worker of this queue may not run the agent now, or None if it may.

    A person may have stopped the agent, or another worker run it, since the worker looked.
    """
    planned = next_run_of(paths, loaded)
    if not planned.is_on(queue):
        return _NOT_DUE
    if not planned.is_due(now):
        clear_backoff(paths)  # it has gone on elsewhere since
        return _NOT_DUE
    earlier = backoff = read_backoff(paths)
    if has_crashed and (backoff := _after_a_crash(paths, loaded.state, earlier, now)) != earlier:
        write_backoff(paths, backoff)
    if not backoff.holds(now):
        return None
    if backoff == earlier:
        return _NOT_DUE
    return Stop(status="paused", reason="backoff", detail=backoff.detail, exit_code=75)


@contextmanager
def marked_as_importing(paths: AgentPaths) -> Iterator[None]:
    """Leave a mark if the process dies in the block, since the journal would show nothing."""
    with suppress(OSError):
        paths.importing.touch(0o600)
    try:
        yield
    finally:
        with suppress(OSError):
            paths.importing.unlink()


def unchanged_stop(
    paths: AgentPaths, loaded: Loaded, setup: Setup, now: datetime, *, attended: bool
) -> Stop | None:
    """Return the last stop, if nothing has changed that could lift it.

    An agent that cannot go on is then left byte for byte as it is, however often it is resumed.
    """
    state, problems, stop = loaded.state, loaded.problems, loaded.state.stop
    untouched = loaded.settled and not (problems.faults or problems.remarks)
    if not (stop and untouched and setup.options == state.options) or setup.revision.events:
        return None
    if setup.given.accept_changes and (state.watched.script_changes or stop.reason == "unverified"):
        return None
    if now < state.updated_at:  # the clock was set back, so its waits may have to move
        return None
    if setup.choice and setup.choice.connection != state.connection:
        return None
    if setup.given.role == "submit" and stop.reason not in ("done", "task"):
        return stop if stop == QUEUED else None
    ready = readiness(state, now)
    # Only its scheduler can say whether a cluster job has ended.
    all_run = all(job.executor == "local" and is_running(paths.folder, job) for job in ready.jobs)
    is_waiting = not ready.is_due and all_run
    if stop.status == "sleeping":
        is_asleep = is_waiting and not ready.can_go_on and (ready.until or ready.jobs)
        return stop if setup.given.no_wait and is_asleep else None
    is_reported = is_finished(state) and (paths.folder / "report.md").exists()
    still_holds = {
        "done": is_reported,
        "unverified": is_reported and not state.watched.script_changes,  # one may be restored
        "task": state.cycle.next_at is None,
        "approval": is_waiting and not attended,
        "question": is_waiting and not attended,
        "budget": is_waiting,
        "deadline": all_run,
    }
    return stop if still_holds.get(stop.reason) else None


def run_started(setup: Setup, tool_names: tuple[str, ...]) -> ev.RunStarted:
    why_none = "the worker sets it up" if setup.given.role == "submit" else "no task needs a model"
    return ev.RunStarted(
        options=setup.options,
        connection=setup.choice.connection if setup.choice else None,
        why=setup.choice.why if setup.choice else why_none,
        instructions=setup.instructions,
        context_files=setup.context_files,
        tool_names=tool_names,
        changes=(*setup.remarks, *_changes(setup, tool_names)),
    )


def _repairs(loaded: Loaded) -> Iterator[ev.Event]:
    state, problems = loaded.state, loaded.problems
    if problems.edited or problems.migrated or problems.bad_segments:
        yield ev.StateSnapshot(state=state)
    for note in (*problems.faults, *problems.remarks):
        yield ev.Repaired(note=note)
    if problems.unrecorded:
        next_up = (*state.tasks.in_progress(), *Scheduler().ready(state, state.updated_at))
        task = next((task for task in next_up if not task.is_sweep), None)
        question = _UNRECORDED + (f" Denying holds up the task {task.id}." if task else "")
        yield from request_events(state, request("unrecorded", task, question))
        yield ev.Noted(text=feedback.STEPS_LOST)


def _after_a_crash(
    paths: AgentPaths, state: AgentState, backoff: Backoff, now: datetime
) -> Backoff:
    """Count a worker's crash against this agent, but only if its own code was running."""
    if paths.importing.exists():
        paths.importing.unlink()
        return backoff.after_crash("Its tools file was being imported.", now)
    in_a_tool = (task for task in state.tasks.in_progress() if task.phase == InTool())
    if not (running := [call for task in in_a_tool for call in open_calls(state, task.id)[:1]]):
        return Backoff()
    latest = max(call.number for call in running)
    repeats = sum(task.attempt.crashes for task in state.tasks.in_progress() if task.attempt)
    if (latest, repeats) <= (backoff.call, backoff.repeats):  # it has been counted
        return backoff
    worked = {one.name for one in successful_calls(state.transcript) if one.number > backoff.call}
    if (names := {call.name for call in running}) <= worked:
        backoff = Backoff()
    cause = f"Its tool {', '.join(sorted(names))} was running."
    return replace(backoff.after_crash(cause, now), call=latest, repeats=repeats)


def _changes(setup: Setup, tool_names: tuple[str, ...]) -> Iterator[str]:
    state = setup.state
    if len(tool_names) == MOST_TOOLS and (
        unused := set(filter(setup.options.offers, OPTIONAL))
        - {*tool_names, *setup.options.without}
    ):
        yield f"Left out, at the limit of {MOST_TOOLS} tools: {', '.join(sorted(unused))}"
    if not state.tool_names:  # it has never run
        return
    before = state.options.model_dump(exclude=_NOT_REPORTED)
    after = setup.options.model_dump(exclude=_NOT_REPORTED)
    if state.connection and setup.choice:
        before |= state.connection.model_dump(exclude={"keyed", "window"})
        after |= setup.choice.connection.model_dump(exclude={"keyed", "window"})
    for name, value in after.items():
        if value != before[name]:
            how = "." if name in _NOT_QUOTED else f": {_say(before[name])} -> {_say(value)}"
            yield f"Changed {name.replace('_', '-')}{how}"
    if added := [name for name in tool_names if name not in state.tool_names]:
        yield f"Tools added: {', '.join(added)}"
    if removed := [name for name in state.tool_names if name not in tool_names]:
        yield f"Tools removed: {', '.join(removed)}"
    if setup.instructions != state.instructions:
        yield "The instructions have changed."
    if setup.context_files.instructions != state.context_files.instructions:
        yield f"What the prompt has of {AGENTS_FILE} has changed."
    if setup.context_files.skills != state.context_files.skills:
        yield "The list of skills has changed."
    yield from setup.revision.differences


def _say(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_say, value)) or "none"
    if isinstance(value, datetime):
        return format_time(value)
    if isinstance(value, dict):
        return str(value["name"]) if "key_checksum" in value else as_text(value)
    return "none" if value in (None, "") else str(value)
