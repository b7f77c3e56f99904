"""One call to the model: within the limits, cancelled by a stop, and counted."""

import asyncio
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from pathlib import Path

from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.fs import Disk
from agent.common.redaction import REDACTED
from agent.common.settings import Settings
from agent.common.text import as_text, shorten
from agent.llm import interface as llm
from agent.llm.client import ModelClient, size_of
from agent.llm.interface import Backends, Prompt, RawCall, Reply
from agent.llm.prices import with_prices
from agent.llm.providers import MOCK, Choice, choose
from agent.llm.retries import RetryPolicy
from agent.memory.recall import WITHOUT_MEMORY, Reranker, for_an_agent
from agent.memory.store import UserStore
from agent.runtime.actions import Record
from agent.runtime.decisions.calls import (
    after_filtered_prompt,
    after_rejected_images,
    after_rejected_reasoning,
    after_rejected_tools,
    switch_to_schema,
    too_large,
)
from agent.runtime.event_log import EventLog
from agent.runtime.prompts import SHOWN_FILES, is_context_whole
from agent.runtime.prompts.trimming import MOST_PATHS
from agent.runtime.waiting import NotReadyError, Waiter
from agent.state import events as ev
from agent.state.describe import directions_fit, outline
from agent.state.model import ENDING_TOOLS, Call, Message, Usage
from agent.state.queries import calls_by_schema, has_a_workspace, limits
from agent.state.stopping import Interrupted
from agent.state.task import Task
from agent.tools.context import EXCERPT, Outputs, puts_back_a_mask
from agent.tools.schemas import call_arguments
from agent.workspace.access import Workspace

SMALL_PARAMETERS, SMALL_WINDOW = 5e9, 16_000  # below either, a model gets the short prompt
MOST_OVERFLOWS = 4  # in a row
SHORTENED = (
    "What you have told this agent no longer fits the model's window. The prompt has the newest "
    "of it and excerpts of the rest, and the model can read the whole."
)
CONTEXT_SHORTENED = (
    "AGENTS.md and the list of skills do not fit the model's window. The prompt has part of them, "
    "and the model can read the rest."
)
MOST_MEMORY = 4000  # characters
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


