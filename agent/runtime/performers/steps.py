"""Ask the model for a task's next step or a goal's plan, and record its reply.

The loop then asks `next_action` what to do with each of the reply's calls, and `tools.py` runs it.
"""

from collections.abc import Container, Iterator
from dataclasses import replace

from agent.common import threads
from agent.common.errors import Pause
from agent.common.redaction import REDACTED
from agent.common.text import as_text, sections, shorten
from agent.llm import interface as llm
from agent.llm.client import FULL, size_of
from agent.memory.recall import with_steps
from agent.runtime import prompts
from agent.runtime.actions import Record
from agent.runtime.decisions.goals import after_plan
from agent.runtime.decisions.replies import (
    after_filtered_reply,
    after_reply_without_calls,
    before_step,
    too_large,
)
from agent.runtime.decisions.tasks import finished
from agent.runtime.performers import RunContext
from agent.runtime.performers.sources import StableParts
from agent.runtime.prompts import feedback, trimming
from agent.state import events as ev
from agent.state.briefing import directions_fit
from agent.state.model import ENDING_TOOLS, Call, Message, Usage
from agent.state.queries import calls_by_schema, gives_the_output, is_planning, messages_of
from agent.state.task import Task
from agent.tools.context import EXCERPT, puts_back_a_mask
from agent.tools.declare import Tool, tools_for
from agent.tools.images import data_urls
from agent.tools.schemas import call_arguments
from agent.tools.workflow import mark_task_complete

LONGEST_SUMMARY = 8000
LARGEST_EXCERPT = 50_000  # characters of a result or a page, in the largest window
FOR_A_SUMMARY_MODEL = 240_000  # characters, since its window may be smaller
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
_DIRECTIONS_SHORTENED = (
    "What you have told this agent no longer fits the model's window. The prompt has the newest "
    "of it and excerpts of the rest, and the model can read the whole."
)
_CONTEXT_SHORTENED = (
    "AGENTS.md and the list of skills do not fit the model's window. The prompt has part of them, "
    "and the model can read the rest."
)


async def ask_model(run: RunContext, task: Task) -> Record:
    await run.snapshots.after_calls()
    parts = await _connect(run, task)
    if not messages_of(run.state, task.id):
        around = await run.sources.surroundings(task)
        text = _first_message(run, task, around, run.model.context.budget)
        run.log.record(ev.Prompted(task_id=task.id, text=text))
    else:  # a first message says what is left
        run.model.remind_of_limits()
    prompt, size = await _fitting_prompt(run, task, parts)
    if size > run.model.context.budget / FULL:
        return too_large(run.state)
    if references := [name for message in prompt.messages for name in message.images]:
        urls = await threads.run(lambda: data_urls(run.outputs, references))
        if lost := [m for m in messages_of(run.state, task.id) if set(m.images) - urls.keys()]:
            results = trimming.masks_for_images(lost, feedback.IMAGE_LOST)
            return Record([ev.Masked(task_id=task.id, results=results)])
        prompt = replace(prompt, images=urls)
    if isinstance(answer := await run.model.ask_or_adapt(prompt, size, task, parts), Record):
        return answer
    reply, usage = answer
    if reply.filtered:
        return after_filtered_reply(task, usage)
    await _record_reply(run, task.id, reply, usage)
    if reply.calls:
        return Record()
    if run.setup.given.chat and reply.text.strip():
        return Record([finished(task, "completed", reply.text.strip())])
    return after_reply_without_calls(run.state, run.state.tasks[task.id], prompt, reply)


async def plan_goal(run: RunContext) -> Record:
    """Ask the model for a goal's plan, or for what it wants to read first."""
    parts, around = await _connect(run, None), await run.sources.surroundings(None)
    if not is_planning(run.state):  # --untell has just withdrawn the goal
        return Record()
    model, budget = run.model, run.model.context.budget
    first = prompts.first_planning_message(run.state, around, budget)
    if not messages_of(run.state, None):
        run.log.record(ev.Prompted(task_id=None, text=first))
    tools = [run.tools[name].spec for name in prompts.looking_tools(run.state, run.tools)]
    has_sources = around.files or run.state.goals_planned
    if tools and has_sources and not model.is_small and prompts.may_look(run.state, budget):
        prompt = prompts.looking_prompt(run.state, parts.memory, budget, tools)
    else:  # if the window has shrunk, the stored message was made for a larger one
        shorter = first if model.context.shrunk else None
        prompt = prompts.planning_prompt(
            run.state, parts.memory, budget, shorter, is_small=model.is_small
        )
    if isinstance(answer := await model.ask_or_adapt(prompt, size_of(prompt), None, parts), Record):
        return answer
    reply, usage = answer
    reply.calls = reply.calls if prompt.tools else []
    await _record_reply(run, None, reply, usage)
    return Record() if reply.calls else after_plan(run.state, reply)


