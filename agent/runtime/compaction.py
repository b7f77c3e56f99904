"""Make room in a long task: its older messages give way to a summary, by one more event."""

from collections.abc import Sequence
from dataclasses import replace

from agent.errors import Pause
from agent.llm.interface import ContextOverflowError, Prompt, PromptFilteredError
from agent.prompt import task as prompt
from agent.runtime.consult import consult
from agent.runtime.session import Session
from agent.state import events as ev
from agent.state.clean import as_text, one_line, shorten
from agent.state.model import Message, Task
from agent.state.queries import messages_of
from agent.state.usage import Usage

MOST_OVERFLOWS = 4

SUMMARISE = (
    "Below is an agent's record of its work on a task. Sum it up for that agent, who will see "
    "your summary and not the record. Keep what was done, what was found (with exact figures and "
    "file names), what failed, and what is left. Be brief."
)


def too_large(session: Session) -> Pause:
    """A learnt limit is forgotten, so that a resume finds out whether it has been raised."""
    if (quirks := session.state.quirks).window:
        session.record(ev.QuirksLearnt(quirks=replace(quirks, window=None)))
    return Pause(
        "model",
        "The request does not fit the model's context, however much is left out. Use a model with "
        "a larger window, or shorten the instructions or the list of tools.",
    )


def shrink(session: Session, size: int, window: int, overflow: ContextOverflowError) -> None:
    """After a request of this size, made for this window, was refused as too long."""
    context = session.context
    if context.window < window:  # another task has met it first
        return
    context.overflowed(size, overflow.window)
    if context.overflows > MOST_OVERFLOWS:
        raise too_large(session) from None
    session.ledger.notice("The request was too long for the model; making it shorter.")


async def compact(session: Session, task: Task, room: int) -> None:
    """`room` is what the task's messages may take."""
    messages = messages_of(session.state, task.id)
    dropped = _cut(messages, keep=room // 4)
    earlier = task.work.summary if task.work else ""
    summary, usage = await _summarise(session, earlier, messages[1:dropped], room)
    now = session.backends.clock.now()
    text = prompt.briefing(session.state, task, session.workspace, now, room // 2, summary)
    session.record(
        ev.Compacted(task_id=task.id, dropped=dropped, summary=summary, text=text, usage=usage)
    )


def _cut(messages: Sequence[Message], keep: int) -> int:
    """How many messages go. What stays starts with a reply, so no result loses its call."""
    cut = len(messages)
    for place in range(len(messages) - 1, 1, -1):
        keep -= messages[place].size
        if keep < 0:
            break
        if messages[place].role == "assistant":
            cut = place
    return cut


async def _summarise(
    session: Session, earlier: str, messages: Sequence[Message], room: int
) -> tuple[str, Usage]:
    most, usage = min(room // 4, 8000), Usage()
    if not messages:
        return shorten(earlier, most), usage
    record = _record(earlier, messages, max(room - most, 0))
    request = Message(task_id=None, role="user", content=record)
    is_filtered = False
    try:
        reply, usage = await consult(session, Prompt("summary", SUMMARISE, [request]))
    except ContextOverflowError:
        pass
    except Pause as pause:
        if pause.reason != "model":
            raise
        is_filtered = isinstance(pause, PromptFilteredError)
    else:
        is_filtered = reply.filtered
        if reply.text.strip() and not reply.cut_off and len(reply.text) <= most:
            return reply.text.strip(), usage
    fault = "stopped by a content filter" if is_filtered else "unusable"
    session.ledger.notice(f"The model's summary was {fault}; a list of the steps stands in for it.")
    return _record(shorten(earlier, most // 2), messages, most // 2), usage


def _record(earlier: str, messages: Sequence[Message], room: int) -> str:
    share = max(room // len(messages) - 20, 80)
    lines = []
    for message in messages:
        calls = " ".join(f"{call.name}({as_text(call.arguments)})" for call in message.calls)
        lines.append(f"{message.role}: {one_line(f'{message.content} {calls}', share)}")
    steps = "\n".join(lines)
    return f"{earlier}\n{steps[max(len(steps) - room, 0) :]}".strip()
