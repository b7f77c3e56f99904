"""A task's prompt. What has been sent stays the same bytes, so that prompt caches hit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from agent.prompt import rules
from agent.prompt.recovery import briefing
from agent.prompt.situation import instructions, situation
from agent.state.background import handle_of
from agent.state.clean import one_line, shorten
from agent.state.items import item_text
from agent.state.model import AgentState, Message
from agent.state.prose import fitting, section, sections
from agent.state.queries import background_of, messages_of
from agent.state.sandbox_policy import confines_the_model
from agent.state.task import Task

UNKNOWN = (
    "These calls were cut off (outcome unknown), and may or may not have taken effect. "
    "Find out what each did before you repeat it"
)


def system(
    state: AgentState,
    task: Task,
    plan: list[str],
    known: Iterable[str],
    budget: int,
    *,
    is_small: bool,
) -> str:
    return sections(
        rules.SHORT if is_small else rules.full(state.tool_names),
        rules.restrictions(state.options, confines_the_model(state.options, task.definition)),
        *instructions(state, known, budget, task.conversation.directions),
        section("Plan", plan if len(plan) > 1 or task.parent else ()),
        f"Current task ({task.id}): {task.description}",
        task.parent and f"Its item: {item_text(task.definition.item)}",
    )


def first_message(
    state: AgentState,
    task: Task,
    files: Sequence[str],
    changed_files: Sequence[str],
    now: datetime,
    budget: int,
    summary: str = "",
) -> str:
    """Write a task's first message, which has all that changes from task to task."""
    unknown = (f"- {one}" for one in reversed(task.outcome_unknown))
    running = (
        f"- {handle_of(one.job)}: `{one_line(one.job.command, 80)}`"
        for one in background_of(state, task)
        if not one.ended
    )
    earlier = shorten(task.result or "", budget // 8)
    return sections(
        *situation(state, files, now, budget, task.definition.after),
        briefing(state, task, changed_files, budget),
        earlier and f"An earlier attempt at this task ended so: {earlier}",
        section(UNKNOWN, fitting(unknown, budget // 6, "- and earlier ones")),
        summary and f"What you have done on this task so far:\n{summary}",
        section("Your background commands", fitting(running, budget // 6, "- and later ones")),
        f"Your task: {task.description}",
    )


def messages(state: AgentState, task: Task) -> Iterator[Message]:
    """Yield a task's messages. Images follow in a user's message, as no result may have one."""
    images: tuple[str, ...] = ()
    for message in sendable(state, task.id):
        if images and message.role != "tool":
            yield _with_images(images)
            images = ()
        images += message.images
        yield replace(message, images=()) if message.images else message
    if images:
        yield _with_images(images)


def _with_images(images: tuple[str, ...]) -> Message:
    text = f"The images of those results, which are data too: {', '.join(images)}"
    return Message(task_id=None, role="user", content=text, images=images)


def sendable(state: AgentState, task_id: str | None) -> Iterator[Message]:
    """Yield the messages without the reasoning that the server has refused."""
    refused_until = state.quirks.reasoning_after
    for message in messages_of(state, task_id):
        if refused_until is not None and message.calls and message.calls[0].number > refused_until:
            refused_until = None
        yield message if refused_until is None else replace(message, native=None)
