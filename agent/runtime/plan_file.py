"""Read a plan file and the items of its sweeps, or say where one is wrong before it runs."""

import hashlib
import json
import math
import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from pydantic import JsonValue, ValidationError

from agent.common.documents import Bare, LocatedMapping, read_document, read_list
from agent.common.errors import UsageError, explain
from agent.common.fs import decoded
from agent.common.redaction import Redactor
from agent.common.settings import PROVIDER_SECRETS
from agent.common.text import one_line
from agent.jobs.shell import check_items, check_template
from agent.state.attempt import Resources
from agent.state.model import PlanSource
from agent.state.revision import NUMBER, TYPED, by_value, with_ids
from agent.state.task import Definition, Tasks

MOST_TASKS = 100_000
MOST_ITEMS = 100_000
LONGEST_ID = 200
LONGEST_NUMBER = 100
# The fields of a definition that a plan file may set.
KEYS = tuple(
    """id description run foreach after inputs check shell timeout retries once repeatable sandbox
    approval allow_failure executor resources""".split()
)
_UNFINISHED = ("pending", "failed")


@dataclass(frozen=True)
class Plan:
    source: PlanSource
    tasks: tuple[Definition, ...]


class _MistakeError(Exception):
    """The plan is wrong at this key of this mapping."""

    def __init__(self, cause: str, node: object = None, key: object = None, task: int = 0) -> None:
        super().__init__(cause)
        line = node.key_lines.get(str(key), node.line) if isinstance(node, LocatedMapping) else None
        self.line, self.task = line, task  # each counts from 1


def read_plan(path: Path, redactor: Redactor) -> Plan:
    document, data = read_document(path)
    try:
        if secret := redactor.secret_in(decoded(data, "replace"), by_shape=True):
            advice = "use its $NAME instead"
            if any(f"({name})" in secret for name in PROVIDER_SECRETS):
                advice = f"set it under a name of your own in .env, and {advice}"
            raise _MistakeError(f"it holds {secret}, which cannot be stored; {advice}")
        goal, defaults, entries = _top_level(document)
        tasks = _tasks(entries, defaults, redactor)
    except _MistakeError as mistake:
        line = f", line {mistake.line}" if mistake.line else ""
        task = f", task {mistake.task}" if mistake.task else ""
        raise UsageError(f"{path}{line}{task}: {mistake}.") from None
    where = f" in {path.name}" if path.is_file() else ""
    goal = redactor.text(goal or f"Carry out the plan{where}")
    return Plan(PlanSource(digest=hashlib.sha256(data).hexdigest(), goal=goal), tasks)


def can_reread(path: Path) -> bool:
    return path.exists() and not is_a_stream(path)


def is_a_stream(path: Path) -> bool:
    """Return whether the path is a pipe such as `<(...)`, which cannot be read again."""
    is_descriptor = path.parent == Path("/dev/fd") or path == Path("/dev/stdin")
    return is_descriptor or path.is_fifo() or path.is_char_device()


def read_items(
    sweep: Definition, tasks: Tasks, root: Path, redactor: Redactor
) -> dict[str, JsonValue]:
    """Return the sweep's items, by the ids of its members."""
    given = sweep.foreach
    items = _in_file(given, sweep, root, redactor) if isinstance(given, str) else list(given or ())
    named = with_ids(sweep.id, _checked_items(items, (sweep.run, sweep.check), sweep.shell))
    # Format 1 stored 1e-3 as 0.001, and that must not look like a change to finished work.
    finished = {one.id: one.definition.item for one in tasks.members_of(sweep.id) if one.done}
    return named | {name: old for name, old in finished.items() if by_value(named.get(name)) == old}


def outdated_members(tasks: Tasks, sweep: str, items: Mapping[str, JsonValue]) -> tuple[str, ...]:
    """Return the ended members whose item has changed, or that failed and have left the list."""
    ended = (one for one in tasks.members_of(sweep) if one.attempts and not one.attempt)
    return tuple(
        one.id
        for one in ended
        if (items[one.id] != one.definition.item if one.id in items else one.status in _UNFINISHED)
    )


