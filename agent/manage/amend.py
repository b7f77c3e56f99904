"""Change a stopped agent's tasks without running it, or see what resuming would change."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from agent.api import opening
from agent.api.setup import Arguments, can_reread, options_of
from agent.backends import Backends
from agent.jobs.runner import cancel_all
from agent.manage.redo import redoing
from agent.mirror.sync import Announce, mirror_of
from agent.plan.changes import Revision, revise
from agent.plan.plan_file import read_plan
from agent.runtime.event_log import EventLog
from agent.runtime.logger import open_logger
from agent.settings import Settings
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner
from agent.state.model import AgentState, Stop
from agent.state.words import counted
from agent.stopping import StopRequest
from agent.store.acquire import take_lease
from agent.store.catalog import must_load
from agent.store.layout import Home
from agent.store.lease import Lease
from agent.store.records import Position
from agent.store.recovery import Loaded, audit
from agent.store.writer import Writer


@dataclass(frozen=True)
class PlanChanges:
    differences: tuple[str, ...]  # in the plan file
    stale: list[dict[str, str | None]]  # the tasks that still are
    reset: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    withdrawn: tuple[str, ...] = ()  # keys of findings


def preview(home: Home, given: Arguments, settings: Settings) -> PlanChanges:
    state = must_load(home).state
    revision = _reread(state, given, Cleaner(settings.secrets))
    return PlanChanges(revision.differences, _stale(replay(state, revision.events)))


def preview_redo(home: Home, pattern: str, given: Arguments, settings: Settings) -> PlanChanges:
    return _worked_out(home, must_load(home), pattern, given, Cleaner(settings.secrets))[0]


async def redo(
    home: Home,
    pattern: str,
    given: Arguments,
    settings: Settings,
    backends: Backends,
    announce: Announce,
) -> PlanChanges:
    cleaner, stop = Cleaner(settings.secrets), StopRequest()
    backends.disk.make_folder(home.folder)
    seconds = settings.stayer_lease_seconds
    lease = await take_lease(home, seconds, stop, lambda text: announce(text, ev.Notice))
    with ExitStack() as held:
        held.callback(lease.release)
        loaded = must_load(home)
        mirror = mirror_of(home, loaded.state.options.mirror, settings, stop, announce)
        if mirror and await mirror.catch_up(loaded, backends.disk):
            loaded = must_load(home)
        amendment, revision, redone = _worked_out(home, loaded, pattern, given, cleaner)
        if not (void := (*redone.reset, *redone.dropped)):
            return amendment
        audit(home, loaded)
        if mirror:
            await mirror.claim()
        await _end_commands(home, replay(loaded.state, revision.events), void)
        detail = f"{counted(len(redone.reset), 'task')} reset by --redo."
        paused = ev.Stopped(stop=Stop(status="paused", reason="redo", detail=detail, exit_code=3))
        synced = append(home, lease, loaded, backends, cleaner, *revision.events, redone, paused)
        if mirror:
            await mirror.send(*synced)
    return amendment


def append(
    home: Home,
    lease: Lease,
    loaded: Loaded,
    backends: Backends,
    cleaner: Cleaner,
    *events: ev.Event,
) -> tuple[AgentState, Position]:
    """Record events for an agent that has been loaded and audited, and is not running."""
    with closing(Writer(home, backends.disk, lease, loaded)) as writer:
        log = open_logger(home.folder, cleaner)
        ledger = EventLog(loaded.state, writer, backends.clock, cleaner, log, None)
        ledger.record(*opening.repairs(loaded.state, loaded.problems), *events)
        ledger.sync()
        writer.keep_evidence(loaded.problems)
        ledger.checkpoint()
        return ledger.synced()


def _worked_out(
    home: Home, loaded: Loaded, pattern: str, given: Arguments, cleaner: Cleaner
) -> tuple[PlanChanges, Revision, ev.Redone]:
    revision = _reread(loaded.state, given, cleaner)
    state = replay(loaded.state, revision.events)
    root = Path(given.options.get("workspace", state.options.workspace))
    redone = redoing(home, loaded.end, state, pattern, root)
    void = (redone.reset, redone.dropped, tuple(redone.withdrawn))
    return (
        PlanChanges(revision.differences, _stale(replay(state, [redone])), *void),
        revision,
        redone,
    )


def _reread(state: AgentState, given: Arguments, cleaner: Cleaner) -> Revision:
    options = options_of(given, state, cleaner)  # in a missing workspace, all would seem stale
    root = Path(options.workspace)
    path = root / options.plan if options.plan else None
    return revise(state, read_plan(path, cleaner) if path and can_reread(path) else None, root)


def _stale(state: AgentState) -> list[dict[str, str | None]]:
    return [task.shown for task in state.tasks.values() if task.stale]


async def _end_commands(home: Home, state: AgentState, names: tuple[str, ...]) -> None:
    tasks = [state.tasks[name] for name in names]
    tasks += [state.tasks[name] for name in {task.parent for task in tasks} if name in state.tasks]
    jobs = (task.work.job for task in tasks if task.work and task.work.job)
    await cancel_all(home.folder, jobs)
