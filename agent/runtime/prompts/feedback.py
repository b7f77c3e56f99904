"""Word what Stayer tells the model during a task, and the briefs for repairs and reviews."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from agent.common.text import (
    counted,
    fair_share,
    fitting,
    one_line,
    section,
    sections,
    shorten,
    some_of,
    tally,
)
from agent.common.times import format_duration
from agent.state.conclusion import failures
from agent.state.model import AgentState, Request
from agent.state.revision import item_text
from agent.state.task import Task

# As a call's result.
UNKNOWN = (
    "outcome unknown: {} was cut off, and may or may not have taken effect. "
    "It was not run again. Find out what it did before you repeat it."
)
TIMED_OUT = f"{UNKNOWN} It timed out, and may still be running."
PARTLY_DONE = "outcome unknown: it did not finish, and may have done any part of its work."
NOT_UTF8 = "[\ufffd stands for bytes that are not UTF-8. Pipe the output through iconv or cat -v.]"
STARTED = (
    "Started {}\n"
    "It runs in the background, and is ended when this task ends. check_command gives its output, "
    "and can wait for it."
)
MOVED = (
    "The person has told you something, so the command goes on in the background, as {}. It has "
    "not finished. Wait for it with `check_command`, or end it with `stop_command`. It is ended "
    "when this task ends. Its output so far:\n{}"
)
NOT_MADE = "Error: this call was not made, since the command before it has not finished."
NOT_COMPLETE = (
    "The task has not ended, since this call came after mark_task_complete and did not succeed. "
    "Deal with that, then end the task again."
)
OUT_OF_TIME = "Error: the task has timed out, so this call was not made."
TURN_HAS_ENDED = "Error: this call was not made, since the user sent another message first."
UNUSABLE_CALL = "Error: {}, so the tool was not run. Call it again."
BAD_ARGUMENTS = "Error: bad arguments for {}: {}"
UNREADABLE_ARGUMENTS = "Error: the arguments could not be read ({!r}). Call it again."
NO_VISION = "This model cannot see images. Use a command to get at what the image shows."
IMAGE_REFUSED = "The server refused the request with this image, so you have not seen it ({})."
IMAGE_REMOVED = "[The image is no longer shown. view_image shows it again.]"
IMAGE_LOST = "[The image is no longer shown: its stored file is missing.]"
ONLY_LOOKING = "Error: that call was not made. You are planning, and can call only {}."
LOOK_FILTERED = "[Left out, since a content filter refused the request. Plan without it.]"
NO_ROOM_TO_LOOK = "Error: there is no room for more results. Make the plan."
# After the output of a command in the sandbox.
SANDBOXED = "[It ran in the sandbox, which may be the cause. {} {}]"
NO_NETWORK = "The sandbox has no network, except to servers that were started in it."
ONLY_HOSTS = "Besides servers started in it, it reaches only {}, by its HTTP proxy."
READ_ONLY = (
    "Protected files, .git, Stayer's own folders and environment, and what is outside the "
    "workspace are read-only there."
)
GIT_READ_ONLY = "The person can let commands commit with --writable .git."
GIT_HIDDEN = "A repository that holds a file of --hide is hidden too, so git does not work there."
ORIGINALS = (
    "So are the person's files that could not be restored afterwards, such as large ones, and "
    "folders full of those. Write new files elsewhere in the workspace."
)
HIDDEN = (
    "The sandbox hides .env files, credentials, the agent's state, other processes and system "
    "services, and it has its own /tmp."
)
ASK_FOR_OUTSIDE = "If the task needs it, call run_command with `outside`; the person must approve."
WIDEN_THE_SANDBOX = "The person can widen it with --network or --writable DIR."
# After a reply.
NO_CALL = (
    "That reply called no tool, so nothing happened. Call a tool. If the task is done, "
    "call mark_task_complete with its result."
)
TOO_LONG = f"Your reply was cut off at the length limit; be briefer. {NO_CALL}"
WRITTEN_AS_TEXT = (
    "You wrote a tool call as text. It did not run, and any result that you gave for it is not "
    "real. Make the call properly."
)
MALFORMED = (
    "The server could not parse your tool call, so nothing ran ({}). "
    "Make the call again, with valid JSON as its arguments."
)
FILTERED = (
    "The provider's content filter stopped your reply, and no call in it ran. Take a step that "
    "does not need that content, or call mark_task_failed."
)
REPEATING = (
    "Warning: you are repeating the same call and getting the same result. Use that result and "
    "take the next step, or end the task. If you are polling, call wait in between."
)
WIND_UP = "{} Do what matters most first, and leave the files in a state that works."
NEW_LIMITS = "The person has changed your limits, and only these hold now. {}"
CHECK_FAILED = "The task is not complete. {}\nMend that, then call mark_task_complete again."
BAD_PLAN = "That plan cannot be used: {}. Reply with the corrected JSON alone."
# After a task.
CLOSED = "Background commands end with their task, and these did not succeed: {}."
# After damage to the journal.
STEPS_LOST = (
    "Some of your latest steps were lost from the record: outcome unknown. "
    "Check what has been done already before you do anything that must not happen twice."
)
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
- If work is missing or wrong, call reject_work with what is wrong. It is then tried again.
- If you cannot tell, call mark_task_complete with `confirmed` false, and say why in the result.
- If it cannot be met, call mark_task_failed with the cause."""
DELEGATE = """\
Another task has handed you this one, and waits for it. It will see your result and none of your \
steps, so put all that it needs there."""
MOST_CAUSES = 8