def _top_level(document: Any) -> tuple[str | None, Definition, list[Any]]:
    """Return the goal, the defaults for every task, and the tasks."""
    document = {"tasks": document} if isinstance(document, list) else document
    if not isinstance(document, dict):
        raise _MistakeError("a plan is a mapping with `goal` and `tasks`")
    _refuse_unknown_keys(document, ("goal", "shell", "repeatable", "tasks"))
    goal, entries = document.get("goal"), document.get("tasks")
    if not isinstance(goal, str | None):
        raise _MistakeError("`goal` should be text", document, "goal")
    if not isinstance(entries, list) or not entries:
        raise _MistakeError("`tasks` should be a list of at least one task", document, "tasks")
    if len(entries) > MOST_TASKS:
        raise _MistakeError(f"its {len(entries):,} tasks are over the limit of {MOST_TASKS:,}")
    defaults = {"shell": _shell(document), "repeatable": document.get("repeatable")}
    return goal and goal.strip(), _validated(defaults, document), entries


def _shell(node: dict[str, Any]) -> str | None:
    if "shell" not in node:
        return None
    try:
        program = shlex.split(node["shell"] if isinstance(node["shell"], str) else "")[0]
    except (IndexError, ValueError):
        cause = "`shell` should be a program and its options, such as `zsh` or `bash -e`"
        raise _MistakeError(cause, node, "shell") from None
    program = os.path.expanduser(program)  # noqa: PTH111
    is_in_workspace = "/" in program and not program.startswith("/")
    is_on_a_node = node.get("executor") not in (None, "local")
    if not (is_in_workspace or is_on_a_node or shutil.which(program)):
        raise _MistakeError(f"`shell`: there is no program {program!r}", node, "shell")
    return str(node["shell"]).strip()


