"""`--undo`: put the files back as they were before a task, and reset the tasks since.

Its start is journaled with a snapshot. All that it writes follows from that snapshot, so doing it
again finishes what a crash has cut off.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agent import threads
from agent.file_history.authors import Authors, last_sign_of_work
from agent.file_history.compare import Comparer
from agent.file_history.coverage import not_covered
from agent.file_history.edits import changed_by_others
from agent.file_history.entry import Step
from agent.file_history.git import what_stays
from agent.file_history.history import History, Snapshot, stored_history
from agent.file_history.presence import Presence
from agent.file_history.restore import Restorer
from agent.file_history.undo_plan import UndoPlan, not_yet_stored, plan_undo
from agent.fs import Disk
from agent.jobs.runner import cancel_all
from agent.manage.redo import paused_by
from agent.manage.selection import reset_of
from agent.manage.undo_point import undo_point
from agent.runtime.opening import OpenAgent
from agent.state import events as ev
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.state.options import Options
from agent.state.queries import live_jobs
from agent.state.words import counted
from agent.store.catalog import check_no_undo_is_open
from agent.store.layout import Home
from agent.store.lease import Holder, holder_of
from agent.store.recovery import Loaded

CUT_OFF = "An undo was cut off. Run the same --undo again to finish it."


@dataclass(frozen=True)
class Undone:
    """Paths are relative to the workspace, and that of a folder ends in /."""

    restored: tuple[str, ...]
    removed: tuple[str, ...]
    left: dict[str, str]  # the paths that it leaves alone, each with the cause
    others: tuple[str, ...]  # the files that have changed only outside its calls and commands
    not_covered: str  # words for what the history leaves out
    reset: tuple[str, ...]
    dropped: tuple[str, ...]
    withdrawn: tuple[str, ...]  # keys of findings
    unrecorded: tuple[str, ...]  # reset tasks that ran while no history was kept
    warning: str  # of what it cannot take back: commits, and processes left running; or empty
    saved_in: Path | None  # copies of what it overwrites or removes


class Undo:
    def __init__(
        self, home: Home, loaded: Loaded, options: Options, cleaner: Cleaner, at: str | None
    ) -> None:
        self._home, self._root = home, options.root
        self._end, self._state = loaded.end, loaded.state
        self._cleaner, self._history = cleaner, stored_history(home, loaded.state)
        self._comparer = Comparer(self._history, options, home, cleaner)
        if (begun := self._state.history.undoing) and begun.before != at:
            check_no_undo_is_open(self._state)
        self._point = begun or replace(
            undo_point(home, loaded, self._history, at), saved_as=_next_number(home.undone)
        )

    def preview(self) -> Undone:
        return self._summary(
            *self._plan(self._history.assume, self._authors(holder_of(self._home)))
        )

    async def apply(self, agent: OpenAgent) -> Undone:
        disk, history = agent.backends.disk, self._history
        authors = self._authors(agent.lease.predecessor)
        await cancel_all(self._home.folder, live_jobs(self._state))
        save = partial(history.save, disk=disk, check_stop=lambda: None)
        plan, redone = await threads.run(partial(self._plan, save, authors))
        undone = self._summary(plan, redone)
        if not (plan.wanted or redone.reset or redone.dropped or self._state.history.undoing):
            return replace(undone, saved_in=None)
        async with agent.recording(self._cleaner) as log:
            if not self._state.history.undoing:
                cut_off = paused_by("undo", CUT_OFF)
                log.record(_recorded(history), ev.UndoStarted(undoing=self._point), cut_off)
            await log.before_effect()
            presence = Presence(self._home, self._root)  # for the agents that share the workspace
            presence.enter()
            left = await threads.run(partial(self._put_back, plan, disk))
            presence.leave()
            undone = replace(
                undone,
                restored=tuple(one for one in undone.restored if one.rstrip("/") not in left),
                removed=tuple(one for one in undone.removed if one.rstrip("/") not in left),
                left=undone.left | left,
            )
            paths = plan.wanted.keys() - left.keys()
            await threads.run(lambda: save(self._as_undone(paths)))
            scripts = tuple(s.path for s in self._state.watched.script_changes if s.path in paths)
            stopped = paused_by("undo", f"{counted(len(redone.reset), 'task')} reset by --undo.")
            log.record(_recorded(history), redone, ev.UndoFinished(scripts=scripts), stopped)
        return undone

    def _authors(self, holder: Holder | None) -> Authors:
        """`holder` is the process that died with the agent, if one did."""
        return Authors.of(self._state.history, last_sign_of_work(self._home, self._state, holder))

    def _plan(
        self, take: Callable[[Snapshot], None], authors: Authors
    ) -> tuple[UndoPlan, ev.Redone]:
        state, history, point = self._state, self._history, self._point
        if not state.history.undoing:
            take(self._comparer.workspace(authors))
            if paths := not_yet_stored(history, point.number):
                take(self._comparer.paths(paths, Authors()))
        plan = plan_undo(history, point.number)
        names = (*point.task_ids, *sorted(plan.task_ids), *state.history.active)
        names += tuple(task.id for task in state.tasks.in_progress() if live_jobs(state, task))
        names = tuple(name for name in dict.fromkeys(names) if name in state.tasks)
        self._point = replace(point, task_ids=names)
        return plan, reset_of(self._home, self._end, state, names).model_copy(update={"undo": True})

    def _summary(self, plan: UndoPlan, redone: ev.Redone) -> Undone:
        tree, wanted = self._history.tree, plan.wanted
        warnings = self._state.history.warning, what_stays(self._root, self._point.branches)

        def shown(path: str) -> str:
            return path + "/" * (wanted[path] or tree[path]).is_folder

        return Undone(
            restored=tuple(shown(path) for path, entry in wanted.items() if entry),
            removed=tuple(shown(path) for path, entry in wanted.items() if not entry),
            left=plan.left,
            others=tuple(changed_by_others(self._history, self._point.number)),
            not_covered=not_covered(tree),
            reset=redone.reset,
            dropped=redone.dropped,
            withdrawn=tuple(redone.withdrawn),
            unrecorded=_unrecorded(self._state, self._history, redone),
            warning=" ".join(filter(None, warnings)),
            saved_in=self._copies if self._to_copy(plan) else None,
        )

    @property
    def _copies(self) -> Path:
        return self._home.undone.resolve() / str(self._point.saved_as or self._history.number)

    def _to_copy(self, plan: UndoPlan) -> list[str]:
        tree = self._history.tree
        return [path for path in plan.wanted if path in tree and not tree[path].is_folder]

    def _put_back(self, plan: UndoPlan, disk: Disk) -> dict[str, str]:
        """Returns what it could not write, each with the cause."""
        history, tree, uncopied = self._history, self._history.tree, dict[str, str]()
        if paths := self._to_copy(plan):
            disk.make_folder(self._copies)
            copier = Restorer(history, disk, self._copies, keep_times=True)
            copier.restore({path: tree[path] for path in paths if not tree[path].omitted})
            copier.move_in(self._root, {path: tree[path] for path in paths if tree[path].omitted})
            uncopied = {path: f"it could not be saved: {why}" for path, why in copier.left.items()}
        restorer = Restorer(history, disk, self._root, lambda p: [tree[p]] if p in tree else [])
        restorer.restore({path: one for path, one in plan.wanted.items() if path not in uncopied})
        return uncopied | restorer.left

    def _as_undone(self, paths: set[str]) -> Snapshot:
        snapshot = self._comparer.workspace(Authors(written=dict.fromkeys(paths, ())))
        own = {p: s.changes.pop(p) for s in snapshot.steps for p in paths & s.changes.keys()}
        undo = Step(self._history.number + 1, "undo", (), own, self._point.number)
        snapshot.steps = [step for step in (*snapshot.steps, undo) if step.changes]
        return snapshot


def _unrecorded(state: AgentState, history: History, redone: ev.Redone) -> tuple[str, ...]:
    recorded = state.history.unrecorded_turns if state.options.history else state.tasks_started
    known = {name for step in history.steps for name in step.task_ids}
    tasks = state.tasks.named((*redone.reset, *redone.dropped))
    return tuple(t.id for t in tasks if 0 < t.turn <= recorded and t.recorded_as not in known)


def _next_number(folder: Path) -> int:
    return 1 + max((int(one.name) for one in folder.glob("*") if one.name.isdecimal()), default=0)


def _recorded(history: History) -> ev.FilesRecorded:
    return ev.FilesRecorded(head=history.head, number=history.number)
