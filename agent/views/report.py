"""`report.md` says what a finished run did and found. Text from models and tools stays text.

The HTML page shares its sections, and --diff shares its list of changed files.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

from agent.common.errors import UsageError, no_such_task
from agent.common.fs import Disk
from agent.common.redaction import Redactor
from agent.common.settings import workspace_secrets
from agent.common.text import as_text, counted, one_line, printable, some_of
from agent.common.times import format_time
from agent.state.attempt import Evidence
from agent.state.conclusion import answer_of, answering_task, warnings_of
from agent.state.describe import ANSWER_TITLES
from agent.state.model import LIMITED, AgentState, Stop
from agent.state.revision import parts_of
from agent.store.layout import AgentPaths
from agent.store.lease import holder_of, live_holder
from agent.views.plots import Plots
from agent.workspace.authors import Authors, last_sign_of_work
from agent.workspace.compare import Comparer
from agent.workspace.diff import Change, changes_by, ignored_caches, in_the_way, unified_diff
from agent.workspace.history import History, not_covered, stored_history

MOST_LISTED = 200  # changed files in a report
MOST_DIFFS = 30  # for a review
LONGEST_DIFF = 20_000
MOST_CHARACTERS = 150_000  # of all its diffs
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>&#|~]|(?<!\w)_|_(?!\w)")


class Citation(NamedTuple):
    step: str  # the page links to it
    text: str


class ReportItem(NamedTuple):
    title: str
    text: str = ""  # shown as it is, in a block
    note: str = ""
    citations: tuple[Citation, ...] = ()
    is_diff: bool = False


class ReportedFiles(NamedTuple):
    changes: list[ReportItem]
    plots: Plots


class ChangedFiles:
    """These are the changes that the agent, or one of its tasks, made to the workspace."""

    def __init__(
        self,
        paths: AgentPaths,
        state: AgentState,
        redactor: Redactor,
        task: str | None = None,
        history: History | None = None,
    ) -> None:
        history = history or _current_history(paths, state, redactor)
        self._history, self._state, self._redactor = history, state, redactor
        changes = changes_by(history, None if task is None else _authors(history, state, task))
        self._caches = ignored_caches(state.options.root, (one.path for one in changes))
        self.all = [one for one in changes if one.path not in self._caches]
        self._in_the_way = in_the_way(changes)

    def shown(self, change: Change) -> dict[str, Any]:
        return {
            "path": change.path,
            "change": change.kind,
            "task_id": change.task_ids[-1],
            "task_ids": list(change.task_ids),
            "shared": change.is_shared,
            "covered": not any(one and one.omitted for one in (change.before, change.after)),
            "note": _note(change),
        }

    def diff(self, change: Change) -> str:
        first = self._in_the_way.get(change.path, ())
        is_blocked = any(one.path in self._caches or self.diff(one)[0] == "#" for one in first)
        return unified_diff(self._history, change, self._redactor, is_blocked=is_blocked)

    def caveats(self) -> Iterator[str]:
        if words := not_covered(self._history.tree):
            yield self._redactor.text(f"The file history does not cover: {words}.")
        if self._caches:
            yield f"Left out, in caches that git ignores: {counted(len(self._caches), 'file')}."
        if warning := self._state.history.warning:
            yield warning
        if self._history.is_trimmed:
            yield "The oldest changes are left out: the file history had reached --history-mb."
        if self._state.history.unrecorded_turns or not self._state.options.history:
            yield "Some of its work was done while no file history was kept, and is left out."


def write_report(
    paths: AgentPaths, disk: Disk, state: AgentState, stop: Stop, files: ReportedFiles
) -> None:
    connection, usage, (changes, plots) = state.connection, state.usage, files
    by = "No language model worked on this goal."
    if connection and connection.provider != "mock":
        by = f"Model: {_inline(connection.model)}; {usage.steps:,} steps, {usage.tokens:,} tokens."
    parts = [
        f"# {_inline(state.goals[0])}",
        *(f"Further goal: {_inline(goal)}" for goal in state.goals[1:]),
        *_answer(state, stop, plots),
        f"Agent `{state.identity.id}` {stop.status}, with {state.tasks.count_done} of "
        f"{len(state.tasks)} tasks done. {by}",
        *(f"**Warning:** {_inline(text)}" for text in warnings_of(state)),
        *_plot_links(plots),
    ]
    tasks = (
        ReportItem(f"{task.description} ({task.status})", task.result or "")
        for task in state.tasks.values()
    )
    for title, items in (sections(state, changes) | {"Tasks": tasks}).items():
        for place, item in enumerate(items):
            if not place:
                parts.append(f"## {title}")
            parts.append(f"{'###' if item.text else '-'} {_inline(item.title)}")
            if item.note:
                parts.append(_inline(item.note))
            if item.text:
                parts.append(_block(item.text, "diff" if item.is_diff else "text"))
            parts += (_inline(one.text) for one in item.citations)
    disk.replace(paths.folder / "report.md", ["\n\n".join(parts).encode(), b"\n"])


def sections(state: AgentState, changes: list[ReportItem]) -> dict[str, Iterable[ReportItem]]:
    """Return the sections that both reports share, as plain text for each to escape."""
    branch = state.options.branch.shown if state.options.branch else {}
    return {
        "Branch": (
            ReportItem(f"To {verb} {branch['name']}", branch[verb])
            for verb in ("review", "merge")
            if branch
        ),
        "Failed or skipped": (
            ReportItem(f"{task.id} ({task.status}): {one_line((task.result or '')[-300:], 300)}")
            for task in state.tasks.values()
            if task.status in ("failed", "skipped")
        ),
        "Changed files": changes,
        "The latest messages from the model": (
            ReportItem(f"{format_time(one.at)}, {one.task_id}", one.text)
            for one in state.notifications
        ),
        "Findings": _findings(state),
        "The latest changes to the plan": (
            ReportItem(f"{format_time(one.at)}: {one.text}") for one in state.revisions
        ),
    }


def answers_in_markdown(state: AgentState) -> bool:
    """A command's output and a typed result are not Markdown, and are shown as they are."""
    has_a_model = any(task.kind == "model" for task in state.tasks.values())
    return has_a_model and state.options.output_schema is None


