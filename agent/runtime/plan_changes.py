"""Find what has changed since the last run, in the plan file and in the inputs of tasks."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from agent.common.text import some_of
from agent.runtime.plan_file import KEYS, Plan
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.model import AgentState
from agent.state.queries import downstream
from agent.state.task import Task
from agent.workspace.access import Workspace
from agent.workspace.walk import content_digest, expand_glob, walk

MOST_LINES = 20
MISSING = "missing-missing"
LARGEST_READ = 64_000_000  # a larger file is judged by its size and time


@dataclass(frozen=True)
class Revision:
    events: tuple[ev.Event, ...]
    differences: tuple[str, ...]


def revise(state: AgentState, plan: Plan | None, root: Path) -> Revision:
    """Return the events that record the changes, and a line about each change to the plan."""
    events: list[ev.Event] = []
    lines = []
    if plan and plan.source != state.plan_source:
        events.append(ev.PlanRead(source=plan.source, tasks=plan.tasks))
        lines = list(_differences(state, plan)) if state.plan_source else []
    state = replay(state, events)
    found = _stale(state, root)
    known = {task.id: task.stale for task in state.tasks.values() if task.stale}
    if (found.causes, found.changed_inputs) != (known, state.changed_inputs):
        events.append(found)
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"Plan: and {len(lines) - MOST_LINES:,} more changes."]
    return Revision(tuple(events), tuple(lines))


def input_digest(root: Path, pattern: str, confined: bool = False) -> str:
    """Return the digest of a file, of all that is in a folder, or of all that a glob matches.

    Its second half is of the files in linked subfolders. What a model names is `confined` to the
    workspace, as its file tools are.
    """
    workspace = Workspace(root)
    if confined and not workspace.can_read(os.path.expanduser(pattern)):
        return MISSING
    files = _files(root, pattern)
    found = sorted(one for one in files if not confined or workspace.can_read(str(one[0])))
    direct = _digest_of(root, [path for path, is_linked in found if not is_linked])
    linked = _digest_of(root, [path for path, is_linked in found if is_linked])
    return f"{direct}-{linked}"


def _differences(state: AgentState, plan: Plan) -> Iterator[str]:
    planned = (t for t in state.tasks.values() if t.definition.source == "plan" and not t.parent)
    old = {task.id: task.latest for task in planned if task.revised != "removed"}
    new = {task.id: task for task in plan.tasks}
    if added := [name for name in new if name not in old]:
        yield f"Plan: added {some_of(added, MOST_LINES)}."
    if removed := [name for name in old if name not in new]:
        yield f"Plan: removed {some_of(removed, MOST_LINES)}."
    for name in (name for name in new if name in old):
        keys = [key for key in KEYS if getattr(old[name], key) != getattr(new[name], key)]
        if "run" in keys and "description" in keys:  # by default it is the command
            keys.remove("description")
        if keys:
            yield f"Plan: changed {', '.join(keys)} of {name}."


def _stale(state: AgentState, root: Path) -> ev.StaleFound:
    if state.cycle.next_at:  # the next cycle redoes it all
        return ev.StaleFound(causes={})
    digest = cache(partial(input_digest, root))

    def changed_inputs(task: Task) -> dict[str, str]:
        names, is_a_models = task.definition.inputs, task.definition.source == "model"
        pairs = zip(() if task.is_sweep else names, task.read, strict=False)
        now = ((name, read, digest(name, is_a_models)) for name, read in pairs)
        return {name: new for name, read, new in now if not _is_same_input(read, new)}

    def own_cause(task: Task) -> str | None:
        old, new = task.definition, task.latest
        if (new.run, new.foreach) != (old.run, old.foreach):
            return "its command has changed"
        if new.shell != old.shell and new.run:
            return "its shell has changed"
        if new.item != old.item:
            return "its item has changed"
        if new.run is None and new.description != task.description:
            return "its description has changed"
        if new.inputs != old.inputs:
            return "its list of inputs has changed"
        for pattern in changed_inputs(task):
            return f"{pattern} has changed"
        for name in old.after if task.turn else ():
            earlier = state.tasks.get(name)
            if earlier and (earlier.turn > task.turn or not earlier.done):
                return f"{name} has changed"
        return None

    ran = {task.id: task for task in state.tasks.values() if _has_run(task)}
    causes = {name: cause for name, task in ran.items() if (cause := own_cause(task))}
    relisted = {
        name: file
        for name, task in ran.items()
        if name not in causes and task.read and isinstance(file := task.definition.foreach, str)
        if not any(_is_same_input(read, digest(file)) for read in (*task.read, MISSING))
    }
    changed = {one: new for name in causes for one, new in changed_inputs(ran[name]).items()}
    changed |= {file: digest(file) for file in relisted.values()}
    causes |= {name: f"{file} has changed" for name, file in relisted.items()}
    for name, through in downstream(state.tasks, causes, relisted).items() if causes else ():
        if name in ran:
            causes.setdefault(name, f"it depends on {through}")
    return ev.StaleFound(causes=causes, changed_inputs=changed)


def _has_run(task: Task) -> bool:
    begun = task.status in ("completed", "in_progress") or (task.status == "failed" and task.done)
    return begun and task.revised != "removed"


def _is_same_input(stored: str, now: str) -> bool:
    """Compare two digests. Formats 1 and 2 stored only the first half."""
    return stored in (now, now.partition("-")[0])


def _digest_of(root: Path, files: list[Path]) -> str:
    whole, found = hashlib.sha256(), False
    for path in files:
        try:
            status = path.stat()
            if status.st_size > LARGEST_READ:
                content = b"%d %d" % (status.st_size, status.st_mtime_ns)
            else:
                content = content_digest(str(path), status)
        except OSError:
            continue
        whole.update(os.fsencode(os.path.relpath(path, root)) + b"\0" + content)
        found = True
    return whole.hexdigest()[:16] if found else "missing"


def _files(root: Path, pattern: str) -> Iterator[tuple[Path, bool]]:
    """Yield each file, and whether a link inside a matching folder leads to it."""
    if "\0" in pattern:
        return
    pattern = os.path.expanduser(pattern)
    for name in [pattern] if os.path.lexists(root / pattern) else expand_glob(root, pattern):
        if os.path.isfile(root / name):
            yield root / name, False
            continue
        linked = set[str]()
        for folder in walk(root, name, follow_links=True):
            is_linked = folder.path in linked
            visible = (one for one in folder.folders if not one.name.startswith("."))
            folder.folders = [one for one in visible if one.name != "__pycache__"]
            below = (one for one in folder.folders if is_linked or one.is_symlink())
            linked.update(f"{folder.path}{one.name}/" for one in below)
            inside = (root / folder.path / one.name for one in folder.files if one.name[0] != ".")
            yield from ((path, is_linked) for path in inside if os.path.isfile(path))