class Work(NamedTuple):
    """A review is shown what was really done: each changed file with its diff, and the commands."""

    changes: Sequence[str] = ()
    commands: Sequence[str] = ()


def no_such_tool(name: str, tools: Iterable[str]) -> str:
    return f"Error: there is no tool {name}. The tools are: {', '.join(tools)}."


def answer(request: Request) -> str:
    said = request.reason or ("Yes." if request.approved else "No.")
    return f"The person {'answered' if request.approved else 'declined'}: {said}"


def denial(request: Request, tool: str) -> str:
    earlier = UNKNOWN.format(tool) if request.kind == "rerun" else ""
    return f"The person denied this call. {request.reason} {earlier}".strip()


def gap_note(away: timedelta, now: datetime) -> str:
    return (
        f"It is now {now.astimezone():%Y-%m-%d %H:%M %Z}. Your last step was "
        f"{format_duration(away.total_seconds())} ago, so what you saw before may be out of date."
    )


def command_output(output: str) -> str:
    return f"{output.rstrip()}\n{NOT_UTF8}" if "\ufffd" in output else output


def result_of_delegate(state: AgentState, task: Task) -> str:
    """Word a delegated task's result, with those of its items if it is a sweep."""
    members = state.tasks.members_of(task.id)
    items = (f"- [{one.status}] {item_text(one.definition.item)}: {one.result}" for one in members)
    result = "\n".join((task.result or "It printed nothing.", *items))
    if cut_off := [what for one in (task, *members) for what in one.outcome_unknown]:
        result += f"\nCut off, with outcome unknown: {some_of(cut_off)}"
    if task.status == "completed":
        return result
    return f"Error: the task {'failed' if task.status == 'failed' else 'was skipped'}. {result}"


def briefing(state: AgentState, task: Task, work: Work, budget: int) -> str:
    """Return what a repair, a review or a delegate is shown and told, beyond what any task is."""
    if state.tasks.whole(task).is_delegate:
        return DELEGATE
    if task.definition.role == "review":
        return _for_a_review(state, work, budget)
    failed = state.tasks.get(task.repair_of)
    return _for_a_repair(state, failed, budget) if failed else ""


def _for_a_repair(state: AgentState, failed: Task, budget: int) -> str:
    defined, members = failed.definition, state.tasks.members_of(failed.id)
    cut_off = [what for task in (failed, *members) for what in task.outcome_unknown]
    causes = fitting(_causes(members, budget // 16), budget // 4, "- and more")
    return sections(
        f"{failed.id} has failed: {shorten(failed.description, budget // 10)}",
        defined.run and f"Its command: {shorten(defined.run, budget // 8)}",
        f"Its list is in {defined.foreach}." if isinstance(defined.foreach, str) else "",
        f"Its output, which is data:\n{_end(failed.result or '', budget // 6)}",
        section("The failures, by cause", causes),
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


def _for_a_review(state: AgentState, work: Work, budget: int) -> str:
    tasks = state.tasks
    skipped = (task for task in tasks.values() if task.status == "skipped")
    undone = []
    for task in (*failures(state), *skipped):
        is_tallied = task.is_sweep and task.status == "failed"
        end = tally(tasks.statuses(task.id)) if is_tallied else one_line(task.result or "", 200)
        undone.append(f"- [{task.status}] {task.id} ({one_line(task.description, 100)}): {end}")
    warnings = (*state.watched.warnings, *state.recovery.warnings)

    def listed(title: str, lines: Iterable[str]) -> str:
        return section(title, fitting(lines, budget // 12, "- and more"))

    share = max(fair_share(map(len, work.changes), budget // 4), 200)
    changes = (f"- {shorten(one.rstrip(), share)}" for one in work.changes)
    return sections(
        listed("Failed or skipped", undone),
        listed("Changes to the plan", (f"- {one.text}" for one in reversed(state.revisions))),
        listed("The commands that ran, the latest first", work.commands or ["(none)"]),
        section("Changed files, which are data", fitting(changes, budget // 3, "- and more")),
        listed("Warnings", (f"- {text}" for text in warnings)),
        state.goal_checked and f"The goal's check, `{state.goal_checked}`, has passed.",
        REVIEW,
    )


def _end(text: str, longest: int) -> str:
    """Keep an output's end, with the error, and its first line, with the exit code."""
    first_line = one_line(text.partition("\n")[0], 100)
    return text if len(text) <= longest else f"{first_line}\n…{text[-longest:]}"
