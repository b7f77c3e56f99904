"""`--redo`: reset tasks of a stopped agent, or see what that, or resuming, would change."""

from dataclasses import dataclass

from agent.manage.selection import redone
from agent.plan.changes import revise
from agent.plan.plan_file import can_reread, read_plan
from agent.runtime.opening import OpenAgent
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


class Redo:
    def __init__(
        self, home: Home, loaded: Loaded, options: Options, cleaner: Cleaner, pattern: str | None
    ) -> None:
        """The plan file is reread first, as by a resume. With no `pattern`, nothing is reset."""
        check_no_undo_is_open(loaded.state)
        path = options.root / options.plan if options.plan else None
        plan = read_plan(path, cleaner) if path and can_reread(path) else None
        self._cleaner, self._revision = cleaner, revise(loaded.state, plan, options.root)
        self._state = replay(loaded.state, self._revision.events)
        self._redone = None
        if pattern is not None:
            self._redone = redone(home, loaded.end, self._state, pattern, options.root)

    def preview(self) -> PlanChanges:
        differences = self._revision.differences
        if not (event := self._redone):
            return PlanChanges(differences, _stale(self._state))
        stale = _stale(replay(self._state, [event]))
        return PlanChanges(differences, stale, event.reset, event.dropped, tuple(event.withdrawn))

    async def apply(self, agent: OpenAgent) -> PlanChanges:
        state, event = self._state, self._redone
        if event and (void := {*event.reset, *event.dropped}):
            affected = void | {state.tasks[name].parent for name in void}
            begun = (task for task in state.tasks.in_progress() if task.id in affected)
            jobs = [job for task in begun for job in live_jobs(state, task)]
            stopped = paused_by("redo", f"{counted(len(event.reset), 'task')} reset by --redo.")
            async with agent.recording(self._cleaner, cancel=jobs) as log:
                log.record(*self._revision.events, event, stopped)
        return self.preview()


def paused_by(reason: str, detail: str) -> ev.Stopped:
    return ev.Stopped(stop=Stop(status="paused", reason=reason, detail=detail, exit_code=3))


def _stale(state: AgentState) -> list[dict[str, str | None]]:
    return [task.shown for task in state.tasks.values() if task.stale]
