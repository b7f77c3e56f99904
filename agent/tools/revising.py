"""The tools with which a model corrects its own plan. A plan file's tasks are not its own."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from agent.errors import ToolError
from agent.state import events as ev
from agent.state.clean import one_line
from agent.state.dependencies import downstream, reset_with, withdrawn_with
from agent.state.items import item_text
from agent.state.model import ENDING_TOOLS, AgentState
from agent.state.plan_edits import has_failures
from agent.state.queries import open_calls
from agent.state.task import Definition, Task
from agent.state.words import counted, some_of
from agent.tools import loops
from agent.tools.context import BuiltinContext
from agent.tools.planning import Foreach, Names, check_work, task_named
from agent.tools.workflow import CommandLine, Description, Key, StateChange

_CANNOT_FAIL = re.compile(
    r"(^|\|\||[;\n])\s*(true|:|exit 0)$|(\|\||[;\n])\s*(echo|printf|ls|cat|tail|date)\b[^;&|\n]*$"
)
_QUOTED = re.compile(r"'[^']*'" + r'|"(?:\\.|[^"\\])*"|\\.', re.DOTALL)
_ENDS_A_BLOCK = re.compile(r"[;\n]\s*(done|fi|esac|\})$")


def edit_task(
    context: BuiltinContext,
    task: str,
    description: Description | None = None,
    run: CommandLine | None = None,
    foreach: Foreach | None = None,
    after: Names | None = None,
    reason: str = "",
) -> StateChange:
    """Correct a failed task. It then runs again.
    It can also change a pending one. A sweep runs only failed or new items."""
    old = _own_task(context, task)
    if old.parent:
        raise ToolError(f"{task} is one item of {old.parent}. Edit that: only failed items rerun.")
    if old.status not in ("pending", "failed"):
        raise ToolError(f"{task} is {_status(old)}. Only a pending or failed task can be edited.")
    changes: dict[str, Any] = {
        "description": description,
        "run": run,
        "foreach": tuple(foreach) if isinstance(foreach, list) else foreach,
        "after": None if after is None else _new_order(context, old, after),
    }
    was = old.definition
    changes = {k: v for k, v in changes.items() if v is not None and v != getattr(was, k)}
    has_failed = has_failures(context.state.tasks, task)
    if not (changes or has_failed):
        raise ToolError(f"that changes nothing, and {task} is pending already.")
    new = replace(was, **changes, once=bool(run or was.run))
    items = list(new.foreach) if isinstance(new.foreach, tuple) else new.foreach
    remark = check_work(context, new.run, items) if changes.keys() & {"run", "foreach"} else ""
    masks = bool("run" in changes and old.attempts and _ignores_failure(was.run, new.run))
    event = ev.TaskEdited(
        task=new,
        changed=tuple(changes),
        by=context.task.id,
        reason=reason,
        items_kept=context.state.tasks.statuses(task)["completed"] if "run" in changes else 0,
        warnings=tuple(_may_hide(was, new, has_failed=has_failed, masks=masks)),
        masks=masks,
    )
    change = StateChange("\n".join((f"{task} is pending.{remark}", *event.warnings)), [event])
    rounds = context.state.recovery.repeats.get(event.key, 0) + 1 if has_failed else 0
    return loops.with_warning(change, rounds, f"{task} is being retried in the same form")


def skip_task(context: BuiltinContext, task: str, reason: Description) -> StateChange:
    """Drop an unfinished task that the goal does not need. The person is told."""
    old = _own_task(context, task)
    if old.status not in ("pending", "failed"):
        raise ToolError(f"{task} is {_status(old)}. Only a pending or failed task can be skipped.")
    if any(one.denied for one in (old, *context.state.tasks.members_of(task))):
        raise ToolError(f"the person has denied {task}, and only they can skip it.")
    if not _leaves_other_work(context.state, old):
        raise ToolError(f"without {task} nothing would have been done. Fix it, or give up.")
    event = ev.TaskSkipped(task_id=task, reason=reason, by=context.task.id)
    return StateChange(f"Skipped {task}.", [event])


def redo_task(context: BuiltinContext, task: str, reason: Description) -> StateChange:
    """Rerun a finished task and those that depend on it."""
    state, old, caller = context.state, _own_task(context, task), context.task.id
    if old.status == "failed":
        return edit_task(context, old.parent or task, reason=reason)
    if not old.done:
        raise ToolError(f"{task} is {_status(old)}. Only a finished task can be redone.")
    if old.status == "skipped" and not old.skipped_by:
        raise ToolError(f"the person has skipped {task}, and only they can bring it back.")
    reset, dropped = _reset_with(state, old)
    affected = list(state.tasks.named((*reset, *dropped, *filter(None, [old.parent]))))
    if theirs := [one.id for one in affected if one.definition.source != "model"]:
        raise ToolError(f"the person's own tasks have used its result: {some_of(theirs)}.")
    if denied := [name for name in dropped if state.tasks[name].denied]:
        raise ToolError(f"that would remove what the person has denied: {some_of(denied)}.")
    if busy := [one.id for one in affected if one.status == "in_progress" and one.id != caller]:
        raise ToolError(f"these depend on it, and are in progress: {some_of(busy)}.")
    ends_the_caller = caller in (void := {*reset, *dropped})
    if ends_the_caller and any(
        one.name not in ENDING_TOOLS for one in open_calls(state, caller)[1:]
    ):
        raise ToolError("your own task would start over too, so make this your last call.")
    event = ev.Redone(
        reset=tuple(dict.fromkeys((task, *reset))),
        dropped=dropped,
        withdrawn=withdrawn_with(state, void, context.past),
        by=caller,
        reason=reason,
        warnings=tuple(
            f"The model dropped {one.id} ({one_line(one.description, 100)}), which had failed, "
            f"by redoing {task}."
            for one in state.tasks.named(dropped)
            if one.can_be_repaired
        ),
    )
    change = StateChange(f"Reset {counted(len(reset), 'task')}: {some_of(reset)}.", [event])
    rounds = state.recovery.repeats.get(task, 0) + 1
    change = replace(change, comes_last=ends_the_caller)
    return loops.with_warning(change, rounds, f"{task} is being redone")


def forget_finding(context: BuiltinContext, key: Key, reason: Description) -> StateChange:
    """Withdraw a wrong finding."""
    if key not in context.state.findings:
        raise ToolError(f"there is no finding {key!r}. recall_finding gives the nearest.")
    event = ev.FindingForgotten(task_id=context.task.id, key=key, reason=reason)
    return StateChange(f"Withdrew {key}.", [event])


def _own_task(context: BuiltinContext, name: str) -> Task:
    task = task_named(context, name)
    if task.definition.role:
        raise ToolError(f"{name} is a {task.definition.role}, which cannot be changed.")
    if task.definition.source != "model":
        raise ToolError(f"{name} is the person's own task, and only they can change it.")
    return task


def _may_hide(old: Definition, new: Definition, *, has_failed: bool, masks: bool) -> Iterator[str]:
    """Warnings for the user, about edits that could make unfinished work look done."""
    if masks and new.run:
        yield f"The model changed {old.id} so that a failure may not show: {one_line(new.run, 200)}"
    if has_failed and new.run and not old.run:
        yield f"The model replaced the failed {old.id} with a command: {one_line(new.run, 200)}"
    if has_failed and not new.run and old.description not in new.description:
        was, now = one_line(old.description, 200), one_line(new.description, 200)
        yield f"The model reworded {old.id} after it had failed, from “{was}” to “{now}”."
    if isinstance(old.foreach, tuple) and isinstance(new.foreach, tuple) and not has_failed:
        kept = set(map(item_text, new.foreach))
        if gone := [item for item in map(item_text, old.foreach) if item not in kept]:
            yield f"The model took {counted(len(gone), 'item')} out of {old.id}: {some_of(gone)}."


def _ignores_failure(old: str | None, new: str | None) -> bool:
    """A line's exit code is that of its last command, so one that is added after `;` decides it."""
    before, now = (_QUOTED.sub("_", text or "").strip("; \n") for text in (old, new))
    added = now.partition(before)[2] if before else ""
    is_hidden = _CANNOT_FAIL.search(now) and not _CANNOT_FAIL.search(before)
    return bool(is_hidden or (re.search(r"[;\n]", added) and not _ENDS_A_BLOCK.search(now)))


