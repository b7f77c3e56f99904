"""The tools with which a model reads the plan and adds to it."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, WithJsonSchema

from agent.documents import read_document
from agent.errors import ToolError, UsageError
from agent.state import events as ev
from agent.state.clean import one_line, shorten
from agent.state.dependencies import downstream
from agent.state.items import PLACEHOLDER, item_text
from agent.state.outline import outline
from agent.state.prose import fitting
from agent.state.queries import unused_id
from agent.state.task import Definition, Task
from agent.state.tasks import Tasks
from agent.state.words import tally
from agent.tools import loops
from agent.tools.arguments import from_json
from agent.tools.context import BuiltinContext
from agent.tools.quoting import check_items, check_template
from agent.tools.workflow import CommandLine, Description, StateChange

LARGEST_CHECKED = 20_000  # bytes of a `foreach` file, since this runs on the event loop
_MUST_HOLD = "it must hold a JSON list when the task starts."
_LIST = {"type": "array", "items": {"type": "string"}}
# Not `[ab]*.csv` or `[old] items.json`, which are names.
_MEANT_AS_JSON = re.compile(r"""\s*(\[\s*["'{\[].*|\[.*\]\s*|\{\s*["'].*)""", re.DOTALL)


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
    named = task_named(context, task)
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


def task_named(context: BuiltinContext, name: str) -> Task:
    if (task := context.state.tasks.get(name)) is None:
        raise ToolError(f"there is no task {name!r}. Call get_progress() to see them.")
    return task


def _entry(member: Task, budget: int) -> str:
    item = one_line(item_text(member.definition.item), 200)
    shown = member.id if member.id.endswith(f":{item}") else f"{member.id} {item}"
    result = member.result or ""
    end = (
        f"…{result[-budget:]}"
        if member.definition.run and len(result) > budget
        else shorten(result, budget)
    )
    return f"- [{member.status}] {shorten(shown, budget)} -> {end}".removesuffix(" -> ")


def add_task(
    context: BuiltinContext,
    description: Description,
    run: CommandLine | None = None,
    foreach: Foreach | None = None,
    after: Names | None = None,
    inputs: Names | None = None,
    allow_failure: bool = False,
) -> StateChange:
    """Add a task, to start once this one has ended. With `run`, it is that shell command.
    With `foreach`, a list or a JSON file of one, it runs for each {item} or {item.field}.
    It follows the tasks that you added before it, or those in `after`."""
    state, adder = context.state, context.task
    remark = check_work(context, run, foreach)
    for pattern in inputs or ():
        if not context.workspace.can_read(os.path.expanduser(pattern)):  # noqa: PTH111
            raise ToolError(
                f"`inputs` names {pattern!r}, which is outside the workspace or private."
            )
    follows = (state.tasks.graph.last_added.get(adder.id) or ()) if after is None else after
    for name in follows:
        if name not in state.tasks:
            raise ToolError(f"`after` names {name!r}, and no task has that id.")
    is_round = (
        run
        or foreach is not None
        or adder.repair_of
        or any(t.definition.before for t in state.tasks.named(follows))
    )
    task = Definition(
        id=unused_id(state),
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
        lineage=() if run else loops.lineage_after(state, adder),
    )
    change = StateChange(f"Added {task.id}.{remark}", [ev.TaskAdded(task=task)])
    rounds = task.lineage.count(task.lineage[-1]) if task.lineage else 0
    return loops.with_warning(
        change, rounds, "a task has added another with no progress in between"
    )


def check_work(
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
    return _check_file(context, foreach) if isinstance(foreach, str) else ""


def _check_file(context: BuiltinContext, name: str) -> str:
    """Refuse what can be no file of items. An earlier task may yet write one that is missing."""
    if not context.workspace.can_read(name):
        raise ToolError(f"`foreach` names {name!r}, which is outside the workspace or private.")
    if os.path.isfile(path := context.workspace.root / name):  # noqa: PTH113
        return "" if _may_hold_a_list(path) else f" {name} holds no list yet: {_MUST_HOLD}"
    is_a_list = re.search(r"[,\s]", name) and not name.lower().endswith((".json", ".yaml", ".yml"))
    if is_a_list or "*" in name or not path.suffix or os.path.exists(path):  # noqa: PTH110
        raise ToolError(f'`foreach` is {name!r}, which is no file. Give a list, as in ["a", "b"].')
    return f" There is no file {name} yet: {_MUST_HOLD}"


def _may_hold_a_list(path: Path) -> bool:
    try:
        return path.stat().st_size > LARGEST_CHECKED or isinstance(read_document(path)[0], list)
    except (UsageError, OSError):
        return False


def _waiting_for(tasks: Tasks, adder: Task, follows: Sequence[str]) -> tuple[str, ...]:
    """What waits for a task also waits for the commands that it adds, and for their reader."""
    whole = tasks.get(adder.parent) or adder
    waiting = (*(tasks.graph.followers.get(whole.id) or ()), *whole.definition.before)
    return tuple(
        name
        for name in dict.fromkeys(waiting)
        if name in tasks and not (follows and {name, *downstream(tasks, [name])} & {*follows})
    )


TOOLS: tuple[Callable[..., object], ...] = (get_progress, add_task)
