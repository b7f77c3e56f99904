"""One call to the model: within the limits, cancelled by a stop, and counted."""

import json
from dataclasses import replace

from agent.llm.context import size_of
from agent.llm.interface import Model, Prompt, RawCall, Reply, Traits
from agent.llm.prices import with_cost
from agent.llm.providers import MOCK
from agent.runtime.session import Session
from agent.runtime.waiting import sleep
from agent.state import events as ev
from agent.state.clean import REDACTED, as_text, shorten
from agent.state.limits import limits
from agent.state.model import AgentState, Call, Message
from agent.state.usage import Usage
from agent.stopping import Interrupted
from agent.tools.outputs import EXCERPT
from agent.tools.workflow import ESSENTIAL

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
    if (stated := state.options.context_tokens or traits.window) != context.stated:
        context.stated, context.shrunk = stated, None
    # A learnt limit holds until the person or the server states another size.
    if not stated or state.quirks.window_stated == _stated(session):
        context.shrunk = context.shrunk or state.quirks.window
    if traits.small and state.options.tool_calls == "auto" and not calls_by_schema(state):
        turn_to_schema(session, "The model is small")
    session.connected = not traits.was_down


def _stated(session: Session) -> str:
    source = "--context-tokens" if session.state.options.context_tokens else "server"
    return f"{source} {session.context.stated}" if session.context.stated else ""


def calls_by_schema(state: AgentState) -> bool:
    style = state.options.tool_calls
    return style == "schema" or (style == "auto" and state.quirks.schema_calls)


def turn_to_schema(session: Session, why: str) -> None:
    if session.state.quirks.schema_calls:
        return
    quirks = replace(session.state.quirks, schema_calls=True)
    session.record(ev.QuirksLearnt(quirks=quirks, note=f"{why}; using JSON-schema tool calling."))


async def consult(session: Session, ask: Prompt) -> tuple[Reply, Usage]:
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
            session.record(ev.Spent(usage=_usage(session, 0, size, Reply())))
        raise
    finally:
        session.calls_under_way -= 1
    context.answered(size, reply.input_tokens)
    _learn(session, reply, context.dropped_past(ask, size, reply.input_tokens))
    return reply, _usage(session, 1, size, reply)


def _learn(session: Session, reply: Reply, dropped_past: int | None) -> None:
    quirks, window, note = session.state.quirks, session.context.shrunk, ""
    learnt = replace(
        quirks, answered=True, not_before=None, charged=quirks.charged or bool(reply.cost)
    )
    if window:  # stored only now that a request has fitted it
        learnt = replace(
            learnt, window=window, window_stated=_stated(session) or quirks.window_stated
        )
    if dropped_past:
        note = (
            f"Warning: the server silently drops messages past about {window:,} tokens, so the "
            "context is kept under that. For Ollama, raise OLLAMA_CONTEXT_LENGTH."
        )
    elif learnt.window != quirks.window:
        note = f"The context is kept under {window:,} tokens; a new --context-tokens changes that."
    if note or learnt != quirks:
        session.record(ev.QuirksLearnt(quirks=learnt, note=note))


def _usage(session: Session, steps: int, size: int, reply: Reply) -> Usage:
    state, tokens = session.state, session.context.tokens
    written = len(reply.text) + sum(len(call.arguments) for call in reply.calls)
    usage = Usage(
        steps=steps,
        input_tokens=_reported_or(reply.input_tokens, tokens(size)),
        output_tokens=_reported_or(reply.output_tokens, tokens(written)),
    )
    return with_cost(usage, reply, state.connection or MOCK, state.options)


def _reported_or(reported: int | None, estimate: int) -> int:
    return estimate if reported is None or reported < 0 else reported


def _check_limits(session: Session) -> None:
    for limit in limits(session.state):
        if limit.flag != "--max-jobs":
            limit.check(session.calls_under_way if limit.flag == "--max-steps" else 0)


def replied(session: Session, task_id: str | None, reply: Reply, usage: Usage) -> ev.Replied:
    """The reply in a form that is bounded, and that any provider will take back."""
    calls = _calls(session, task_id, reply.calls) if task_id else ()
    if reply.secret:
        calls = tuple(_unless_redacted(call, reply.secret) for call in calls)
    # The Responses API refuses reasoning whose call is missing; some chat servers require it.
    is_chat = (session.state.connection or MOCK).api == "chat"
    is_usable = is_chat or len(calls) == len(reply.calls)
    native = reply.native if is_usable and len(str(reply.native)) <= LARGEST_NATIVE else None
    text = session.outputs.clip(reply.text) or ("" if calls else "(no reply)")
    message = Message(task_id=task_id, role="assistant", content=text, calls=calls, native=native)
    return ev.Replied(message=message, usage=usage, seconds=reply.seconds)


def _unless_redacted(call: Call, secret: str) -> Call:
    only_stores = call.name in (*ESSENTIAL, "remember_finding", "ask_user")
    if only_stores or not (call.stored or REDACTED in as_text(call.arguments)):
        return call
    return replace(call, fault=f"the arguments spell out {secret}, which cannot be passed on")


def _calls(session: Session, task_id: str, raw_calls: list[RawCall]) -> tuple[Call, ...]:
    first, dropped = session.state.calls_made + 1, raw_calls[MOST_CALLS:]
    calls = [_call(session, first + n, raw) for n, raw in enumerate(raw_calls[:MOST_CALLS])]
    if not dropped:
        return tuple(calls)
    what = (
        f"only the first {MOST_CALLS} calls of a reply run, "
        f"and the last {len(dropped)} of these {len(raw_calls)} were dropped"
    )
    session.ledger.notice(f"In task {task_id}, {what}.")
    # One dropped call stays, to fail with the explanation. The task cannot end before that is read.
    kept = next((raw for raw in dropped if raw.name in session.tools), dropped[0])
    return (
        *(replace(call, fault=what) if call.name in ESSENTIAL else call for call in calls),
        replace(_call(session, first + MOST_CALLS, kept), fault=f"{what}. This is one of them"),
    )


def call_number(call: Call) -> int:
    return int(call.id[1:]) if call.id[1:].isdecimal() else 0  # a hand edit can give any id


def _call(session: Session, number: int, raw: RawCall) -> Call:
    # Nine letters and digits: the strictest rule for ids that any server has.
    name = "".join(c if c.isascii() and (c.isalnum() or c in "_-") else "_" for c in raw.name[:64])
    call = Call(id=f"c{number:08d}", name=name or "unnamed", arguments={})
    try:
        arguments = session.ledger.cleaner.value(json.loads(raw.arguments or "{}", strict=False))
    except (ValueError, RecursionError) as error:
        return replace(call, fault=f"the arguments were cut off or are not JSON ({error})")
    if not isinstance(arguments, dict):
        return replace(call, fault="the arguments are not a JSON object")
    if len(whole := as_text(arguments)) <= LARGEST_ARGUMENTS:
        return replace(call, arguments=arguments)
    excerpt = {shorten(k, 100): shorten(as_text(v), 1000) for k, v in list(arguments.items())[:10]}
    return replace(call, arguments=dict(excerpt), stored=session.outputs.save(whole, ".json"))
