"""Carry out or preview `--redo`, which resets tasks, and `--undo`, which puts files back too."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agent.common import threads
from agent.common.errors import UsageError, no_such_task
from agent.common.fs import Disk
from agent.common.redaction import Redactor
from agent.common.text import counted, some_of
from agent.jobs.runner import cancel_all
from agent.runtime.opening import OpenAgent
from agent.runtime.plan_changes import revise
from agent.runtime.plan_file import can_reread, outdated_members, read_items, read_plan
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.model import AgentState, Stop, Undoing
from agent.state.options import Options
from agent.state.queries import live_jobs, reset_with, withdrawn_with
from agent.state.task import Task
from agent.store.catalog import check_no_undo_is_open
from agent.store.checkpoint import Loaded
from agent.store.journal import Position, events_in_order, events_newest_first
from agent.store.layout import AgentPaths
from agent.store.lease import Holder, holder_of
from agent.workspace.authors import Authors, Presence, last_sign_of_work
from agent.workspace.compare import Comparer
from agent.workspace.diff import changed_by_others, what_stays
from agent.workspace.history import History, Snapshot, Step, not_covered, stored_history
from agent.workspace.restore import Restorer, UndoPlan, not_yet_stored, plan_undo
from agent.workspace.worktree import commit_work

CUT_OFF = "An undo was cut off. Run the same --undo again to finish it."
ON_THE_BRANCH = "The branch keeps its commits, and the undo is one more."
_SETS: dict[str, Callable[[Task], bool]] = {
    "@stale": lambda task: task.stale is not None,
    "@failed": lambda task: task.status == "failed" and not task.is_sweep,
}


@dataclass(frozen=True)
class PlanChanges:
    differences: tuple[str, ...]  # in the plan file
    stale: list[dict[str, str | None]]  # the tasks that still are
    reset: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    withdrawn: tuple[str, ...] = ()  # keys of findings


@dataclass(frozen=True)
class Undone:
    """This says what an undo did. Paths are relative to the workspace; a folder's ends in /."""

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


class _TaskStart(NamedTuple):
    number: int  # of the snapshot
    branches: tuple[str, ...] | None


class Redo:
    def __init__(
        self,
        paths: AgentPaths,
        loaded: Loaded,
        options: Options,
        redactor: Redactor,
        pattern: str | None,
    ) -> None:
        """Reread the plan file, as a resume does, and find the tasks that `pattern` resets."""
        check_no_undo_is_open(loaded.state)
        path = options.root / options.plan if options.plan else None
        plan = read_plan(path, redactor) if path and can_reread(path) else None
        self._redactor, self._revision = redactor, revise(loaded.state, plan, options.root)
        self._state = replay(loaded.state, self._revision.events)
        self._redone = None
        if pattern is not None:
            self._redone = _reset_matching(paths, loaded.end, self._state, pattern, options.root)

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
            stopped = _paused_by("redo", f"{counted(len(event.reset), 'task')} reset by --redo.")
            async with agent.recording(self._redactor, cancel=jobs) as log:
                log.record(*self._revision.events, event, stopped)
        return self.preview()


