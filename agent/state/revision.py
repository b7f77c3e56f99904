"""Change the tasks when the plan is revised, and list a sweep's items."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from pydantic import JsonValue

from agent.common.text import one_line
from agent.state.attempt import Attempt, Listed, Sleeping
from agent.state.model import AgentState
from agent.state.task import Definition, Task, Tasks

_LISTED = Attempt(phase=Listed())
_EPOCH = datetime.fromtimestamp(0, UTC)
PLACEHOLDER = re.compile(r"(?<!\$)\{item((?:\.[\w-]+)*)\}")  # ${item} is the shell's
_LABEL = re.compile(r"[\w.+-]{1,40}")
NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
TYPED = "$number"  # {"$number": "1.10"} stores a number that JSON would write back as 1.1


def reopened(task: Task) -> Task:
    """Make the task pending as the plan file has it now, with what its next attempt must know."""
    return Task(
        task.latest,
        result=task.result,
        attempts=task.attempts,
        outcome_unknown=task.outcome_unknown,
        needs_rerun_approval=task.needs_rerun_approval,
        denied=task.denied,
        called=task.called,
        ask_before=task.ask_before,
    )


def following(state: AgentState, plan: Sequence[Definition]) -> Tasks:
    """Make the tasks follow the plan file. One that has begun only gets `revised`."""
    unapproved = {request.task_id for request in state.requests if request.kind == "command"}
    tasks = {}
    for new in plan:
        old = state.tasks.get(new.id)
        tasks[new.id] = (
            Task(new) if old is None else _revised(old, new, awaits_approval=old.id in unapproved)
        )
        for one in state.tasks.members_of(new.id) if new.foreach is not None else ():
            now = member(new, one.id, one.latest.item)
            tasks[one.id] = one if one.revised == "removed" else _revised(one, now)
    for task in state.tasks.values():
        if task.id in tasks:
            continue
        if task.definition.source != "plan":
            tasks[task.id] = task
        elif task.status not in ("pending", "failed") and task.id not in unapproved:
            tasks[task.id] = replace(task, revised="removed")
    return Tasks(tasks.values())


def _revised(old: Task, new: Definition, *, awaits_approval: bool = False) -> Task:
    pending = Task(new, attempts=old.attempts)
    if old.revised == "removed" and (old.status == "skipped" or new.foreach is not None):
        return pending  # it is back in the plan, and some of its work was skipped
    if old.definition == new:
        return replace(old, revised=None) if old.revised else old
    if awaits_approval:  # an approval is for what was shown
        return replace(pending, outcome_unknown=old.outcome_unknown)
    same_status = replace(pending, status=old.status, result=old.result)
    if old.status in ("pending", "failed") and not old.done:
        return replace(same_status, outcome_unknown=old.outcome_unknown, denied=old.denied)
    if not old.is_sweep or new.foreach is None or (old.attempt and old.attempt.ending):
        return replace(old, revised=new)
    if old.definition.foreach != new.foreach:
        return pending  # it is listed again, and its finished members stay finished
    attempt = _LISTED if isinstance(old.phase, Listed) else old.attempt
    return replace(same_status, turn=old.turn, read=old.read, attempt=attempt)


def listed(tasks: Tasks, sweep: Task, items: Mapping[str, JsonValue]) -> Tasks:
    """Put a sweep's members behind it. One that has left the list stays if it ran."""
    earlier = {task.id: task for task in tasks.members_of(sweep.id)}
    members = []
    for name, item in items.items():
        new, old = member(sweep.definition, name, item), earlier.get(name)
        is_kept = old and (old.definition.item == item or old.attempt)
        members.append(_revised(old, new) if old and is_kept else Task(new))
    for task in (task for task in earlier.values() if task.id not in items):
        if task.status not in ("pending", "failed"):
            members.append(replace(task, revised="removed"))
        elif task.attempts and sweep.definition.source == "model":
            # Or else leaving out what has failed would pass for success.
            result = f"It was left out of the list.\nIt had failed: {task.result}"
            members.append(replace(task, status="skipped", result=result, skipped_by=sweep.id))
    others = [task for task in tasks.values() if task.id not in earlier]
    place = [task.id for task in others].index(sweep.id)
    return Tasks([*others[:place], replace(sweep, attempt=_LISTED), *members, *others[place + 1 :]])


