"""The tools with which a model corrects its own plan. A plan file's tasks are not its own."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from agent.state import events as ev
from agent.state.dependencies import downstream, reset_with
from agent.state.flat_task import FlatTask, flattened
from agent.state.plan_edits import has_failures
from agent.state.queries import open_calls
from agent.state.task import Task
from agent.state.words import counted, some_of
from agent.tools import loops
from agent.tools.context import BuiltinContext
from agent.tools.declare import ToolError
from agent.tools.planning import Foreach, Names, check_work
from agent.tools.workflow import ESSENTIAL, Change, CommandLine, Description, Key

_CANNOT_FAIL = re.compile(r"(^|\|\||;)\s*(true|:|exit 0)\s*;?\s*$")


def edit_task(
    context: BuiltinContext,
    task: str,
    description: Description | None = None,
    run: CommandLine | None = None,
    foreach: Foreach | None = None,
    after: Names | None = None,
    reason: str = "",
) -> Change:
    """Change a pending or failed task. A failed one then runs again, even if nothing is changed.
    Of a sweep, only the items that failed or are new run."""
    old = _own_task(context, task)
    if old.parent:
        raise ToolError(f"{task} is one item of {old.parent}. Edit that: only failed items rerun.")
    if old.status not in ("pending", "failed"):
        raise ToolError(f"{task} is {_status(old)}. Only a pending or failed task can be edited.")
    if run and old.attempts and run != old.definition.run and _CANNOT_FAIL.search(run):
        raise ToolError("that would only hide the failure. Fix its cause, or use skip_task.")
    changes: dict[str, Any] = {
        "description": description,
        "run": run,
        "foreach": tuple(foreach) if isinstance(foreach, list) else foreach,
        "after": None if after is None else _new_order(context, old, after),
    }
    was = flattened(Task(old.definition))
    changes = {k: v for k, v in changes.items() if v is not None and v != was.get(k, ())}
    has_failed = has_failures(context.state.tasks, task)
    if not (changes or has_failed):
        raise ToolError(f"that changes nothing, and {task} is pending already.")
    new = replace(FlatTask(**was | changes), once=bool(run or old.definition.run))
    items = list(new.foreach) if isinstance(new.foreach, tuple) else new.foreach
    remark = check_work(context, new.run, items) if changes.keys() & {"run", "foreach"} else ""
    event = ev.TaskEdited(task=new, changed=tuple(changes), by=context.task.id, reason=reason)
    change = Change(f"{task} is pending.{remark}", [event])
    rounds = context.state.recovery.repeats.get(event.key, 0) + 1 if has_failed else 0
    return loops.watched(change, rounds, f"{task} is being retried in the same form")


def skip_task(context: BuiltinContext, task: str, reason: Description) -> Change:
    """Drop a pending or failed task that the goal does not need. The person is told."""
    old, tasks = _own_task(context, task), context.state.tasks
    if old.status not in ("pending", "failed"):
        raise ToolError(f"{task} is {_status(old)}. Only a pending or failed task can be skipped.")
    others = tasks.members_of(old.parent) if old.parent else tasks.named(tasks.graph.top_level)
    work = (t for t in (*others, *tasks.members_of(task)) if t.id != task and not t.definition.role)
    if not any(
        t.status == "completed" or (t.status not in _OVER and t.parent != task) for t in work
    ):
        raise ToolError(f"without {task} nothing would have been done. Fix it, or give up.")
    return Change(
        f"Skipped {task}.", [ev.TaskSkipped(task_id=task, reason=reason, by=context.task.id)]
    )


def redo_task(context: BuiltinContext, task: str, reason: Description) -> Change:
    """Run a finished task again, and then the tasks that depend on it."""
    state, old, caller = context.state, _own_task(context, task), context.task.id
    if old.status == "failed":
        return edit_task(context, old.parent or task, reason=reason)
    if not old.done:
        raise ToolError(f"{task} is {_status(old)}. Only a finished task can be redone.")
    if old.status == "skipped" and not old.skipped_by:
        raise ToolError(f"the person has skipped {task}, and only they can bring it back.")
    reset, dropped = reset_with(state.tasks, [task])
    kept = {one.id for one in state.tasks.named(reset) if one.status == "skipped"}
    kept -= {task, *(one.id for one in state.tasks.members_of(task) if old.status == "skipped")}
    reset = tuple(name for name in reset if name not in kept)
    affected = list(state.tasks.named((*reset, *dropped, *filter(None, [old.parent]))))
    if theirs := [one.id for one in affected if one.definition.source != "model"]:
        raise ToolError(f"the person's own tasks have used its result: {some_of(theirs)}.")
    if busy := [one.id for one in affected if one.status == "in_progress" and one.id != caller]:
        raise ToolError(f"these depend on it, and are in progress: {some_of(busy)}.")
    ends_the_caller = caller in (void := {*reset, *dropped})
    if ends_the_caller and any(one.name not in ESSENTIAL for one in open_calls(state, caller)[1:]):
        raise ToolError("your own task would start over too, so make this your last call.")
    began, findings = state.cycle.began_at or state.identity.created_at, state.findings.items()
    event = ev.Redone(
        reset=tuple(dict.fromkeys((task, *reset))),
        dropped=dropped,
        withdrawn={key: None for key, one in findings if one.task_id in void and one.at >= began},
        by=caller,
        reason=reason,
    )
    change = Change(f"Reset {counted(len(reset), 'task')}: {some_of(reset)}.", [event])
    rounds = state.recovery.repeats.get(task, 0) + 1
    change = replace(change, comes_last=ends_the_caller)
    return loops.watched(change, rounds, f"{task} is being redone")


def forget_finding(context: BuiltinContext, key: Key, reason: Description) -> Change:
    """Withdraw a finding that has turned out to be wrong."""
    if key not in context.state.findings:
        raise ToolError(f"there is no finding {key!r}. recall_finding gives the nearest.")
    event = ev.FindingForgotten(task_id=context.task.id, key=key, reason=reason)
    return Change(f"Withdrew {key}.", [event])


_OVER = ("failed", "skipped")


def _own_task(context: BuiltinContext, name: str) -> Task:
    if (task := context.state.tasks.get(name)) is None:
        raise ToolError(f"there is no task {name!r}. Call get_progress() to see them.")
    if task.definition.role:
        raise ToolError(f"{name} is a {task.definition.role}, which cannot be changed.")
    if task.definition.source != "model":
        raise ToolError(f"{name} is the person's own task, and only they can change it.")
    return task


def _status(task: Task) -> str:
    return task.status.replace("_", " ")


def _new_order(context: BuiltinContext, task: Task, after: list[str]) -> tuple[str, ...]:
    tasks = context.state.tasks
    later = {task.id, *downstream(tasks, [task.id])}
    for name in after:
        if name not in tasks:
            raise ToolError(f"`after` names {name!r}, and no task has that id.")
        if name in later:
            raise ToolError(f"`after` names {name}, which would wait for {task.id} in turn.")
    return tuple(dict.fromkeys(filter(None, (task.definition.added_by, *after))))


TOOLS: tuple[Callable[..., object], ...] = (edit_task, skip_task, redo_task, forget_finding)