class Undo:
    """This puts the files back as they were before a task, and resets the tasks since.

    Its start is journaled with a snapshot. All that it writes follows from that snapshot, so doing
    it again finishes what a crash has cut off.
    """

    def __init__(
        self,
        paths: AgentPaths,
        loaded: Loaded,
        options: Options,
        redactor: Redactor,
        at: str | None,
    ) -> None:
        self._paths, self._root = paths, options.root
        self._end, self._state = loaded.end, loaded.state
        self._redactor, self._history = redactor, stored_history(paths, loaded.state)
        self._comparer = Comparer(self._history, options, paths, redactor)
        if (begun := self._state.history.undoing) and begun.before != at:
            check_no_undo_is_open(self._state)
        self._point = begun or replace(
            _undo_point(paths, loaded, self._history, at), saved_as=_next_number(paths.undone)
        )

    def preview(self) -> Undone:
        authors = self._authors(holder_of(self._paths))
        return self._summary(*self._plan(self._history.assume, authors))

    async def apply(self, agent: OpenAgent) -> Undone:
        disk, history = agent.backends.disk, self._history
        authors = self._authors(agent.lease.predecessor)
        await cancel_all(self._paths.folder, live_jobs(self._state))
        save = partial(history.save, disk=disk, check_stop=lambda: None)
        plan, redone = await threads.run(partial(self._plan, save, authors))
        undone = self._summary(plan, redone)
        if not (plan.wanted or redone.reset or redone.dropped or self._state.history.undoing):
            return replace(undone, saved_in=None)
        async with agent.recording(self._redactor) as log:
            if not self._state.history.undoing:
                cut_off = _paused_by("undo", CUT_OFF)
                log.record(_recorded(history), ev.UndoStarted(undoing=self._point), cut_off)
            await log.before_effect()
            presence = Presence(self._paths, self._root)  # for the agents that share the workspace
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
            if self._state.options.branch:
                said = f"Undo {some_of(redone.reset) or 'the changes'}", f"undo {history.number}"
                failed = await threads.run(partial(commit_work, self._state, *said, self._redactor))
                undone = replace(undone, warning=" ".join((undone.warning, *failed)))
            scripts = tuple(s.path for s in self._state.watched.script_changes if s.path in paths)
            stopped = _paused_by("undo", f"{counted(len(redone.reset), 'task')} reset by --undo.")
            log.record(_recorded(history), redone, ev.UndoFinished(scripts=scripts), stopped)
        return undone

    def _authors(self, holder: Holder | None) -> Authors:
        """Return who may have changed files, given the process that died with the agent, if any."""
        return Authors.of(self._state.history, last_sign_of_work(self._paths, self._state, holder))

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
        redone = _reset_of(self._paths, self._end, state, names)
        return plan, redone.model_copy(update={"undo": True})

    def _summary(self, plan: UndoPlan, redone: ev.Redone) -> Undone:
        tree, wanted = self._history.tree, plan.wanted
        stays = ON_THE_BRANCH if self._state.options.branch else ""
        warnings = (
            self._state.history.warning,
            stays or what_stays(self._root, self._point.branches),
        )

        def shown(path: str) -> str:
            return f"{path}/" if (wanted[path] or tree[path]).is_folder else path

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
        return self._paths.undone.resolve() / str(self._point.saved_as or self._history.number)

    def _to_copy(self, plan: UndoPlan) -> list[str]:
        tree = self._history.tree
        return [path for path in plan.wanted if path in tree and not tree[path].is_folder]

    def _put_back(self, plan: UndoPlan, disk: Disk) -> dict[str, str]:
        """Write the files, and return those that could not be written, each with the cause."""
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


def _paused_by(reason: str, detail: str) -> ev.Stopped:
    return ev.Stopped(stop=Stop(status="paused", reason=reason, detail=detail, exit_code=3))


def _stale(state: AgentState) -> list[dict[str, str | None]]:
    return [task.shown for task in state.tasks.values() if task.stale]


def _reset_matching(
    paths: AgentPaths, end: Position, state: AgentState, pattern: str, root: Path
) -> ev.Redone:
    matches = _SETS.get(pattern, lambda task: task.id == pattern or fnmatchcase(task.id, pattern))
    matched = [task.id for task in state.tasks.values() if matches(task)]
    if not matched and pattern not in _SETS:
        raise UsageError(f"No task of {paths.id} matches {pattern!r}. --show lists its tasks.")
    relisted = set(matched) if pattern == "@stale" else ()  # a stale member matches by itself
    changed, unlisted = _by_their_lists(state, root) if pattern == "@stale" else ([], [])
    return _reset_of(paths, end, state, matched + changed, relisted, unlisted)


def _reset_of(
    paths: AgentPaths,
    end: Position,
    state: AgentState,
    matched: Sequence[str],
    relisted: Container[str] = (),
    unlisted: Sequence[str] = (),
) -> ev.Redone:
    reset, dropped = reset_with(state.tasks, matched, relisted, unlisted)
    outdated = sorted(_repairs_and_reviews(state, {*reset, *dropped}))
    if {*reset, *dropped} - set(outdated):  # they go, with what they added, unless named alone
        added = [name for one in outdated for name in state.tasks.graph.added.get(one) or ()]
        _, dropped_with_them = reset_with(state.tasks, added, unlisted=added)
        gone = dict.fromkeys((*dropped, *outdated, *dropped_with_them))
        reset, dropped = tuple(name for name in reset if name not in gone), tuple(gone)
    past = partial(events_newest_first, paths.journal, end)
    withdrawn = withdrawn_with(state, {*matched, *reset, *dropped}, past)
    return ev.Redone(reset=reset, dropped=dropped, withdrawn=withdrawn)