def redone(before: Tasks, reset: Sequence[str], dropped: Sequence[str]) -> Tasks:
    """Start the tasks in `reset` over, and remove those in `dropped`."""
    gone = set(dropped)
    tasks = {task.id: task for task in before.values() if task.id not in gone}
    for task in (tasks[name] for name in reset if name in tasks):
        tasks[task.id] = Task(task.latest, attempts=task.attempts)
    for name in {tasks[name].parent for name in reset if name in tasks}:
        if (sweep := tasks.get(name or "")) and sweep.status != "pending":  # it keeps its list
            tasks[sweep.id] = replace(sweep, status="in_progress", result=None, attempt=_LISTED)
    return Tasks(tasks.values())


def has_failures(tasks: Tasks, name: str) -> bool:
    """Return whether the task or a member has failed. A skipped item leaves its sweep pending."""
    return tasks[name].status == "failed" or tasks.statuses(name)["failed"] > 0


def after_edit(tasks: Tasks, new: Definition) -> Tasks:
    """Make the task pending, with a sweep's failed members. The others keep their results."""

    def again(task: Task) -> Task:
        return replace(reopened(task), ask_before=task.called)

    old = tasks[new.id]
    task = again(replace(old, definition=new))
    if old.result and not new.run and old.description not in new.description:
        note = f"It said this, which holds where it is not corrected: {old.description}"
        task = replace(task, result=f"{old.result}\n{note}")
    if new.run and new.run == old.definition.run and old.failed_a_check:
        task = replace(task, needs_rerun_approval=True)
    failed = (one for one in tasks.members_of(new.id) if one.status == "failed")
    return tasks.with_tasks([task, *map(again, failed)])


def after_skip(tasks: Tasks, task: Task, reason: str, by: str | None) -> Tasks:
    """Skip a task with what serves it. One in progress is marked, for the run to end."""

    def skip(one: Task) -> Task:
        if one.status != "in_progress":
            cause = f"\nIt had failed: {one.result}" if one.status == "failed" else ""
            result = one_line(reason, 4000) + cause
            return replace(one, status="skipped", result=result, skipped_by=by, outcome_unknown=())
        attempt = one.attempt
        if attempt and isinstance(sleep := attempt.phase, Sleeping) and sleep.job:
            attempt = replace(attempt, phase=replace(sleep, wake_at=_EPOCH))
        return replace(one, skip_reason=reason, attempt=attempt)

    members = (one for one in parts_of(tasks, task) if not one.done)
    repairs = (one for one in tasks.values() if one.repair_of == task.id and not one.done)
    repairs = (one for one in repairs if one.status == "pending" or not by)
    changed = [skip(one) for one in (task, *members, *repairs)]
    if (sweep := tasks.get(task.parent)) and sweep.status == "failed":  # it may now succeed
        changed.append(reopened(sweep))
    return tasks.with_tasks(changed)


def parts_of(tasks: Tasks, task: Task) -> Iterator[Task]:
    """Yield a task's members and delegates, and theirs."""
    delegates = tasks.named(tasks.graph.delegates.get(task.id) or ())
    for part in (*tasks.members_of(task.id), *delegates):
        yield part
        yield from parts_of(tasks, part)


def after_a_models_redo(before: Tasks, tasks: Tasks, reset: tuple[str, ...], reason: str) -> Tasks:
    """Keep what guards the reset tasks against repeats, and tell the first why it is redone."""
    changed, names = {}, set(reset)
    dropped = (task for task in before.values() if task.id not in tasks)
    by_dropped = [name for task in dropped for name in task.called]  # which will be added anew
    for task in (tasks[name] for name in reset if name in tasks):
        old = before[task.id]
        has_run = any(map(_may_have_run, (old, *before.members_of(old.id))))
        is_asked_for = task.parent not in names  # a sweep asks once for all its members
        result = f"{old.result or ''}\nWhat it did still stands. It is redone because: {reason}"
        called = tuple(dict.fromkeys((*old.called, *by_dropped)))
        changed[task.id] = replace(
            task,
            result=result.strip() if task.id == reset[0] and not task.definition.run else None,
            needs_rerun_approval=task.definition.once and is_asked_for and has_run,
            denied=old.denied,
            called=called,
            ask_before=called,
        )
    return tasks.with_tasks(changed.values())


