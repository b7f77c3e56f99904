"""Ask the model for a task's next step."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import takewhile

from agent.errors import Pause
from agent.llm.context import FULL, size_of
from agent.llm.interface import (
    ContextOverflowError,
    Prompt,
    PromptFilteredError,
    ReasoningRejectedError,
    Reply,
    ToolsRejectedError,
)
from agent.llm.providers import is_openai_itself
from agent.llm.schema_calls import looks_like_a_call
from agent.prompt import task as prompt
from agent.prompt.choices import choices
from agent.runtime.background import about_the_user
from agent.runtime.compaction import compact, shrink, too_large
from agent.runtime.consult import (
    call_number,
    calls_by_schema,
    connect,
    consult,
    replied,
    turn_to_schema,
)
from agent.runtime.filtering import after_filtered_prompt
from agent.runtime.session import Session
from agent.state import events as ev
from agent.state.model import AgentState, Message, Task, Work
from agent.state.outline import outline
from agent.state.queries import messages_of
from agent.state.usage import Usage

WARN_AT_REPEATS, MOST_REPEATS = 2, 8
MOST_IDLE_REPLIES = 5
MOST_FILTERED_REPLIES = 3
NOTABLE_GAP = timedelta(hours=1)

REMINDER = (
    "That reply called no tool, so nothing happened. Call a tool. If the task is done, "
    "call mark_task_complete with its result."
)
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


async def take_step(session: Session, task: Task) -> None:
    await connect(session)
    _bring_up_to_date(session, task)
    ask = _ask(session, task)
    context, size = session.context, size_of(ask)
    if size > context.room:
        fixed = size - sum(message.size for message in ask.messages)
        await compact(session, task, max(context.room - fixed, context.room // 4))
        ask = _ask(session, task)
        size = size_of(ask)
        if size > context.room / FULL:
            raise too_large(session)
    window = context.window
    try:
        reply, usage = await consult(session, ask)
    except ContextOverflowError as overflow:
        return shrink(session, size, window, overflow)
    except PromptFilteredError as error:
        return after_filtered_prompt(session, task.id, error)
    except ReasoningRejectedError:
        if not any(message.native for message in ask.messages):
            raise
        quirks = replace(session.state.quirks, reasoning_after=session.state.calls_made)
        note = (
            "The server cannot read the stored reasoning, as after a change of key; leaving it out."
        )
        return session.record(ev.QuirksLearnt(quirks=quirks, note=note))
    except ToolsRejectedError:
        if session.state.options.tool_calls == "native":
            raise Pause(
                "model", "The model has no native tool calls. Try --tool-calls auto."
            ) from None
        return turn_to_schema(session, "The model has no native tool calls")
    context.overflows = 0
    if reply.filtered:
        return _after_filtered_reply(session, task, usage)
    session.record(replied(session, task.id, reply, usage))
    if not reply.calls:
        _remind(session, task, ask, reply)


def _bring_up_to_date(session: Session, task: Task) -> None:
    state, now = session.state, session.backends.clock.now()
    if not (messages := messages_of(state, task.id)):
        text = prompt.briefing(state, task, session.workspace, now, session.context.room)
        session.record(ev.Prompted(task_id=task.id, text=text))
    elif messages[-1].role == "tool" and _work(state, task).repeats >= WARN_AT_REPEATS:
        session.record(ev.Prompted(task_id=task.id, text=REPEATING))
    if (away := now - (state.briefed_at or now)) >= NOTABLE_GAP:
        session.record(ev.Noted(text=prompt.gap_note(away, now)))
    if notes := (*_work(session.state, task).notes, *session.state.notes):
        text = prompt.notes_text(notes, session.context.room)
        session.record(ev.NotesDelivered(task_id=task.id, text=text))


def _ask(session: Session, task: Task) -> Prompt:
    state, tools, room = session.state, list(session.tools.values()), session.context.room
    messages, by_schema = list(_messages(state, task)), calls_by_schema(state)
    plan = session.fixed_for(task.id, "plan", lambda: outline(state, task))
    return Prompt(
        "step",
        prompt.system(state, task, plan, about_the_user(session, task.id), room=room),
        messages,
        tools=[tool.spec for tool in tools],
        schema_calls=by_schema,
        choices=choices(tools, state, task, session.workspace) if by_schema else (),
        goal=state.goals[-1],
        task=task.description,
    )


def _messages(state: AgentState, task: Task) -> Iterator[Message]:
    """The task's messages, without the reasoning that the server has refused."""
    refused_until = state.quirks.reasoning_after
    for message in messages_of(state, task.id):
        if (
            refused_until is not None
            and message.calls
            and call_number(message.calls[0]) > refused_until
        ):
            refused_until = None
        yield message if refused_until is None else replace(message, native=None)


def _after_filtered_reply(session: Session, task: Task, usage: Usage) -> None:
    """It is not stored as a reply, so it does not count as one that made no call."""
    session.record(ev.Spent(usage=usage), ev.Prompted(task_id=task.id, text=FILTERED))
    session.ledger.notice(f"A content filter stopped the model's reply in task {task.id}.")
    newest_first = reversed(messages_of(session.state, task.id))
    since_a_reply = takewhile(lambda message: message.role == "user", newest_first)
    count = sum(message.content == FILTERED for message in since_a_reply)
    if count >= MOST_FILTERED_REPLIES:
        raise Pause(
            "stuck",
            f"A content filter stopped {count} replies in a row in task {task.id}. "
            "Steer it with --tell, or resume with another --model.",
        )


def _remind(session: Session, task: Task, ask: Prompt, reply: Reply) -> None:
    as_text = looks_like_a_call(reply.text, ask.tools)
    text = WRITTEN_AS_TEXT if as_text else REMINDER
    if reply.cut_off:
        text = f"Your reply was cut off at the length limit; be briefer. {REMINDER}"
    if reply.malformed:
        text = MALFORMED.format(reply.malformed)
        session.ledger.notice(
            f"The server could not parse the model's tool call in task {task.id}."
        )
    session.record(ev.Prompted(task_id=task.id, text=text))
    state = session.state
    idle = _work(state, task).idle_replies
    if idle >= MOST_IDLE_REPLIES:
        raise Pause("stuck", f"The model gave {idle} replies in a row without a tool call.")
    native_is_sure = state.connection and is_openai_itself(state.connection.base_url)
    may_turn = state.options.tool_calls == "auto" and not ask.schema_calls and not native_is_sure
    if may_turn and (as_text or idle >= 2):  # some servers drop the tools without a word
        turn_to_schema(session, "The model is not making native tool calls")


def check_for_a_loop(session: Session, task: Task) -> None:
    """Called after each result, so a resumed run gets one more step to break out."""
    if (repeats := _work(session.state, task).repeats) >= MOST_REPEATS:
        raise Pause(
            "stuck",
            f"The model has repeated itself for {repeats} calls in task {task.id}. "
            "Steer it with --tell, or resume with another --model.",
        )


def _work(state: AgentState, task: Task) -> Work:
    return state.tasks[task.id].work or Work()
