"""With these tools a model reads the plan, adds to it and corrects its own tasks.

A plan file's tasks are not the model's own, so it cannot change them.
"""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, WithJsonSchema

from agent.common.documents import read_list
from agent.common.errors import Pause, ToolError, UsageError
from agent.common.text import counted, fitting, one_line, shorten, some_of, tally
from agent.jobs.shell import check_items, check_template
from agent.state import events as ev
from agent.state import queries
from agent.state.briefing import outline
from agent.state.model import ENDING_TOOLS, AgentState
from agent.state.revision import PLACEHOLDER, has_failures, item_text
from agent.state.task import Definition, Task, Tasks
from agent.tools.context import BuiltinContext
from agent.tools.declare import Functions
from agent.tools.schemas import from_json
from agent.tools.workflow import BOOKKEEPING, CommandLine, Description, Key, StateChange

LARGEST_CHECKED = 20_000  # bytes of a `foreach` file, since this runs on the event loop
WARN_AT = 3  # rounds of a loop that spans tasks
PAUSE_AT = 5
REMEMBERED = 20  # tasks of a chain
_MUST_HOLD = "it must hold a JSON list, or rows if it is CSV, when the task starts."
_OFF_LIMITS = "which is outside the workspace or private."
_LIST = {"type": "array", "items": {"type": "string"}}
# Not `[ab]*.csv` or `[old] items.json`, which are names.
_MEANT_AS_JSON = re.compile(r"""\s*(\[\s*["'{\[].*|\[.*\]\s*|\{\s*["'].*)""", re.DOTALL)
_ONE_FILE = re.compile(r"(?!.*\.[ct]sv[,\s]).*\.(json|ya?ml|[ct]sv)", re.IGNORECASE)
_CANNOT_FAIL = re.compile(
    r"(^|\|\||[;\n])\s*(true|:|exit 0)$|(\|\||[;\n])\s*(echo|printf|ls|cat|tail|date)\b[^;&|\n]*$"
)
_QUOTED = re.compile(r"'[^']*'" + r'|"(?:\\.|[^"\\])*"|\\.', re.DOTALL)
_ENDS_A_BLOCK = re.compile(r"[;\n]\s*(done|fi|esac|\})$")


def _list_or_name(value: object) -> object:
    if not (isinstance(value, str) and _MEANT_AS_JSON.fullmatch(value)):
        return value
    try:
        found = from_json(value)
    except ValueError as error:
        raise ValueError(f'it is not valid JSON ({error}). Give a list, as in ["a", "b"]') from None
    if not isinstance(found, list):
        raise ValueError("it is a JSON object, and should be a list")
    return found


def _names(value: object) -> object:
    return [found] if isinstance(found := _list_or_name(value), str) else found


Names = Annotated[list[str], BeforeValidator(_names), Field(max_length=1000)]
Foreach = Annotated[
    str | list[JsonValue],
    BeforeValidator(_list_or_name),
    WithJsonSchema({"anyOf": [{"type": "string"}, _LIST]}),
]