def _leaves_other_work(state: AgentState, task: Task) -> bool:
    """Whether other work is done or remains, in its sweep or else in the current goal."""
    tasks = state.tasks
    others = tasks.members_of(task.parent) if task.parent else tasks.named(tasks.graph.top_level)
    return tasks.statuses(task.id)["completed"] > 0 or any(
        one.status in ("pending", "in_progress")
        or (one.status == "completed" and one.turn >= state.recovery.first_turn)
        for one in others
        if one.id != task.id and not one.definition.role
    )


def _reset_with(state: AgentState, task: Task) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What was skipped stays so, unless it is this task or was skipped along with it."""
    reset, dropped = reset_with(state.tasks, [task.id])
    comes_back = task.id if task.status == "skipped" else ""
    affected = state.tasks.named(reset)
    names = (t.id for t in affected if t.status != "skipped" or comes_back in (t.id, t.parent))
    return tuple(names), dropped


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
    denied = [one.id for one in tasks.values() if one.denied and one.id != task.id]
    if task.id in downstream(tasks, denied):
        raise ToolError(f"{task.id} waits for what the person has denied, so its order must stay.")
    # A retry drops what its task had added. That task then stands in for what is gone.
    adders = (one.definition.added_by for one in (task, *tasks.named(after)))
    earlier = (name for name in (*adders, *after) if name and name not in later)
    return tuple(dict.fromkeys(earlier))


TOOLS: tuple[Callable[..., object], ...] = (edit_task, skip_task, redo_task, forget_finding)
