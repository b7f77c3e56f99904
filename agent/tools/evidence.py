"""What a task's tools have shown it, against what it claims."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from agent.state.clean import as_text, one_line
from agent.state.model import AgentState, Call, Message
from agent.state.queries import INSPECTING, messages_of
from agent.state.recovery import Evidence
from agent.state.task import Task
from agent.state.words import some_of

# The results of these tools are not evidence.
BOOKKEEPING = frozenset(
    "mark_task_complete mark_task_failed remember_finding forget_finding save_checkpoint "
    "notify_user add_task edit_task skip_task redo_task".split()
)
LONGEST_EXCERPT = 200
MOST_SOURCES = 10
MOST_REFUSALS = 2
REFUSED = "that result is not accepted"
_NUMBER = re.compile(r"(?<![\w.])(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?![\d])")
_FILE_NAME = re.compile(r"\b[\w-]+\.(?:txt|md|csv|tsv|dat|log|json|ya?ml|toml|ini|cfg|py|sh)\b")
_ANY_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")


class Doubt(NamedTuple):
    """Why a result may not rest on evidence, and what would settle it."""

    cause: str
    advice: str


class ToolOutput(NamedTuple):
    call: Call
    text: str
    failed: bool

    def as_evidence(self, excerpt: str, *, has_value: bool = False) -> Evidence:
        arguments = one_line(", ".join(map(as_text, self.call.arguments.values())), 100)
        return Evidence(
            step=self.call.id,
            call=f"{self.call.name}({arguments})",
            excerpt=one_line(excerpt, LONGEST_EXCERPT),
            has_value=has_value,
        )


def outputs_seen(state: AgentState, task: Task) -> list[ToolOutput]:
    """List the outputs that the model has read, newest first. It has yet to read the latest."""
    messages = messages_of(state, task.id)
    calls = {c.id: c for calls in [m.calls for m in messages if m.calls][:-1] for c in calls}
    results = (
        ToolOutput(calls[m.call_id], m.content, m.failed) for m in messages if m.call_id in calls
    )
    return [one for one in results if one.call.name not in BOOKKEEPING][::-1]


def source_of(state: AgentState, task: Task, value: str) -> Evidence | None:
    """Find the newest output with the value, or with all its numbers; or else the newest of all."""
    outputs = outputs_seen(state, task)
    numbers = sorted(set(_NUMBER.findall(value)), key=lambda one: (-len(one), one))
    for parts in filter(any, ([value.strip()], numbers)):
        for output in outputs:
            if (start := _find(parts[0], output.text)) is not None and all(
                _find(part, output.text) is not None for part in parts[1:]
            ):
                start = max(output.text.rfind("\n", 0, start) + 1, start - 80)
                return output.as_evidence(output.text[start:].partition("\n")[0], has_value=True)
    return outputs[0].as_evidence(outputs[0].text) if outputs else None


def sources_of_review(state: AgentState, task: Task) -> tuple[Evidence, ...]:
    seen = (
        one for one in outputs_seen(state, task) if one.call.name in INSPECTING and not one.failed
    )
    return tuple(one.as_evidence(one.text) for one in seen)[:MOST_SOURCES][::-1]


def doubt_about(state: AgentState, task: Task, result: str) -> Doubt | None:
    """Say why a result may be made up. A model that is not small may round, count or convert."""
    if state.tasks.graph.added.get(task.id) or task.repair_of:  # it has handed the work on
        return None
    if task.definition.role == "chat":  # its reply may rest on the user's memory
        return None
    if task.definition.role == "review" and not sources_of_review(state, task):
        return Doubt("the review has looked at nothing", "First read the files, or run a command.")
    if task.definition.role == "review" and not result.strip():
        return Doubt("it is empty", "Give the answer to the goal.")
    if not state.quirks.small:
        return None
    for last in outputs_seen(state, task)[:1]:
        if last.failed:
            advice = "Read its error, and correct the call or the file."
            return Doubt(f"the last call, {last.call.name}, failed", advice)
    if not task.definition.role and (names := _untouched_files(state, task)):
        return Doubt(f"no call has touched {some_of(names)}", "Use read_file or run_command.")
    if numbers := _unsupported_numbers(state, task, result):
        advice = "Do not work out numbers yourself. Print them with run_command."
        return Doubt(f"no tool has shown {some_of(numbers)}", advice)
    return None


def is_refusal(message: Message) -> bool:
    return message.failed and REFUSED in message.content


def _untouched_files(state: AgentState, task: Task) -> list[str]:
    """List the files that the task names, and that no successful call has used or shown."""
    used = " ".join(
        f"{one.call.arguments.get('path')} {one.call.arguments.get('command')} {one.text}"
        for one in outputs_seen(state, task)
        if not one.failed
    )
    names = dict.fromkeys(_FILE_NAME.findall(task.description))
    return [name for name in names if name not in used]


def _unsupported_numbers(state: AgentState, task: Task, result: str) -> list[str]:
    """List the result's numbers that the task has not been shown, even to more decimals."""
    claimed = dict.fromkeys(_NUMBER.findall(result))
    shown = " ".join(_shown(state, task)) if claimed else ""
    known = set(map(float, _numbers_in(shown)))

    def is_known(number: str) -> bool:
        value, decimals = float(number.replace(",", "")), len(number.partition(".")[2])
        return value in known or any(round(one, decimals) == value for one in known if decimals)

    return [number for number in claimed if not is_known(number)]


def _shown(state: AgentState, task: Task) -> Iterator[str]:
    yield from (*state.goals, *state.directions, state.instructions, task.description)
    yield state.options.system
    yield as_text(task.definition.item)
    yield from (message.content for message in messages_of(state, task.id)[:1])
    for output in outputs_seen(state, task):
        own = set(_ANY_NUMBER.findall(as_text(output.call.arguments)))  # `echo 42` shows nothing
        yield from (number for number in _numbers_in(output.text) if number not in own)


def _numbers_in(text: str) -> list[str]:
    """A comma may stand between two numbers, or within one."""
    return _ANY_NUMBER.findall(f"{text} {text.replace(',', '')}")


def _find(part: str, text: str) -> int | None:
    """Return where the part first stands as a whole word or number."""
    found = part in text and re.search(rf"(?<![\w.]){re.escape(part)}(?!\w|\.\d)", text)
    return found.start() if found else None