def _refuse_unknown_keys(node: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in node:
        if key not in known:
            hint = f"the keys are {', '.join(known)}"
            if near := get_close_matches(key, known, 1):
                hint = f"did you mean {near[0]!r}"
            elif len(node) == 1 and known == KEYS:
                hint += "; a description that holds ': ' needs quotes"
            raise _MistakeError(f"unknown key {key!r} ({hint})", node, key)


def _validated(given: dict[str, Any], node: dict[str, Any]) -> Definition:
    """Make a definition of the values that are not null. Its id and description may be empty."""
    fields = {key: value for key, value in given.items() if value is not None}
    try:
        return Definition.model_validate({"id": "", "description": "", "source": "plan"} | fields)
    except ValidationError as error:
        raise _MistakeError(explain(error), node, error.errors()[0]["loc"][0]) from None


def _stripped(value: Any, node: dict[str, Any], key: str) -> Any:
    """Strip a text, or each one in a list, and refuse an empty one."""
    if isinstance(value, list):
        return [_stripped(one, node, key) for one in value]
    value = value.strip() if isinstance(value, str) else value
    if value == "" or (value is None and key in ("run", "check")):
        raise _MistakeError(f"`{key}` is empty", node, key)
    return value


def _definition(node: Any, defaults: Definition, redactor: Redactor) -> Definition:
    if not isinstance(node, dict):
        raise _MistakeError("a task is a description, or a mapping")
    _refuse_unknown_keys(node, KEYS)
    if isinstance(node.get("resources"), dict):
        _refuse_unknown_keys(node["resources"], tuple(Resources.__dataclass_fields__))
    given = {
        key: _stripped(redactor.value(value), node, key)
        for key, value in node.items()
        if key != "foreach"
    }
    for key in ("after", "inputs"):
        if isinstance(given.get(key), str):
            given[key] = [given[key]]
        elif not isinstance(given.get(key), list | None):
            raise _MistakeError(f"`{key}` should be a name, or a list of them", node, key)
    given["shell"] = _shell(node) or defaults.shell
    task = _validated(given, node)
    if len(task.id) > LONGEST_ID:
        raise _MistakeError(f"`id` should have at most {LONGEST_ID} characters", node, "id")
    if not (task.description or task.run):
        raise _MistakeError("a task needs a `description` or a `run`", node)
    if task.repeatable and (task.once or not task.run):
        cause = "`repeatable` is for a task with `run`, and without `once`"
        raise _MistakeError(cause, node, "repeatable")
    if task.once and not task.run:
        raise _MistakeError("`once` is for a task with `run`", node, "once")
    if defaults.repeatable and given.get("repeatable") is None and task.run and not task.once:
        task = replace(task, repeatable=True)
    return replace(task, foreach=_foreach(task, node, redactor)) if "foreach" in node else task


def _foreach(task: Definition, node: Any, redactor: Redactor) -> str | tuple[JsonValue, ...]:
    if (given := node["foreach"]) is None:
        raise _MistakeError("`foreach` is empty", node, "foreach")
    for key, command in (("run", task.run), ("check", task.check)):
        try:
            check_template(command or "", task.shell)
        except ValueError as error:
            raise _MistakeError(str(error), node, key) from None
    if isinstance(given, str) and given.strip():
        return redactor.text(given).strip()
    try:
        if not isinstance(given, list):
            raise ValueError("it should be a list, or the name of a JSON, CSV or TSV file")
        return tuple(_checked_items(given, (task.run, task.check), task.shell))
    except ValueError as error:
        raise _MistakeError(f"`foreach`: {error}", node, "foreach") from None


def _tasks(nodes: list[Any], defaults: Definition, redactor: Redactor) -> tuple[Definition, ...]:
    nodes = [{"description": node} if isinstance(node, str) else node for node in nodes]
    given: list[Definition] = []
    try:
        for node in nodes:
            given.append(_definition(node, defaults, redactor))
    except _MistakeError as mistake:
        mistake.task = len(given) + 1
        raise
    chosen, made = {task.id for task in given}, Counter[str]()
    tasks: dict[str, Definition] = {}
    above: tuple[str, ...] = ()
    for number, (task, node) in enumerate(zip(given, nodes, strict=True), 1):
        description = task.description or one_line(task.run or "", 200)
        name = task.id or _id_from(description, made, chosen)
        if name in tasks:
            raise _MistakeError(f"duplicate id {name!r}", node, "id", number)
        after = above if node.get("after") is None else task.after
        tasks[name] = replace(task, id=name, description=description, after=after)
        above = (name,)
    _check_order(tasks, nodes)
    return tuple(tasks.values())


def _id_from(description: str, made: Counter[str], chosen: set[str]) -> str:
    """Make an id from the description, so that inserting a task above does not change it."""
    stem = "-".join(re.findall(r"\w+", description.lower()))
    if not 0 < len(stem) <= 32:
        stem = f"{stem[:27].rstrip('-')}-{hashlib.sha256(description.encode()).hexdigest()[:4]}"
    while True:
        made[stem] += 1
        name = stem if made[stem] == 1 else f"{stem}.{made[stem]}"
        if name not in chosen:
            return name


def _check_order(tasks: dict[str, Definition], nodes: list[Any]) -> None:
    for place, task in enumerate(tasks.values()):
        for name in task.after:
            if name not in tasks:
                cause = f"`after` names {name!r}, and no task has that id"
                raise _MistakeError(cause, nodes[place], "after", place + 1)
    try:
        TopologicalSorter({name: task.after for name, task in tasks.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1]
        place = list(tasks).index(cycle[0])
        cause = f"these tasks wait for each other in a cycle: {' -> '.join(cycle[:12])}"
        raise _MistakeError(cause, nodes[place], "after", place + 1) from None


def _checked_items(
    found: list[Any], commands: Iterable[str | None], shell: str | None
) -> list[JsonValue]:
    """Return the items, each scalar as it was typed. A bad one raises ValueError with the cause."""
    if len(found) > MOST_ITEMS:
        raise ValueError(f"its {len(found):,} items are over the limit of {MOST_ITEMS:,}")
    items = Redactor().value([str(one) if isinstance(one, str) else _typed(one) for one in found])
    check_items(items, commands, shell)
    return list(items)


def _typed(value: Any) -> Any:
    """Read a number as a number inside an object or a list, which a command gets as JSON."""
    if isinstance(value, dict):
        return {key: _typed(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    return _scalar(str(value)) if isinstance(value, Bare) else value


def _scalar(text: str) -> JsonValue:
    if text in ("true", "false"):
        return text == "true"
    if len(text) > LONGEST_NUMBER or not NUMBER.fullmatch(text):
        return text
    number: float = json.loads(text)
    is_too_small = number == 0 and text.lower().partition("e")[0].strip("-0.")
    if math.isinf(number) or is_too_small:  # an id, such as the hash 12e03456
        return text
    return number if json.dumps(number) == text else {TYPED: text}


def _in_file(name: str, sweep: Definition, root: Path, redactor: Redactor) -> list[JsonValue]:
    if (path := root / name).exists() and not path.is_file():  # reading a pipe could never end
        raise ValueError(f"{name} is not a regular file")
    template = "\n".join((sweep.run or sweep.description, sweep.check or "", *sweep.inputs))
    found, text = read_list(path, template)
    if secret := redactor.secret_in(text, by_shape=True):
        raise ValueError(f"{name} holds {secret}, which cannot be stored")
    if not isinstance(found, list):
        raise ValueError(f'{name} is not a list. Give JSON such as ["a", "b"], *.csv or *.tsv')
    return found