def get_progress(
    context: BuiltinContext, task: str | None = None, offset: NonNegativeInt = 0
) -> str:
    """See all tasks' status and results, or page through one sweep's."""
    state = context.state
    if not task:
        done = f"{state.tasks.count_done} of {len(state.tasks)} tasks done"
        lines = outline(state.tasks, context.task, results=True)
        return "\n".join([f"{done}; {len(state.findings)} findings.", *lines])
    named = _task_named(context, task)
    members = state.tasks.graph.members.get(task)
    if not members:
        return f"[{named.status}] {named.id}: {named.description}\n{named.result or ''}".strip()
    budget = context.outputs.limit
    page = fitting(
        (_entry(one, budget // 4) for one in state.tasks.named(members[offset:])), budget - 500
    )
    end = offset + len(page)
    if end < len(members):
        page.append(f'Read on with get_progress(task="{task}", offset={end}).')
    return "\n".join([f"{task}: {tally(state.tasks.statuses(task))}.", *page])


def add_task(
    context: BuiltinContext,
    description: Description,
    run: CommandLine | None = None,
    foreach: Foreach | None = None,
    after: Names | None = None,
    inputs: Names | None = None,
    allow_failure: bool = False,
    wait: bool = False,
) -> StateChange | Definition:
    """Add a task, to start once this one has ended. With `run`, it is that shell command.
    With `foreach`, a list or a JSON or CSV file, it runs for each {item} or {item.field}.
    It follows those that you added before, or `after`.
    With `wait` it runs now, in a fresh context, and returns its result."""
    state, adder = context.state, context.task
    if state.tasks.whole(adder).is_delegate:
        raise ToolError("a delegated task cannot add tasks. Do the work, or say so in your result.")
    if wait and adder.definition.role == "review":
        raise ToolError("a review cannot `wait`. Look for yourself, or add the missing work.")
    if wait and after:
        raise ToolError("with `wait` the task starts now, so leave out `after`.")
    remark = _check_work(context, run, foreach)
    for pattern in inputs or ():
        if not context.workspace.can_read(os.path.expanduser(pattern)):  # noqa: PTH111
            raise ToolError(f"`inputs` names {pattern!r}, {_OFF_LIMITS}")
    follows = (state.tasks.graph.last_added.get(adder.id) or ()) if after is None else after
    _check_after(state.tasks, follows)
    follows_a_round = any(one.definition.before for one in state.tasks.named(follows))
    is_round = run or foreach is not None or adder.repair_of or follows_a_round
    task = Definition(
        id=queries.unused_id(state),
        description=description,
        after=tuple(dict.fromkeys((adder.id, *follows))),
        before=_waiting_for(state.tasks, adder, follows) if is_round else (),
        run=run,
        foreach=tuple(foreach) if isinstance(foreach, list) else foreach,
        inputs=tuple(inputs or ()),
        once=bool(run),  # nobody has declared the model's command safe to repeat
        allow_failure=allow_failure,
        executor=adder.definition.executor,
        resources=adder.definition.resources,
        sandbox=adder.definition.sandbox,
        source="model",
        added_by=adder.id,
        lineage=() if run else _lineage_after(state, adder),
    )
    if wait:  # its caller deals with any failure
        return replace(task, after=(), before=(), lineage=(), allow_failure=True, role="delegate")
    change = StateChange(f"Added {task.id}.{remark}", [ev.TaskAdded(task=task)])
    rounds = task.lineage.count(task.lineage[-1]) if task.lineage else 0
    return _with_loop_warning(
        change, rounds, "a task has added another with no progress in between"
    )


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
    remark = _check_work(context, new.run, items) if changes.keys() & {"run", "foreach"} else ""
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
    return _with_loop_warning(change, rounds, f"{task} is being retried in the same form")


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
    later_calls = queries.open_calls(state, caller)[1:] if ends_the_caller else ()
    if any(call.name not in ENDING_TOOLS for call in later_calls):
        raise ToolError("your own task would start over too, so make this your last call.")
    event = ev.Redone(
        reset=tuple(dict.fromkeys((task, *reset))),
        dropped=dropped,
        withdrawn=queries.withdrawn_with(state, void, context.past),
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
    return _with_loop_warning(change, rounds, f"{task} is being redone")


def forget_finding(context: BuiltinContext, key: Key, reason: Description) -> StateChange:
    """Withdraw a wrong finding."""
    if key not in context.state.findings:
        raise ToolError(f"there is no finding {key!r}. recall_finding gives the nearest.")
    event = ev.FindingForgotten(task_id=context.task.id, key=key, reason=reason)
    return StateChange(f"Withdrew {key}.", [event])


REVISING_TOOLS: Functions = (edit_task, skip_task, redo_task, forget_finding)
TOOLS: Functions = (get_progress, add_task, *REVISING_TOOLS)


def _task_named(context: BuiltinContext, name: str) -> Task:
    if (task := context.state.tasks.get(name)) is None:
        raise ToolError(f"there is no task {name!r}. Call get_progress() to see them.")
    return task


def _own_task(context: BuiltinContext, name: str) -> Task:
    task = _task_named(context, name)
    if role := context.state.tasks.whole(task).definition.role:
        raise ToolError(f"{name} is a {role}, which cannot be changed.")
    if task.definition.source != "model":
        raise ToolError(f"{name} is the person's own task, and only they can change it.")
    return task


def _entry(member: Task, budget: int) -> str:
    item = one_line(item_text(member.definition.item), 200)
    shown = member.id if member.id.endswith(f":{item}") else f"{member.id} {item}"
    result = member.result or ""
    keeps_the_end = member.definition.run and len(result) > budget
    result = f"…{result[-budget:]}" if keeps_the_end else shorten(result, budget)
    return f"- [{member.status}] {shorten(shown, budget)} -> {result}".removesuffix(" -> ")


def _check_work(
    context: BuiltinContext, run: str | None, foreach: str | list[JsonValue] | None
) -> str:
    """Refuse a command or a sweep that cannot run. Return a remark for the model."""
    if run and "run_command" not in context.state.tool_names:
        raise ToolError("this agent may not run commands.")
    if run and foreach is None and PLACEHOLDER.search(run):
        raise ToolError("`run` has {item}, which needs `foreach`.")
    try:
        check_template(run or "")
        if isinstance(foreach, list):
            check_items(foreach, [run])
    except ValueError as error:
        raise ToolError(f"{error}.") from None
    return _check_file(context, foreach, run or "") if isinstance(foreach, str) else ""


def _check_file(context: BuiltinContext, name: str, run: str) -> str:
    """Refuse what can be no file of items. An earlier task may yet write one that is missing."""
    if not context.workspace.can_read(name):
        raise ToolError(f"`foreach` names {name!r}, {_OFF_LIMITS}")
    if os.path.isfile(path := context.workspace.root / name):  # noqa: PTH113
        return _remark_on(path, name, run) if path.stat().st_size <= LARGEST_CHECKED else ""
    is_a_list = re.search(r"[,\s]", name) and not _ONE_FILE.fullmatch(name)
    if is_a_list or "*" in name or not path.suffix or os.path.exists(path):  # noqa: PTH110
        raise ToolError(f'`foreach` is {name!r}, which is no file. Give a list, as in ["a", "b"].')
    return f" There is no file {name} yet: {_MUST_HOLD}"


def _remark_on(path: Path, name: str, run: str) -> str:
    """Say what keeps a file of items from being used as it is now."""
    try:
        is_a_list = isinstance(read_list(path, run)[0], list)
    except (UsageError, ValueError) as error:
        return f" {name} holds no list yet, and must when the task starts: {error}"
    return "" if is_a_list else f" {name} holds no list yet: {_MUST_HOLD}"


def _check_after(tasks: Tasks, names: Sequence[str]) -> None:
    for name in names:
        if name not in tasks:
            raise ToolError(f"`after` names {name!r}, and no task has that id.")


def _waiting_for(tasks: Tasks, adder: Task, follows: Sequence[str]) -> tuple[str, ...]:
    """List what waits for `adder`, and so must wait for the commands it adds and their reader."""
    whole = tasks.whole(adder)
    waiting = (*(tasks.graph.followers.get(whole.id) or ()), *whole.definition.before)
    return tuple(
        name
        for name in dict.fromkeys(waiting)
        if name in tasks
        and not (follows and {name, *queries.downstream(tasks, [name])} & {*follows})
    )


def _may_hide(old: Definition, new: Definition, *, has_failed: bool, masks: bool) -> Iterator[str]:
    """Warn the user about edits that could make unfinished work look done."""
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
    """Return whether an edit may hide a failure: a line's last command decides its exit code."""
    before, now = (_QUOTED.sub("_", text or "").strip("; \n") for text in (old, new))
    added = now.partition(before)[2] if before else ""
    is_hidden = _CANNOT_FAIL.search(now) and not _CANNOT_FAIL.search(before)
    return bool(is_hidden or (re.search(r"[;\n]", added) and not _ENDS_A_BLOCK.search(now)))


def _leaves_other_work(state: AgentState, task: Task) -> bool:
    """Return whether other work is done or remains, in the task's sweep or else in the goal."""
    tasks = state.tasks
    others = tasks.members_of(task.parent) if task.parent else tasks.named(tasks.graph.top_level)
    return tasks.statuses(task.id)["completed"] > 0 or any(
        one.status in ("pending", "in_progress")
        or (one.status == "completed" and one.turn >= state.recovery.first_turn)
        for one in others
        if one.id != task.id and not one.definition.role
    )


def _reset_with(state: AgentState, task: Task) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """List what a redo resets and drops. Of skipped tasks, only this one and its items return."""
    reset, dropped = queries.reset_with(state.tasks, [task.id])
    comes_back = task.id if task.status == "skipped" else ""
    affected = state.tasks.named(reset)
    names = (t.id for t in affected if t.status != "skipped" or comes_back in (t.id, t.parent))
    return tuple(names), dropped


def _status(task: Task) -> str:
    return task.status.replace("_", " ")


def _new_order(context: BuiltinContext, task: Task, after: list[str]) -> tuple[str, ...]:
    tasks = context.state.tasks
    later = {task.id, *queries.downstream(tasks, [task.id])}
    _check_after(tasks, after)
    for name in after:
        if name in later:
            raise ToolError(f"`after` names {name}, which would wait for {task.id} in turn.")
    denied = [one.id for one in tasks.values() if one.denied and one.id != task.id]
    if task.id in queries.downstream(tasks, denied):
        raise ToolError(f"{task.id} waits for what the person has denied, so its order must stay.")
    # A retry drops what its task had added. That task then stands in for what is gone.
    adders = (one.definition.added_by for one in (task, *tasks.named(after)))
    earlier = (name for name in (*adders, *after) if name and name not in later)
    return tuple(dict.fromkeys(earlier))


def _lineage_after(state: AgentState, adder: Task) -> tuple[int, ...]:
    """List a checksum of what each task in a chain saw and did. Equal ones made no progress.

    Descriptions do not count, since a model words the same task differently each time.
    """
    earlier = state.tasks.graph.added.get(adder.id)
    if earlier and (lineage := state.tasks[earlier[-1]].definition.lineage):
        return lineage  # so that adding thousands stays cheap
    messages = queries.messages_of(state, adder.id)
    results = {message.call_id: message.content for message in messages}
    facts: list[object] = []
    for call in (call for message in messages for call in message.calls if call.id in results):
        if call.name not in BOOKKEEPING:  # a wait's result has the time, so polling is no loop
            facts.append((call.name, call.arguments, results[call.id]))
        elif call.name in ("add_task", "remember_finding"):
            facts.append([call.arguments.get(name) for name in ("run", "foreach", "value")])
    for task in filter(None, map(state.tasks.get, adder.definition.after)):
        if task.definition.run:
            facts += (one.result for one in (task, *state.tasks.members_of(task.id)))
    return (*adder.definition.lineage, zlib.crc32(ascii(facts).encode()))[-REMEMBERED:]


def _with_loop_warning(change: StateChange, rounds: int, what: str) -> StateChange:
    if rounds < WARN_AT:
        return change
    warning = f"Warning: {what}, {rounds} times now."
    advice = "Change your approach, or call mark_task_failed."
    pause = Pause(
        "loop",
        f"The plan is going round in a loop: {what}, {rounds} times now. Steer it with --tell, "
        "end the loop with --skip, or resume with another --model.",
    )
    return replace(
        change,
        text=f"{change.text}\n{warning} {advice}",
        notice=warning if rounds < PAUSE_AT else "",
        pause=pause if rounds >= PAUSE_AT else None,
    )