def _may_have_run(task: Task) -> bool:
    """Return whether the task may have run to its end, which a failed one has not."""
    is_unsettled = task.outcome_unknown or task.failed_a_check or task.needs_rerun_approval
    return task.status == "completed" or bool(is_unsettled)


def item_text(item: JsonValue) -> str:
    """Return text as it is, and anything else as JSON, with its numbers as they were typed."""
    return item if isinstance(item, str) else _as_json(item)


def _as_json(value: JsonValue) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    pairs = (f"{_as_json(key)}: {_as_json(one)}" for key, one in value.items())
    return _as_typed(value) or "{" + ", ".join(pairs) + "}"


def by_value(item: JsonValue) -> JsonValue:
    """Convert an item to ordinary JSON, in which 1.10 and 1.1 are the same number."""
    if isinstance(item, list):
        return list(map(by_value, item))
    if not isinstance(item, dict):
        return item
    if typed := _as_typed(item):
        number: float = json.loads(typed)
        return number
    return {key: by_value(one) for key, one in item.items()}


def _as_typed(value: dict[str, JsonValue]) -> str | None:
    typed = value.get(TYPED) if len(value) == 1 else None
    return typed if isinstance(typed, str) and NUMBER.fullmatch(typed) else None


def value_at(placeholder: re.Match[str], item: JsonValue) -> str:
    for field in placeholder[1].split(".")[1:]:
        if not isinstance(item, dict) or field not in item:
            raise LookupError(f"it has nothing for {placeholder[0]}")
        item = item[field]
    return item_text(item)


def filled(text: str, item: JsonValue) -> str:
    """Fill in the placeholders without quoting, so the result must never reach a shell."""

    def value(placeholder: re.Match[str]) -> str:
        try:
            return value_at(placeholder, item)
        except LookupError:
            return placeholder[0]

    return PLACEHOLDER.sub(value, text)


def with_ids(sweep_id: str, items: Iterable[JsonValue]) -> dict[str, JsonValue]:
    """Give each item an id from its value, so that the id outlasts a change to the list."""
    seen, named = Counter[str](), {}
    for item in items:
        seen[label := _label(by_value(item))] += 1
        named[f"{sweep_id}:{label}" + (f"~{seen[label]}" if seen[label] > 1 else "")] = item
    return named


def _label(item: JsonValue) -> str:
    if isinstance(item, dict):
        item = item.get("id", item.get("name", dict(sorted(item.items()))))
    if _LABEL.fullmatch(text := unicodedata.normalize("NFC", item_text(item))):
        return text
    words = "-".join(re.findall(r"\w+", text))[:30]
    return f"{words}-{hashlib.sha256(text.encode()).hexdigest()[:8]}".lstrip("-")


def member(sweep: Definition, name: str, item: JsonValue) -> Definition:
    """Define the task for one item. Its commands stay templates, and are filled in as they run."""
    description = filled(sweep.description, item)
    if not PLACEHOLDER.search(sweep.description):
        description += f" ({one_line(item_text(item), 60)})"
    return Definition(
        id=name,
        description=description,
        parent=sweep.id,
        item=item,
        run=sweep.run,
        once=sweep.once,
        check=sweep.check if checks_each_item(sweep) else None,
        inputs=tuple(filled(pattern, item) for pattern in sweep.inputs),
        shell=sweep.shell,
        timeout=sweep.timeout,
        retries=sweep.retries,
        executor=sweep.executor,
        resources=sweep.resources,
        allow_failure=sweep.allow_failure,
        repeatable=sweep.repeatable,
        sandbox=sweep.sandbox,
        source=sweep.source,
    )


def checks_each_item(sweep: Definition) -> bool:
    return bool(PLACEHOLDER.search(sweep.check or ""))
