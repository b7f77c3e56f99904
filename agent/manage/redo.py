"""`--redo`: reset tasks of a stopped agent, or see what that, or resuming, would change."""

from collections.abc import Callable
from dataclasses import dataclass

from agent.manage.offline import OpenAgent
from agent.manage.selection import redone
from agent.plan.changes import Revision, revise
from agent.plan.plan_file import can_reread, read_plan
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner
from agent.state.model import AgentState, Stop
from agent.state.options import Options
from agent.state.queries import live_jobs
from agent.state.words import counted
from agent.store.catalog import check_no_undo_is_open
from agent.store.layout import Home
from agent.store.recovery import Loaded


@dataclass(frozen=True)
class PlanChanges:
    differences: tuple[str, ...]  # in the plan file
    stale: list[dict[str, str | None]]  # the tasks that still are
    reset: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    withdrawn: tuple[str, ...] = ()  # keys of findings


@dataclass(frozen=True)
class Redo:
    home: Home
    cleaner: Cleaner
    options_of: Callable[[AgentState], Options]  # as a resume would have them

    def preview(self, loaded: Loaded, pattern: str | None) -> PlanChanges:
        return self._changes(loaded, pattern)[0]

    async def apply(self, agent: OpenAgent, pattern: str) -> PlanChanges:
        changes, events = self._changes(agent.loaded, pattern)
        if void := {*changes.reset, *changes.dropped}:
            state = replay(agent.loaded.state, events[:-1])
            affected = void | {state.tasks[name].parent for name in void}
            begun = (task for task in state.tasks.in_progress() if task.id in affected)
            jobs = [job for task in begun for job in live_jobs(state, task)]
            detail = f"{counted(len(changes.reset), 'task')} reset by --redo."
            stop = Stop(status="paused", reason="redo", detail=detail, exit_code=3)
            await agent.append(self.cleaner, *events, ev.Stopped(stop=stop), cancel=jobs)
        return changes

    def _changes(self, loaded: Loaded, pattern: str | None) -> tuple[PlanChanges, list[ev.Event]]:
        check_no_undo_is_open(loaded.state)
        options = self.options_of(loaded.state)  # it refuses a workspace that is missing
        revision = self._reread(loaded.state, options)
        state = replay(loaded.state, revision.events)
        if pattern is None:
            return PlanChanges(revision.differences, _stale(state)), []
        event = redone(self.home, loaded.end, state, pattern, options.root)
        void = (event.reset, event.dropped, tuple(event.withdrawn))
        changes = PlanChanges(revision.differences, _stale(replay(state, [event])), *void)
        return changes, [*revision.events, event]

    def _reread(self, state: AgentState, options: Options) -> Revision:
        path = options.root / options.plan if options.plan else None
        plan = read_plan(path, self.cleaner) if path and can_reread(path) else None
        return revise(state, plan, options.root)


def _stale(state: AgentState) -> list[dict[str, str | None]]:
    return [task.shown for task in state.tasks.values() if task.stale]
