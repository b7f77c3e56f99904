"""Change a stopped agent's tasks without running it, or see what resuming would change."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from agent.jobs.finding import end_all
from agent.run import opening
from agent.run.ledger import Ledger
from agent.run.log import open_log
from agent.run.mirroring import Announce, mirror_of
from agent.run.planfile import read_plan
from agent.run.redo import redoing
from agent.run.replan import Revision, revise
from agent.run.stopping import StopRequest
from agent.settings import Settings
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner
from agent.state.model import AgentState, Stop
from agent.state.outline import counted
from agent.store.catalog import must_load
from agent.store.layout import Home
from agent.store.lease import Lease
from agent.store.recovery import audit
from agent.store.writer import Writer
from agent.world import World


@dataclass(frozen=True)
class Amendment:
    differences: tuple[str, ...]  # in the plan file
    stale: list[dict[str, str | None]]  # the tasks that still are
    reset: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    withdrawn: tuple[str, ...] = ()  # keys of findings


def preview(home: Home, settings: Settings) -> Amendment:
    state = must_load(home).state
    revision = _reread(state, Cleaner(settings.secrets))
    return Amendment(revision.differences, _stale(replay(state, revision.events)))


async def redo(
    home: Home, pattern: str, settings: Settings, world: World, announce: Announce, *, dry_run: bool
) -> Amendment:
    cleaner = Cleaner(settings.secrets)
    with ExitStack() as held:
        lease = Lease(home, settings.stayer_lease_seconds)
        if not dry_run:
            world.disk.make_folder(home.folder)
            while not lease.try_to_take():
                await asyncio.sleep(0.05)
            held.callback(lease.release)
        loaded = must_load(home)
        url = None if dry_run else loaded.state.options.mirror
        mirror = mirror_of(home, url, settings, StopRequest(), announce)
        if mirror and await mirror.catch_up(loaded, world.disk):
            loaded = must_load(home)
        revision = _reread(loaded.state, cleaner)
        state = replay(loaded.state, revision.events)
        redone = redoing(home, loaded.end, state, pattern)
        void = (*redone.reset, *redone.dropped)
        if void and not dry_run:
            audit(home, loaded)
            if mirror:
                await mirror.claim()
            writer = Writer(home, world.disk, lease, loaded)
            held.callback(writer.close)
            await _end_commands(home, state, void)
            log = open_log(home.folder, cleaner)
            ledger = Ledger(loaded.state, writer, world.clock, cleaner, log, None)
            detail = f"{counted(len(redone.reset), 'task')} reset by --redo."
            stop = ev.Stopped(stop=Stop(status="paused", reason="redo", detail=detail, exit_code=3))
            ledger.record(*opening.repairs(loaded.state, loaded.trouble))
            ledger.record(*revision.events, redone, stop)
            ledger.sync()
            writer.keep_evidence(loaded.trouble)
            ledger.checkpoint()
            if mirror:
                await mirror.send(*ledger.synced())
    left = _stale(replay(state, [redone]))
    return Amendment(revision.differences, left, redone.reset, redone.dropped, (*redone.withdrawn,))


def _reread(state: AgentState, cleaner: Cleaner) -> Revision:
    root = Path(state.options.workspace)
    path = root / state.options.plan if state.options.plan else None
    return revise(state, read_plan(path, cleaner) if path and path.exists() else None, root)


def _stale(state: AgentState) -> list[dict[str, str | None]]:
    return [task.shown for task in state.tasks.values() if task.stale]


async def _end_commands(home: Home, state: AgentState, names: tuple[str, ...]) -> None:
    tasks = [state.tasks[name] for name in names]
    tasks += [state.tasks[name] for name in {task.parent for task in tasks} if name in state.tasks]
    jobs = (task.work.job for task in tasks if task.work and task.work.job)
    await end_all(home.folder, jobs)
