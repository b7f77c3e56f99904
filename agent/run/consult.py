"""One call to the model: within the limits, cancelled by a stop, and counted."""

import json
from dataclasses import replace

from agent.llm.context import size_of
from agent.llm.interface import Ask, Model, RawCall, Reply, Traits
from agent.llm.providers import MOCK
from agent.run.session import Session
from agent.run.stopping import Interrupted
from agent.run.waiting import sleep
from agent.state import events as ev
from agent.state.clean import as_text, shorten
from agent.state.limits import limits
from agent.state.model import AgentState, Call, Message
from agent.state.usage import Usage
from agent.tools.outputs import EXCERPT

LARGEST_ARGUMENTS = 32_000  # kept in the transcript; larger ones go to a file
LARGEST_NATIVE = 200_000
MOST_CALLS = 64  # in one reply


async def connect(session: Session) -> Model:
    """Late, since a run that needs no model should not pay for one."""
    async with session.connecting:
        if session.model is None:
            session.ledger.sync()
            session.model = session.connect()
        if not session.connected:
            _adopt(session, await session.attend(session.model.traits()))
    session.outputs.limit = max(min(EXCERPT, session.context.room // 4), 1000)
    return session.model


def _adopt(session: Session, traits: Traits) -> None:
    state, context = session.state, session.context
    context.stated = state.options.context_tokens or traits.window
    context.shrunk = None if context.stated else context.shrunk or state.quirks.window
    if traits.small and state.options.tool_calls == "auto" and not calls_by_schema(state):
        turn_to_schema(session, "The model is small")
    session.connected = not traits.was_down


def calls_by_schema(state: AgentState) -> bool:
    style = state.options.tool_calls
    return style == "schema" or (style == "auto" and state.quirks.schema_calls)


def turn_to_schema(session: Session, why: str) -> None:
    if session.state.quirks.schema_calls:
        return
    quirks = session.state.quirks.but(schema_calls=True)
    session.record(ev.QuirksLearnt(quirks=quirks, note=f"{why}; using JSON-schema tool calling."))


async def consult(session: Session, ask: Ask) -> tuple[Reply, Usage]:
    _check_limits(session)
    await sleep(session, "provider", "the provider", lambda state: state.quirks.not_before)
    model = await connect(session)
    _check_limits(session)  # other tasks have spent in the meantime
    session.ledger.before_effect()
    context, size = session.context, size_of(ask)
    session.calls_under_way += 1
    try:
        reply = await session.attend(model.ask(replace(ask, max_output=context.max_output)))
    except Interrupted:
        if session.state.connection != MOCK and not session.state.quirks.not_before:
            session.record(ev.Spent(usage=_usage(session, 0, context.tokens(size), 0)))
        raise
    finally:
        session.calls_under_way -= 1
    context.answered(size, reply.input_tokens)
    _learn(session, context.dropped_past(ask.task, size, reply.input_tokens))
    written = len(reply.text) + sum(len(call.arguments) for call in reply.calls)
    read = _reported_or(reply.input_tokens, context.tokens(size))
    return reply, _usage(
        session, 1, read, _reported_or(reply.output_tokens, context.tokens(written))
    )


def _learn(session: Session, window: int | None) -> None:
    quirks, note = session.state.quirks, ""
    if window:
        note = (
            f"Warning: the server silently drops messages past about {window:,} tokens, so the "
            "context is kept under that. For Ollama, raise OLLAMA_CONTEXT_LENGTH."
        )
    if window or quirks.not_before or not quirks.answered:
        learnt = quirks.but(answered=True, not_before=None, window=window or quirks.window)
        session.record(ev.QuirksLearnt(quirks=learnt, note=note))


def _usage(session: Session, steps: int, read: int, written: int) -> Usage:
    connection = session.state.connection
    usage = Usage(steps=steps, input_tokens=read, output_tokens=written)
    return usage.at(connection.price) if connection and connection.price else usage


def _reported_or(reported: int | None, estimate: int) -> int:
    return estimate if reported is None or reported < 0 else reported


def _check_limits(session: Session) -> None:
    for limit in limits(session.state):
        if limit.flag != "--max-jobs":
            limit.check(session.calls_under_way if limit.flag == "--max-steps" else 0)


def replied(session: Session, task_id: str | None, reply: Reply, usage: Usage) -> ev.Replied:
    """The reply in a form that is bounded, and that any provider will take back."""
    first = session.state.calls_made + 1
    raw_calls = reply.calls[:MOST_CALLS] if task_id else []
    calls = tuple(_call(session, first + place, raw) for place, raw in enumerate(raw_calls))
    native = reply.native
    if len(raw_calls) < len(reply.calls) or len(str(native)) > LARGEST_NATIVE:
        native = None
    text = session.outputs.clip(reply.text) or ("" if calls else "(no reply)")
    message = Message(task_id=task_id, role="assistant", content=text, calls=calls, native=native)
    return ev.Replied(message=message, usage=usage, seconds=reply.seconds)


def _call(session: Session, number: int, raw: RawCall) -> Call:
    # Nine letters and digits: the strictest rule for ids that any server has.
    name = "".join(c if c.isascii() and (c.isalnum() or c in "_-") else "_" for c in raw.name[:64])
    call = Call(id=f"c{number:08d}", name=name or "unnamed", arguments={})
    try:
        arguments = session.ledger.cleaner.value(json.loads(raw.arguments or "{}", strict=False))
    except (ValueError, RecursionError) as error:
        return call.but(fault=f"the arguments were cut off or are not JSON ({error})")
    if not isinstance(arguments, dict):
        return call.but(fault="the arguments are not a JSON object")
    if len(whole := as_text(arguments)) <= LARGEST_ARGUMENTS:
        return call.but(arguments=arguments)
    excerpt = {shorten(k, 100): shorten(as_text(v), 1000) for k, v in list(arguments.items())[:10]}
    return call.but(arguments=excerpt, stored=session.outputs.save(whole, ".json"))