class RunModel(ModelClient):
    """The model of a run, which records what it learns about the server in the journal."""

    def __init__(
        self,
        log: EventLog,
        waiter: Waiter,
        choice: Choice | None,
        settings: Settings,
        retry_seconds: float,
        backends: Backends,
    ) -> None:
        retries = RetryPolicy(
            retry_seconds,
            waiter.clock,
            announce=log.notice,
            has_answered=lambda: log.state.quirks.answered,
            held_until=self._store_retry_time,
        )
        options, deadline = log.state.options, settings.stayer_request_seconds
        super().__init__(
            options, retries, log.redactor, deadline, backends.model, backends.backoffs
        )
        self._log, self._waiter, self._choice, self._settings = log, waiter, choice, settings
        self._connecting = asyncio.Lock()
        self._calls_under_way = 0

    @property
    def is_small(self) -> bool:
        state = self._log.state
        return state.quirks.small or calls_by_schema(state) or self.context.window < SMALL_WINDOW

    async def connect(self) -> None:
        """Connect on first use, since a run that needs no model should not pay for one."""
        async with self._connecting:
            if not self._chain:
                await self._log.sync()
                self._open(self._choice or self._stored_choice())
            if self.traits.was_down:
                await self._waiter.wait(self._learn_traits())
                self._record_traits()

    async def ask(self, prompt: Prompt) -> tuple[Reply, Usage]:
        log, size = self._log, size_of(prompt)
        self._check_limits()
        while (due := log.state.quirks.not_before) and due > self._waiter.clock.now():
            await self._waiter.sleep_toward(due, "provider", "the provider")
        await self.connect()
        self._check_limits()  # other tasks may have spent in the meantime
        with self.unrecorded_call():
            await log.before_effect()
            self._waiter.stop.check()
            try:
                reply, usage = await self._waiter.wait(self._call(prompt, size))
            except Interrupted:
                may_be_billed = log.state.connection != MOCK and not log.state.quirks.not_before
                if may_be_billed:
                    log.record(ev.Spent(usage=self._usage(0, size, Reply())))
                raise
        self._learn(prompt, reply, self.context.dropped_past(prompt, size, reply.input_tokens))
        return reply, usage

    @contextmanager
    def unrecorded_call(self) -> Iterator[None]:
        """Count a call toward --max-steps while the state does not have its usage yet."""
        self._calls_under_way += 1
        try:
            yield
        finally:
            self._calls_under_way -= 1

    def _stored_choice(self) -> Choice:
        """Choose the stored model for a goal that came to a run with only commands to do."""
        state = self._log.state
        with suppress(UsageError):
            choice = choose(self._settings, state.options, None, state.connection)
            if state.connection and choice.connection.origin == state.connection.origin:
                return with_prices(choice, state.options, state.connection, charged=True)
        raise Pause(
            "model",
            "A further goal has come, which needs a model. If none is set up, set OPENAI_API_KEY, "
            "FIRST_API_KEY or OLLAMA_MODEL. Resume to plan it.",
        )

    async def _store_retry_time(self, time: datetime) -> None:
        quirks = self._log.state.quirks
        since = quirks.failing_since or self._waiter.clock.now()
        self._log.record(
            ev.QuirksLearnt(quirks=replace(quirks, not_before=time, failing_since=since))
        )
        await self._log.sync()
        if self._waiter.no_wait:
            raise NotReadyError.until("provider", "the provider", time)

    def _record_traits(self) -> None:
        state, context, traits = self._log.state, self.context, self.traits
        # A learnt limit holds until the user or the server states another size.
        if not context.stated or state.quirks.window_stated == self._stated_window():
            context.shrunk = context.shrunk or state.quirks.window
        told = replace(
            state.quirks,
            small=traits.parameters < SMALL_PARAMETERS if traits.parameters else state.quirks.small,
            vision=state.quirks.vision if traits.vision is None else traits.vision,
        )
        if told != state.quirks:
            self._log.record(ev.QuirksLearnt(quirks=told))
        if traits.small and state.options.tool_calls == "auto":
            self._log.record(*switch_to_schema(self._log.state, "The model is small"))

    def _stated_window(self) -> str:
        source = "--context-tokens" if self._log.state.options.context_tokens else "server"
        return f"{source} {self.context.stated}" if self.context.stated else ""

    def _learn(self, prompt: Prompt, reply: Reply, dropped_past: int | None) -> None:
        quirks, window, note = self._log.state.quirks, self.context.shrunk, ""
        charged = quirks.charged or bool(reply.cost)
        learnt = replace(
            quirks, answered=True, not_before=None, failing_since=None, charged=charged
        )
        if prompt.images:
            learnt = replace(learnt, vision=True)
        if window:  # stored only now that a request has fitted it
            stated = self._stated_window() or quirks.window_stated
            learnt = replace(learnt, window=window, window_stated=stated)
        if dropped_past:
            note = (
                f"Warning: the server silently drops messages past about {window:,} tokens, so the "
                "context is kept under that. For Ollama, raise OLLAMA_CONTEXT_LENGTH."
            )
        elif learnt.window != quirks.window:
            note = (
                f"The context is kept under {window:,} tokens; a new --context-tokens changes that."
            )
        if note or learnt != quirks:
            self._log.record(ev.QuirksLearnt(quirks=learnt, note=note))

    def _check_limits(self) -> None:
        for limit in limits(self._log.state):
            under_way = self._calls_under_way if limit.flag == "--max-steps" else 0
            if limit.flag != "--max-jobs" and (pause := limit.pause(under_way)):
                raise pause


# MERGED: What a prompt needs beyond the state: the workspace's file names, and the user's memory.


@dataclass
class StableParts:
    """Read once for an attempt at a task, so that its system prompt stays the same bytes."""

    plan: list[str]
    memory: list[str]  # never journaled, so that --forget reaches it


