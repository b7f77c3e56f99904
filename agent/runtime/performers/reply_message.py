"""A model's reply as a message that is bounded, and that any provider will take back."""

from collections.abc import Container, Iterator
from dataclasses import replace

from agent import threads
from agent.llm.interface import RawCall, Reply
from agent.runtime.event_log import EventLog
from agent.state import events as ev
from agent.state.clean import REDACTED, as_text, shorten
from agent.state.model import ENDING_TOOLS, Call, Message
from agent.state.usage import Usage
from agent.tools.arguments import call_arguments
from agent.tools.masks import puts_back_a_mask
from agent.tools.outputs import Outputs

LARGEST_ARGUMENTS = 32_000  # kept in the transcript; larger ones go to a file
LARGEST_COMMAND = 130_000  # any valid one, as JSON: a request for approval must show all of it
LARGEST_NATIVE = 200_000
MOST_CALLS = 64  # in one reply
_ONLY_STORING = (*ENDING_TOOLS, "remember_finding", "ask_user", "notify_user")
# These only read, or else compare with the file, which may really hold such a text.
_MAY_HAVE_MASKS = ("search_files", "search_history", "write_file", "edit_file")
_MASKED = (
    "the arguments hold a mask that was shown in place of a secret, and is not its value. "
    "Use edit_file on the text around it, copy its file with a command, or use its $NAME in a "
    "command outside any sandbox"
)


async def record_reply(
    log: EventLog, outputs: Outputs, task_id: str | None, reply: Reply, usage: Usage
) -> None:
    def bounded() -> tuple[str, list[Call]]:
        if task_id is None:  # a plan, which may have commands
            log.cleaner.exempt_shapes_in(reply.text)
        raw = _kept(reply.calls, log.state.tool_names)
        return outputs.clip(reply.text), [_parsed(one, log, outputs) for one in raw]

    is_large = any(len(call.arguments) > LARGEST_ARGUMENTS // 2 for call in reply.calls)
    needs_a_file = is_large or len(reply.text) > outputs.limit
    text, calls = await threads.run_to_end(bounded, keep_result=True) if needs_a_file else bounded()
    if len(calls) > MOST_CALLS:
        what = (
            f"only the first {MOST_CALLS} calls of a reply run, and the last "
            f"{len(reply.calls) - MOST_CALLS} of these {len(reply.calls)} were dropped"
        )
        log.notice(f"In {f'task {task_id}' if task_id else 'planning'}, {what}.")
        # The task cannot end before the model has read that.
        calls = [replace(call, fault=what) if call.name in ENDING_TOOLS else call for call in calls]
        calls[-1] = replace(calls[-1], fault=f"{what}. This is one of them")
    if reply.secret:
        calls = [_unless_redacted(call, reply.secret) for call in calls]
    state = log.state
    # The other APIs refuse reasoning whose call is missing; some chat servers require it.
    is_chat = not reply.connection or reply.connection.api == "chat"
    is_usable = is_chat or len(calls) == len(reply.calls)
    message = Message(
        task_id=task_id,
        role="assistant",
        content=text or ("" if calls else "(no reply)"),
        # Nine letters and digits: the strictest rule for ids that any server has.
        calls=tuple(replace(c, id=f"c{n:08d}") for n, c in enumerate(calls, state.calls_made + 1)),
        native=reply.native if is_usable and len(str(reply.native)) <= LARGEST_NATIVE else None,
    )
    log.record(ev.Replied(message=message, usage=usage, seconds=reply.seconds))


def _kept(calls: list[RawCall], tools: Container[str]) -> list[RawCall]:
    """Of too many calls, one more stays, to fail with the explanation."""
    dropped = calls[MOST_CALLS:]
    return calls[:MOST_CALLS] + ([raw for raw in dropped if raw.name in tools] or dropped)[:1]


def _parsed(raw: RawCall, log: EventLog, outputs: Outputs) -> Call:
    name = "".join(c if c.isascii() and (c.isalnum() or c in "_-") else "_" for c in raw.name[:64])
    call = Call(id="", name=name or "unnamed", arguments={})
    try:
        arguments = log.cleaner.without_shapes().value(call_arguments(raw.arguments))
    except (ValueError, RecursionError) as error:
        return replace(call, fault=f"the arguments were cut off or are not JSON ({error})")
    if not isinstance(arguments, dict):
        return replace(call, fault="the arguments are not a JSON object")
    if name not in _ONLY_STORING:
        # The model is shown no secret, so one that it writes is made up, as for a test.
        log.cleaner.exempt_shapes_in("\n".join(_texts(arguments)))
        acted_on = "\n".join(_texts(arguments | {"description": None}))
        if name not in _MAY_HAVE_MASKS and puts_back_a_mask("", acted_on, log.state, log.cleaner):
            call = replace(call, fault=_MASKED)
    arguments = log.cleaner.value(arguments)
    largest = LARGEST_COMMAND if name == "run_command" else LARGEST_ARGUMENTS
    if len(whole := as_text(arguments)) <= largest:
        return replace(call, arguments=arguments)
    excerpt = {shorten(k, 100): shorten(as_text(v), 1000) for k, v in list(arguments.items())[:10]}
    return replace(call, arguments=dict(excerpt), stored=outputs.save(whole, ".json"))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _unless_redacted(call: Call, secret: str) -> Call:
    if call.name in _ONLY_STORING or not (call.stored or REDACTED in as_text(call.arguments)):
        return call
    return replace(call, fault=f"the arguments spell out {secret}, which cannot be passed on")