async def _connect(run: RunContext, task: Task | None) -> StableParts:
    """Connect to the model, and fit to its window what does not change from step to step."""
    await run.model.connect()
    budget = run.model.context.budget
    scaled = min(run.model.context.window // 6, LARGEST_EXCERPT)
    run.outputs.limit = max(min(EXCERPT, budget // 4), scaled, 1000)
    if not directions_fit(run.state, budget):
        run.log.notice_once("directions", _DIRECTIONS_SHORTENED)
    if not prompts.is_context_whole(run.state, budget):
        run.log.notice_once("context files", _CONTEXT_SHORTENED)
    return await run.sources.stable_parts(task, budget)


def _first_message(
    run: RunContext, task: Task, around: prompts.Surroundings, budget: int, summary: str = ""
) -> str:
    if run.setup.given.chat:
        return summary
    return prompts.first_task_message(run.state, task, around, budget, summary)


async def _fitting_prompt(
    run: RunContext, task: Task, parts: StableParts
) -> tuple[llm.Prompt, int]:
    """Return a prompt and its size. Old results are masked to fit, and then summarised.

    Only if that is not enough are the new results cut, to excerpts.
    """
    budget, can_recall = run.model.context.budget, "search_history" in run.tools
    size, files = size_of(prompt := await _prompt(run, task.id, parts)), run.state.context_files
    if results := trimming.masks_for_old_results(
        messages_of(run.state, task.id), files, budget, size - budget, can_recall=can_recall
    ):
        run.log.record(ev.Masked(task_id=task.id, results=results))
        size = size_of(prompt := await _prompt(run, task.id, parts))
    if size > budget:
        overhead = size - sum(message.size for message in messages_of(run.state, task.id))
        await _compact(run, task, max(budget - overhead, budget // 4))
        size = size_of(prompt := await _prompt(run, task.id, parts))
    if size > budget and (
        results := trimming.excerpts_of_new_results(
            messages_of(run.state, task.id), size - budget, can_recall=can_recall
        )
    ):
        run.log.record(ev.Masked(task_id=task.id, results=results, unseen=True))
        size = size_of(prompt := await _prompt(run, task.id, parts))
    return prompt, size


async def _prompt(run: RunContext, task_id: str, parts: StableParts) -> llm.Prompt:
    chat, budget, is_small = run.setup.given.chat, run.model.context.budget, run.model.is_small
    run.log.record(*before_step(run.state, run.state.tasks[task_id], run.clock.now(), budget))
    state, task = run.state, run.state.tasks[task_id]
    tools = [_as_offered(run, tool, task) for tool in tools_for(task, run.tools).values()]
    withheld = prompts.withheld_from(state, task)
    tools = [tool for tool in tools if not (tool.is_built_in and tool.name in withheld)]
    if chat and not calls_by_schema(state):  # a reply without calls ends the turn
        tools = [tool for tool in tools if tool.name not in ENDING_TOOLS]
    if is_small:
        so_far = messages_of(state, task_id)
        tools = list(trimming.for_small_model(tools, task, so_far, state.quirks.vision))
    messages, specs = list(prompts.task_messages(state, task)), [tool.spec for tool in tools]
    if chat:
        prompt = with_steps(chat(run.model.context.window), messages, specs)
    else:
        system = prompts.system_prompt(
            state, task, parts.plan, parts.memory, budget, is_small=is_small
        )
        prompt = llm.Prompt(
            "step", system, messages, specs, goal=state.goals[-1], task=task.description
        )
    if not calls_by_schema(state):
        return prompt
    paths = await run.sources.paths(" ".join(one.content for one in prompt.messages))
    allowed = trimming.choices(tools, state, task, paths, run.outputs.limit)
    return replace(prompt, schema_calls=True, choices=allowed)


def _as_offered(run: RunContext, tool: Tool, task: Task) -> Tool:
    """Fit `mark_task_complete` to the task: a review or a typed result has more arguments."""
    if tool.function is not mark_task_complete:
        return tool
    if task.definition.role != "review":
        tool = tool.offering({"result": tool.properties["result"]})
    if run.setup.output_type and gives_the_output(run.state, task):
        tool = run.setup.output_type.offered_in(tool)
    return tool


async def _compact(run: RunContext, task: Task, budget: int) -> None:
    """Replace the older messages with a summary, so that the task's messages fit `budget`."""
    around = await run.sources.surroundings(task)  # first: nothing may delay recording the summary
    messages = messages_of(run.state, task.id)
    dropped = trimming.count_to_drop(messages, budget)
    said, usage = await _summarise(run, task, messages[1:dropped], budget)
    so_far = sections(said, trimming.what_to_reread(messages[:dropped], run.state.context_files))
    text = _first_message(run, task, around, budget // 2, so_far)
    run.log.record(
        ev.Compacted(task_id=task.id, dropped=dropped, summary=said, text=text, usage=usage)
    )


async def _summarise(
    run: RunContext, task: Task, old: list[Message], budget: int
) -> tuple[str, Usage]:
    earlier = task.conversation.summary
    if run.state.options.summary_model:
        budget = min(budget, FOR_A_SUMMARY_MODEL)
    longest, usage, is_filtered = min(budget // 4, LONGEST_SUMMARY), Usage(), False
    if not old:
        return shorten(earlier, longest), usage
    prompt = trimming.summary_prompt(run.state, task, old, budget - longest)
    try:
        reply, usage = await run.model.ask(prompt, size_of(prompt))
    except llm.ContextOverflowError:
        pass
    except Pause as pause:
        if pause.reason != "model":
            raise
        is_filtered = isinstance(pause, llm.PromptFilteredError)
    else:
        if reply.text.strip() and not reply.cut_off and len(reply.text) <= longest:
            return reply.text.strip(), usage
        is_filtered = reply.filtered
    fate = "stopped by a content filter" if is_filtered else "unusable"
    run.log.notice(f"The model's summary was {fate}; a list of the steps stands in for it.")
    return trimming.list_of_steps(shorten(earlier, longest // 2), old, longest // 2), usage


async def _record_reply(
    run: RunContext, task_id: str | None, reply: llm.Reply, usage: Usage
) -> None:
    """Record a reply as a message that is bounded, and that any provider will take back."""

    def bounded() -> tuple[str, list[Call]]:
        if task_id is None:  # a plan, which may have commands
            run.log.redactor.exempt_shapes_in(reply.text)
        raw = _kept(reply.calls, run.state.tool_names)
        return run.outputs.clip(reply.text), [_parsed(run, one) for one in raw]

    is_large = any(len(call.arguments) > LARGEST_ARGUMENTS // 2 for call in reply.calls)
    if is_large or len(reply.text) > run.outputs.limit:  # so a file is written
        with run.model.unrecorded_call():
            text, calls = await threads.run_to_end(bounded, keep_result=True)
    else:
        text, calls = bounded()
    if len(calls) > MOST_CALLS:
        what = (
            f"only the first {MOST_CALLS} calls of a reply run, and the last "
            f"{len(reply.calls) - MOST_CALLS} of these {len(reply.calls)} were dropped"
        )
        run.log.notice(f"In {f'task {task_id}' if task_id else 'planning'}, {what}.")
        # The task cannot end before the model has read that.
        calls = [replace(call, fault=what) if call.name in ENDING_TOOLS else call for call in calls]
        calls[-1] = replace(calls[-1], fault=f"{what}. This is one of them")
    if reply.secret:
        calls = [_unless_redacted(call, reply.secret) for call in calls]
    numbered = enumerate(calls, run.state.calls_made + 1)
    # The other APIs refuse reasoning whose call is missing; some chat servers require it.
    is_chat = not reply.connection or reply.connection.api == "chat"
    is_usable = is_chat or len(calls) == len(reply.calls)
    message = Message(
        task_id=task_id,
        role="assistant",
        content=text or ("" if calls else "(no reply)"),
        # Nine letters and digits: the strictest rule for ids that any server has.
        calls=tuple(replace(c, id=f"c{n:08d}") for n, c in numbered),
        native=reply.native if is_usable and len(str(reply.native)) <= LARGEST_NATIVE else None,
    )
    run.log.record(ev.Replied(message=message, usage=usage, seconds=reply.seconds))


def _kept(calls: list[llm.RawCall], tools: Container[str]) -> list[llm.RawCall]:
    """Drop the calls past the limit, except for one, which fails with the explanation."""
    dropped = calls[MOST_CALLS:]
    return calls[:MOST_CALLS] + ([raw for raw in dropped if raw.name in tools] or dropped)[:1]


def _parsed(run: RunContext, raw: llm.RawCall) -> Call:
    log = run.log
    name = "".join(c if c.isascii() and (c.isalnum() or c in "_-") else "_" for c in raw.name[:64])
    call = Call(id="", name=name or "unnamed", arguments={})
    try:
        arguments = log.redactor.without_shapes().value(call_arguments(raw.arguments))
    except (ValueError, RecursionError) as error:
        return replace(call, fault=f"the arguments were cut off or are not JSON ({error})")
    if not isinstance(arguments, dict):
        return replace(call, fault="the arguments are not a JSON object")
    if name not in _ONLY_STORING:
        # The model is shown no secret, so one that it writes is made up, as for a test.
        log.redactor.exempt_shapes_in("\n".join(_texts(arguments)))
        acted_on = "\n".join(_texts(arguments | {"description": None}))
        if name not in _MAY_HAVE_MASKS and puts_back_a_mask("", acted_on, log.state, log.redactor):
            call = replace(call, fault=_MASKED)
    arguments = log.redactor.value(arguments)
    largest = LARGEST_COMMAND if name == "run_command" else LARGEST_ARGUMENTS
    if len(whole := as_text(arguments)) <= largest:
        return replace(call, arguments=arguments)
    excerpt = {shorten(k, 100): shorten(as_text(v), 1000) for k, v in list(arguments.items())[:10]}
    return replace(call, arguments=dict(excerpt), stored=run.outputs.save(whole, ".json"))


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