def evidence_for_the_answer(state: AgentState) -> list[Citation]:
    task = answering_task(state)
    return [_cite("Checked in", one) for one in task.evidence] if task else []


def reported(
    paths: AgentPaths, state: AgentState, redactor: Redactor, history: History | None = None
) -> ReportedFiles:
    """List as many changes as fit in a report. A run passes its own `history`, to save memory."""
    plots = Plots(paths, state, redactor)
    if not state.history.head:
        return ReportedFiles([], plots)
    items, budget, whole = [], MOST_CHARACTERS, f"--diff {paths.id} has"
    try:
        changes = ChangedFiles(paths, state, redactor, history=history)
        for change in changes.all[:MOST_LISTED]:
            diff = changes.diff(change) if budget > 0 else f"[No room is left here; {whole} it.]"
            budget -= len(diff)  # its whole length, so that the time is bounded too
            if len(diff) > LONGEST_DIFF:
                diff = f"{diff[:LONGEST_DIFF]}\n[Cut short; {whole} all of it.]"
            path = redactor.text(printable(change.path))
            title = f"{path} ({change.kind}, {change.task_ids[-1]})"
            items.append(ReportItem(title, diff.rstrip("\n"), _note(change), is_diff=True))
    except UsageError as error:
        return ReportedFiles([ReportItem(str(error))], plots)
    if (more := len(changes.all) - MOST_LISTED) > 0:
        items.append(ReportItem(f"Left out here: {counted(more, 'more file')}; {whole} them all."))
    plots.made = list(dict.fromkeys(filter(None, (plots.find(one.path) for one in changes.all))))
    return ReportedFiles([*items, *map(ReportItem, changes.caveats())], plots)


