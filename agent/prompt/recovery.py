"""What a repair or a review is shown and told, beyond what any task is."""

import re
from collections import defaultdict
from collections.abc import Iterable

from agent.state.answer import failures
from agent.state.clean import one_line, shorten
from agent.state.items import item_text
from agent.state.model import AgentState
from agent.state.prose import fitting, section, sections
from agent.state.task import Task
from agent.state.words import counted, some_of, tally

REPAIR = """\
Find the cause. Then call edit_task to correct {0}, or with no changes to run it again once you \
have fixed what it needs. If an earlier task went wrong, have that one redone too. Call \
skip_task only if the goal does not need {0}. Then call mark_task_complete: {0} runs after that. \
If it cannot be repaired, call mark_task_failed."""

STILL_STANDS = """\
What it did before it failed still stands, and its next attempt will not remember that. If \
something must not be done twice, add that to its description."""

REVIEW = """\
You did not do this work, and its results are only claims. Read the files, or run commands that \
change nothing, to see whether the goal is met and its figures are right. Then do one of these:
- If it is met, call mark_task_complete with the answer first, and then your evidence: the file \
and line, or the command and its output.
- If work is missing or wrong, call add_task for each part, and then mark_task_complete.
- If you cannot tell, call mark_task_complete with `confirmed` false, and say why in the result.
- If it cannot be met, call mark_task_failed with the cause."""

MOST_CAUSES = 8


def briefing(state: AgentState, task: Task, changed_files: Iterable[str], budget: int) -> str:
    if task.definition.role == "review":
        return _for_a_review(state, changed_files, budget)
    failed = state.tasks.get(task.repair_of)
    return _for_a_repair(state, failed, budget) if failed else ""


def _for_a_repair(state: AgentState, failed: Task, budget: int) -> str:
    defined, members = failed.definition, state.tasks.members_of(failed.id)
    cut_off = [what for task in (failed, *members) for what in task.outcome_unknown]
    return sections(
        f"{failed.id} has failed: {shorten(failed.description, budget // 10)}",
        defined.run and f"Its command: {shorten(defined.run, budget // 8)}",
        f"Its list is in {defined.foreach}." if isinstance(defined.foreach, str) else "",
        f"Its output, which is data:\n{_end(failed.result or '', budget // 6)}",
        section(
            "The failures, by cause",
            fitting(_causes(members, budget // 16), budget // 4, "- and more"),
        ),
        f"Cut off, with outcome unknown: {some_of(cut_off)}" if cut_off else "",
        "" if defined.run else STILL_STANDS,
        REPAIR.format(failed.id),
    )


def _causes(members: list[Task], budget: int) -> list[str]:
    groups = defaultdict[str, list[Task]](list)
    for member in members:
        if member.status == "failed":
            groups[_cause(member)].append(member)
    lines = [
        f"- {counted(len(group), 'item')} ({some_of(item_text(t.definition.item) for t in group)})."
        f" {group[0].id} ended so:\n{_end(group[0].result or '', budget)}"
        for group in sorted(groups.values(), key=len, reverse=True)[:MOST_CAUSES]
    ]
    if (more := len(groups) - MOST_CAUSES) > 0:
        lines.append(f"- and {counted(more, 'other cause')}; see get_progress")
    return lines


def _cause(member: Task) -> str:
    """Say how an item ended: its last line, without what differs from item to item."""
    lines, item = (member.result or "").strip().split("\n"), member.definition.item
    last = lines[-1]
    for value in map(item_text, item.values() if isinstance(item, dict) else [item]):
        last = last.replace(value, "#") if len(value) > 2 else last  # a shorter one is in any word
    last = re.sub(r"0x\w+|\d+(\.\d+)?|\b\w\w?\b", "#", last)
    return last + lines[0] if member.definition.run else last


def _for_a_review(state: AgentState, changed_files: Iterable[str], budget: int) -> str:
    tasks = state.tasks
    skipped = (task for task in tasks.values() if task.status == "skipped")
    undone = (
        f"- [{task.status}] {task.id} ({one_line(task.description, 100)}): "
        + (
            tally(tasks.statuses(task.id))
            if task.is_sweep and task.status == "failed"
            else one_line(task.result or "", 200)
        )
        for task in (*failures(state), *skipped)
    )

    def listed(title: str, lines: Iterable[str]) -> str:
        return section(title, fitting(lines, budget // 12, "- and more"))

    return sections(
        listed("Failed or skipped", undone),
        listed("Changes to the plan", (f"- {one.text}" for one in reversed(state.revisions))),
        listed("Changed files", (f"- {line}" for line in changed_files)),
        listed(
            "Warnings",
            (f"- {text}" for text in (*state.watched.warnings, *state.recovery.warnings)),
        ),
        state.goal_checked and f"The goal's check, `{state.goal_checked}`, has passed.",
        REVIEW,
    )


def _end(text: str, most: int) -> str:
    """Keep an output's end, with the error, and its first line, with the exit code."""
    first_line = one_line(text.partition("\n")[0], 100)
    return text if len(text) <= most else f"{first_line}\n…{text[-most:]}"
