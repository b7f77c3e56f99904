"""Make a new agent from an earlier moment of another, with its own copy of the history."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import TypeVar

from agent.api.branching import name_taken, reserved
from agent.api.undo import check_is_recorded_alone
from agent.common.errors import UsageError, no_such_task
from agent.common.fs import Disk
from agent.common.git import git
from agent.common.output import PREFIX, READABLE, open_output
from agent.common.redaction import Redactor
from agent.common.settings import workspace_secrets
from agent.common.text import as_text, one_line, some_of
from agent.state import events as ev
from agent.state.apply import apply, replay
from agent.state.attempt import Idle, InTool
from agent.state.model import AgentState, FileHistory, Identity, Stop
from agent.state.queries import background_of, may_have_acted, open_calls
from agent.state.task import Task, Tasks
from agent.store.catalog import check_no_undo_is_open
from agent.store.checkpoint import Checkpoint, Loaded
from agent.store.inbox import Inbox
from agent.store.journal import ORIGIN, Journal, Position, replayed
from agent.store.layout import AgentPaths, check_id, claim_new_id, scan
from agent.store.ownership import keep_from_git
from agent.tools.context import IMAGE
from agent.workspace.authors import Authors
from agent.workspace.compare import Comparer
from agent.workspace.hiding import Hiding
from agent.workspace.history import History, Tree, not_covered, stored_history
from agent.workspace.restore import Restorer
from agent.workspace.worktree import Worktree

NOT_REWOUND = "The workspace may hold files from a later attempt at this work."
_REFERENCE = re.compile(f"{PREFIX}({READABLE.pattern}|{IMAGE.pattern})")
E = TypeVar("E", bound=ev.Event)


def fork_agent(
    source: AgentPaths,
    loaded: Loaded,
    disk: Disk,
    now: datetime,
    *,
    at: str | None,
    name: str | None,
    workspace: Path | None,
    with_files: bool,
    dry_run: bool,
    redactor: Redactor,
    announce: Callable[[str], None],
) -> str | None:
    check_no_undo_is_open(latest := loaded.state)
    _check_workspace(workspace, with_files=with_files)
    if name is not None:
        check_id(name)
        if name in scan(source.dir):
            raise UsageError(f"The id {name!r} is taken. Choose another --id.")
    if at is None:
        told = (one for one in Inbox(source, disk).unread(latest) if isinstance(one, ev.Told))
        count, state = None, replay(latest, told)
    else:
        count, state = _before(source, loaded, at)
    if workspace and with_files:
        files, tree = _files_at(source, latest, state, at, redactor)
        if words := not_covered(tree, everything=True):
            announce(f"Left out, since the file history does not cover them: {words}.")
        if not dry_run:
            workspace.mkdir(parents=True, exist_ok=True)
            restorer = Restorer(files, disk, workspace, keep_times=True)
            restorer.restore({path: entry for path, entry in tree.items() if not entry.omitted})
            if left := [f"{path} ({cause})" for path, cause in restorer.left.items()]:
                announce(f"Could not be written: {some_of(left, 10, 200)}.")
    if dry_run:
        return None
    if workspace:
        way = os.path.relpath(workspace, source.dir.resolve())
        options = replace(latest.options, workspace=str(workspace), workspace_from_dir=way)
        originals = map(str, Hiding(latest.options).search())  # the copy must not read these
        options = replace(options, hidden_targets=tuple(originals), worktree=False, branch=None)
        latest = replace(latest, options=options)
    if not with_files:
        state = replace(state, notes=(*state.notes, NOT_REWOUND))
    owner = state if with_files else latest  # of the files that the fork will find
    state = replace(state, watched=replace(owner.watched, unseen=may_have_acted(owner)))
    paths = AgentPaths(source.dir, name) if name else claim_new_id(disk, source.dir, now)
    if branch := latest.options.branch:
        tip = git(Path(branch.checkout), "rev-parse", "--verify", f"refs/heads/{branch.name}")
        if not (own := reserved(branch, paths, tip)):
            raise name_taken(paths.id)
        Worktree(own).make()
        latest = replace(
            latest, options=replace(latest.options, workspace=str(own.root), branch=own)
        )
    # Built aside: half of the copied history would load as the original agent, with its keys.
    with tempfile.TemporaryDirectory(prefix=".fork-", dir=source.dir) as aside:
        draft = AgentPaths(Path(aside), paths.id)
        origin = f"{source.id} before its task {at}" if at else source.id
        first = ev.StateSnapshot(state=_initial_state(state, latest, paths.id, origin, now), at=now)
        snapshot = _with_own_outputs(first, source, draft, disk)
        events = islice(replayed(source.journal, loaded.end), count)
        history = (_with_own_outputs(event, source, draft, disk) for event, _ in events)
        end = _write(draft, disk, history, snapshot)
        disk.rename(draft.folder, paths.folder)
    checkpoint = Checkpoint(apply(snapshot.state, snapshot), 1, end).encode()
    for path in (paths.backup(1), paths.checkpoint):
        disk.replace(path, [checkpoint])
    keep_from_git(paths.dir, latest.options.origin, paths.id, announce)
    return paths.id


def _before(source: AgentPaths, loaded: Loaded, task_id: str) -> tuple[int, AgentState]:
    """Count the events before the task's first attempt in its latest cycle, and give the state."""
    found, before = None, None
    for count, (event, state) in enumerate(replayed(source.journal, loaded.end)):
        begins = isinstance(event, ev.TaskStarted) and event.task_id == task_id
        if begins and before and not before.tasks[task_id].attempts:
            found = count, before
        before = state
    if found:
        return found
    if (task := loaded.state.tasks.get(task_id)) is None:
        raise no_such_task(source.id, task_id)
    cause = "is lost from the journal" if task.attempts else "has not come yet"
    raise UsageError(f"The start of task {task_id} {cause}. Without --at, it forks from now.")