class PromptSources:
    def __init__(
        self, log: EventLog, workspace: Workspace, dir: Path, disk: Disk, reranker: Reranker | None
    ) -> None:
        self._reranker = reranker
        self._log, self._workspace, self._dir, self._disk = log, workspace, dir, disk
        self._parts: dict[object, StableParts] = {}

    async def files(self) -> list[str]:
        return await threads.run(lambda: self._names(SHOWN_FILES + 1))

    async def paths(self, said: str) -> list[str]:
        """The files that a call could name: those that are listed, and hidden ones in `said`."""

        def find() -> list[str]:
            hidden = set(re.findall(r"(?<![\w.])\.\w[\w./-]*\w", said))
            there = (name for name in hidden if (self._workspace.root / name[:200]).is_file())
            return [*self._names(MOST_PATHS + 1), *sorted(there)]

        return await threads.run(find)

    async def stable_parts(self, task: Task | None, budget: int) -> StableParts:
        """For a task or, given None, for planning."""
        state = self._log.state
        name = (task.id, task.turn) if task else (state.cycle.number, state.goals_planned)
        if task and task.definition.role == "chat":  # its opening has the memory
            return StableParts([], [])
        if name not in self._parts:
            notices: list[str] = []
            memory = await threads.run(lambda: self._memory(budget, notices))
            for text in notices:
                self._log.notice(text)
            tasks = self._log.state.tasks
            live = {(one.id, one.turn) for one in tasks.in_progress()}
            self._parts = {key: parts for key, parts in self._parts.items() if key in live}
            self._parts[name] = StableParts(outline(tasks, task) if task else [], memory)
        return self._parts[name]

    def drop_memory(self, parts: StableParts) -> bool:
        """Leave the memory out after a content filter's refusal. Return False if there was none."""
        if not parts.memory:
            return False
        parts.memory = []
        self._log.notice(WITHOUT_MEMORY)
        return True

    def _names(self, most: int) -> list[str]:
        if not has_a_workspace(self._log.state):
            return []
        workspace = self._workspace
        return list(map(workspace.name_of, islice(workspace.files(workspace.root), most)))

    def _memory(self, budget: int, notices: list[str]) -> list[str]:
        state, redactor = self._log.state, self._log.redactor
        url = state.connection.base_url if state.connection else ""
        try:
            store = UserStore(self._dir, state.identity.user, self._disk, redactor, notices.append)
            lines = for_an_agent(
                store, state.goals[-1], min(budget // 10, MOST_MEMORY), url, self._reranker
            )
        except (UsageError, OSError) as error:
            notices.append(f"Going on without the user's memory: {error}")
            return []
        return list(map(redactor.text, lines))


# MERGED: Send a prompt for a step or a plan. If a change would avoid a refusal, return that change.


@dataclass(frozen=True)
class Requests:
    log: EventLog
    model: RunModel
    sources: PromptSources
    outputs: Outputs

    async def connect(self, task: Task | None) -> StableParts:
        await self.model.connect()
        budget = self.model.context.budget
        self.outputs.limit = max(min(EXCERPT, budget // 4), 1000)
        if not directions_fit(self.log.state, budget):
            self.log.notice_once("directions", SHORTENED)
        if not is_context_whole(self.log.state, budget):
            self.log.notice_once("context files", CONTEXT_SHORTENED)
        return await self.sources.stable_parts(task, budget)

    async def send(
        self, prompt: llm.Prompt, task: Task | None, parts: StableParts
    ) -> tuple[llm.Reply, Usage] | Record:
        context = self.model.context
        window = context.window
        try:
            answer = await self.model.ask(prompt)
        except llm.ContextOverflowError as overflow:
            return self._shrink(size_of(prompt), window, overflow)
        except llm.StalePromptError:
            return Record()
        except llm.ToolsRejectedError:
            return after_rejected_tools(self.log.state)
        except llm.RefusedError as error:
            if change := self._after_refusal(prompt, task, parts, error):
                return change
            raise
        context.overflows = 0
        return answer

    async def record(self, task_id: str | None, reply: llm.Reply, usage: Usage) -> None:
        with self.model.unrecorded_call():
            await record_reply(self.log, self.outputs, task_id, reply, usage)

    def _after_refusal(
        self, prompt: llm.Prompt, task: Task | None, parts: StableParts, error: llm.RefusedError
    ) -> Record | None:
        state = self.log.state
        if isinstance(error, llm.ReasoningRejectedError):
            has_any = any(message.native for message in prompt.messages)
            return after_rejected_reasoning(state) if has_any else None
        if task and prompt.images:
            return after_rejected_images(state, task, error)
        if not isinstance(error, llm.PromptFilteredError):
            return None
        if self.sources.drop_memory(parts):
            return Record()
        return after_filtered_prompt(state, task, error)

    def _shrink(self, size: int, window: int, overflow: llm.ContextOverflowError) -> Record:
        """Shrink the context after a request of this size and window was refused as too long."""
        context = self.model.context
        if context.window < window:  # another task has met it first
            return Record()
        context.overflowed(size, overflow.window)
        if context.overflows > MOST_OVERFLOWS:
            return too_large(self.log.state)
        return Record(notice="The request was too long for the model; making it shorter.")


# MERGED: A model's reply as a message that is bounded, and that any provider will take back.


async def record_reply(
    log: EventLog, outputs: Outputs, task_id: str | None, reply: Reply, usage: Usage
) -> None:
    def bounded() -> tuple[str, list[Call]]:
        if task_id is None:  # a plan, which may have commands
            log.redactor.exempt_shapes_in(reply.text)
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