def changed_files(paths: AgentPaths, state: AgentState, redactor: Redactor) -> list[str]:
    """List the changed files for a review. The first of them have their diffs."""
    if not state.history.head:
        return ["(no file history is kept)"]
    try:
        changes = ChangedFiles(paths, state, redactor)
        diffs = [changes.diff(one)[:LONGEST_DIFF] for one in changes.all[:MOST_DIFFS]]
    except UsageError as error:
        return [f"({error})"]
    names = (f"{printable(one.path)} ({one.kind})" for one in changes.all)
    hunks = (diff[max(diff.find("\n@@"), 0) :] for diff in diffs)
    return [name + diff for name, diff in zip_longest(names, hunks, fillvalue="")] or ["(none)"]


def _findings(state: AgentState) -> Iterator[ReportItem]:
    for key, finding in state.findings.items():
        citations = []
        if (step := finding.step) and finding.task_id:
            show = shlex.join(("--show", state.identity.id, "--task", finding.task_id))
            citations.append(Citation(step, f"Recorded in step {step}; {show} has the steps."))
        if source := finding.source:
            lead = "From" if source.has_value else "No output has it word for word. The last was"
            citations.append(_cite(lead, source))
        yield ReportItem(key, as_text(finding.value), format_time(finding.at), tuple(citations))


def _cite(lead: str, source: Evidence) -> Citation:
    return Citation(source.step, f"{lead} step {source.step}, {source.call}: {source.excerpt}")


def _answer(state: AgentState, stop: Stop, plots: Plots) -> Iterator[str]:
    from agent.views.markdown import as_markdown

    if stop.reason == "unverified":
        yield f"**The work is unverified.** {_inline(stop.detail)}"
    if stop.status == "failed":
        yield f"**There is no answer.** {_inline(stop.detail)}"
    elif answer := answer_of(state):
        markdown = answers_in_markdown(state) and as_markdown(_CONTROL.sub("", answer), plots)
        title = ANSWER_TITLES[stop.reason if stop.reason in LIMITED else "done"]
        yield from (f"## {title}", markdown or _block(answer))
        yield from (f"- {_inline(one.text)}" for one in evidence_for_the_answer(state))


def _plot_links(plots: Plots) -> Iterator[str]:
    if listed := plots.made[:MOST_LISTED]:
        yield "## Plots"
        yield "\n".join(f"- [{_inline(plots.name(one))}]({plots.link(one)})" for one in listed)
    if more := len(plots.made) - len(listed):
        yield f"Left out here: {counted(more, 'more plot')}."


def _inline(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _CONTROL.sub("", one_line(text, 4000)))


def _block(text: str, language: str = "text") -> str:
    text = _CONTROL.sub("", text)  # first, since this can join two runs of backticks
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _current_history(paths: AgentPaths, state: AgentState, redactor: Redactor) -> History:
    """Return the stored history, plus what running or interrupted tasks have changed so far."""
    history, recorded = stored_history(paths, state), state.history
    redactor.learn_all(workspace_secrets(state.options.root))
    if recorded.active or recorded.written:
        until = None if live_holder(paths) else last_sign_of_work(paths, state, holder_of(paths))
        with suppress(FileNotFoundError):  # the workspace is gone, or on another machine
            comparer = Comparer(history, state.options, paths, redactor)
            history.assume(comparer.workspace(Authors.of(recorded, until)))
    return history


def _authors(history: History, state: AgentState, name: str) -> set[str]:
    task = state.tasks.get(name)
    if not (task or any(name in step.task_ids for step in history.steps)):
        raise no_such_task(state.identity.id, name)
    if task and task.recorded_as != name:
        raise UsageError(f"A sweep of commands is recorded as a whole: give --task {task.parent}.")
    return {name, *(one.id for one in (parts_of(state.tasks, task) if task else ()))}


def _note(change: Change) -> str:
    notes = []
    if change.is_shared:
        names = some_of(change.task_ids)
        notes.append(f"Several tasks were at work, and any may have done this: {names}.")
    if change.is_mixed:
        notes.append("Part of this may be the work of another task, or of somebody else.")
    if change.is_contested:
        notes.append("Another agent was at work at the same time, and may have done this.")
    return " ".join(notes)