def _initial_state(
    then: AgentState, latest: AgentState, name: str, origin: str, now: datetime
) -> AgentState:
    restarted = {task.id: _started_over(then, task) for task in then.tasks.in_progress()}
    user = then.identity.user
    return replace(
        then,
        identity=Identity(id=name, user=user, created_at=now, nonce=os.urandom(8).hex()),
        stop=Stop(status="paused", reason="forked", detail=f"Forked from {origin}.", exit_code=3),
        options=replace(latest.options, temporal=None, temporal_queue=None),
        connection=latest.connection,
        quirks=replace(latest.quirks, not_before=None, failing_since=None),
        tasks=Tasks(restarted.get(task.id, task) for task in then.tasks.values()),
        transcript=tuple(
            message for message in then.transcript if message.task_id not in restarted
        ),
        requests=(),
        background=(),
        to_commit=(),
        always_allowed=(),
        granted_hosts=(),
        history=FileHistory(number=latest.history.number),  # it begins one of its own
    )


def _started_over(state: AgentState, task: Task) -> Task:
    """Reset a task. The fork cannot know the outcome of what the original has in flight."""
    calls, unknown, run = open_calls(state, task.id), task.outcome_unknown, task.definition.run
    if calls and (task.job or isinstance(task.phase, InTool) or task.phase == Idle(repeating=True)):
        unknown += (one_line(f"{calls[0].name}({as_text(calls[0].arguments)})", 300),)
    elif run and (task.job or (task.attempt and task.attempt.ending)):
        unknown += (f"`{one_line(run, 80)}` (begun by the original agent)",)
    for job in (one.job for one in background_of(state, task) if not one.ended):
        unknown += (f"`{one_line(job.command, 80)}` (begun by the original agent)",)
    return replace(task, status="pending", attempt=None, outcome_unknown=unknown)


def _with_own_outputs(event: E, source: AgentPaths, draft: AgentPaths, disk: Disk) -> E:
    def copied(reference: re.Match[str]) -> str:
        name = re.sub(r"jobs/(\w+)-(\w+)/output", r"outputs/\1_\2", reference[1])
        if not (copy := draft.folder / name).exists():
            with suppress(FileNotFoundError), open_output(source.folder, reference[1]) as file:
                disk.replace(copy, iter(lambda: file.read(1 << 20), b""))
        return PREFIX + name

    text, references = _REFERENCE.subn(copied, event.model_dump_json())
    return type(event).model_validate_json(text) if references else event


def _write(
    draft: AgentPaths, disk: Disk, history: Iterator[ev.Event], snapshot: ev.Event
) -> Position:
    journal = Journal(disk, draft.journal, ORIGIN, 1, fresh_start=False)
    with closing(journal):
        while batch := list(islice(history, 100)):
            journal.append(batch)
            if journal.is_full:
                journal.roll()
                journal.seal()
        journal.append([snapshot])
    return journal.end


def _files_at(
    source: AgentPaths, latest: AgentState, then: AgentState, at: str | None, redactor: Redactor
) -> tuple[History, Tree]:
    """Return the history, and the files as they were before the task `at` or as they are now."""
    history = stored_history(source, latest)
    if at is None:
        redactor.learn_all(workspace_secrets(latest.options.root))
        with suppress(FileNotFoundError):  # the workspace is gone, and its last snapshot serves
            history.assume(Comparer(history, latest.options, source, redactor).workspace(Authors()))
        return history, history.tree
    check_is_recorded_alone(then.tasks[at])
    if not then.options.history or then.history.number < history.steps[0].number:
        raise UsageError(f"The file history does not have the moment before task {at}.")
    return history, history.tree_at(then.history.number)


def _check_workspace(folder: Path | None, *, with_files: bool) -> None:
    if not with_files:
        if folder and not folder.is_dir():
            raise UsageError(f"The workspace {folder} is not there. --with-files would fill it.")
    elif folder is None:
        raise UsageError("--with-files needs --workspace DIR, a new or empty folder.")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(
            f"--with-files writes into a new or empty folder, and {folder} is not. "
            "If a fork into it was cut off, empty it."
        )