def _repairs_and_reviews(state: AgentState, void: set[str]) -> set[str]:
    """Find the repairs of these tasks and this goal's reviews. New ones are added where needed."""
    tasks = list(state.tasks.named(state.tasks.graph.top_level))
    reviews = [task.id for task in tasks if task.definition.role == "review"]
    repairs = {task.id for task in tasks if task.repair_of in void}
    return {*repairs, *reviews[max(len(reviews) - state.recovery.reviews, 0) :]}


def _by_their_lists(state: AgentState, root: Path) -> tuple[list[str], list[str]]:
    """List the members of the plan's sweeps whose items have changed, and those that have left."""
    changed: list[str] = []
    planned = {t.id for t in state.tasks.values() if t.revised != "removed"}
    unlisted = [t.id for t in state.tasks.values() if t.parent in planned and t.id not in planned]
    for sweep in filter(_is_to_be_relisted, state.tasks.values()):
        with suppress(UsageError, ValueError):  # the sweep will fail with the cause
            items = read_items(sweep.latest, state.tasks, root, Redactor())
            changed += outdated_members(state.tasks, sweep.id, items)
            unlisted += (one.id for one in state.tasks.members_of(sweep.id) if one.id not in items)
    return [name for name in changed if name not in unlisted], unlisted


def _is_to_be_relisted(task: Task) -> bool:
    is_a_sweep = task.definition.source == "plan" and task.latest.foreach is not None
    return is_a_sweep and bool(task.stale or (task.attempts and task.status == "pending"))


def _unrecorded(state: AgentState, history: History, redone: ev.Redone) -> tuple[str, ...]:
    recorded = state.history.unrecorded_turns if state.options.history else state.tasks_started
    known = {name for step in history.steps for name in step.task_ids}
    tasks = state.tasks.named((*redone.reset, *redone.dropped))
    return tuple(t.id for t in tasks if 0 < t.turn <= recorded and t.recorded_as not in known)


def _next_number(folder: Path) -> int:
    return 1 + max((int(one.name) for one in folder.glob("*") if one.name.isdecimal()), default=0)


def _recorded(history: History) -> ev.FilesRecorded:
    return ev.FilesRecorded(head=history.head, number=history.number)


def _undo_point(paths: AgentPaths, loaded: Loaded, history: History, at: str | None) -> Undoing:
    """Find the moment before the task, or the cycle's first, and the tasks begun since."""
    state, starts = loaded.state, _starts(paths, loaded)
    if at is not None:
        if (task := state.tasks.get(at)) is None:
            raise no_such_task(paths.id, at)
        check_is_recorded_alone(task)
        if at not in starts:
            lost = "has been undone, or is lost from the journal"
            cause = lost if task.attempts else "has not come yet"
            raise UsageError(f"The start of task {at} {cause}, so there is nothing to go back to.")
    names = list(starts)[list(starts).index(at) if at else 0 :]
    is_everything = at is None and state.cycle.number == 1
    number, branches = starts[names[0]] if names else (history.number, None)
    number = 0 if is_everything else number
    if history.is_trimmed and number < (oldest := history.steps[0].number):
        reached = (t for t in state.tasks.named(starts) if starts[t.id].number >= oldest)
        earliest = next((t.id for t in reached if t.recorded_as == t.id), None)
        advice = f"The earliest that it reaches is --at {earliest}." if earliest else ""
        raise UsageError(
            f"The file history no longer reaches back so far: it had grown past --history-mb. "
            f"{advice}".strip()
        )
    return Undoing(before=at, number=number, task_ids=tuple(names), branches=branches)


def check_is_recorded_alone(task: Task) -> None:
    if task.recorded_as != task.id:
        raise UsageError(f"A sweep of commands is recorded as a whole: give --at {task.parent}.")


def _starts(paths: AgentPaths, loaded: Loaded) -> dict[str, _TaskStart]:
    """List each task in order, with the snapshot before its first attempt since any reset."""
    starts, begun, number = dict[str, _TaskStart](), set[str](), 0
    branches = None
    for event in events_in_order(paths.journal, loaded.end):
        match event:
            case ev.FilesRecorded() if event.branches is not None:
                number, branches = event.number, event.branches
            case ev.FilesRecorded() | ev.FileSaved():
                number = event.number
            case ev.StateSnapshot(state=state):
                number = state.history.number
            case ev.CycleStarted():
                starts, begun = {}, set()
            case ev.Redone():
                begun -= {*event.reset, *event.dropped}
                if event.undo:
                    starts = {name: at for name, at in starts.items() if name in begun}
            case ev.TaskStarted(task_id=name) if name not in begun:
                begun.add(name)
                starts.pop(name, None)
                starts[name] = _TaskStart(number, branches)
    return starts
