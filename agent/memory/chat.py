"""A chat turn is made of a model, its requests, and a record of the tools that it has called."""

import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from tenacity import RetryError, retry, retry_if_exception_type, stop_after_attempt

from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.fs import EMPTY_SECONDS, Disk, Lock
from agent.common.redaction import Redactor
from agent.common.settings import Settings
from agent.common.text import as_text, one_line, shorten
from agent.jobs.runner import cancel_all
from agent.llm.client import Context, ModelClient, size_of
from agent.llm.interface import (
    Backends,
    ContextOverflowError,
    Prompt,
    PromptFilteredError,
    Reply,
    StalePromptError,
    Traits,
    without_thinking,
)
from agent.llm.prices import with_prices
from agent.llm.providers import Choice
from agent.llm.retries import SHORT_RETRY_AFTER, RetryPolicy
from agent.memory.recall import WITHOUT_MEMORY, Recalled, ask_for_reply
from agent.memory.records import (
    ASSISTANT,
    MOST_CHARACTERS,
    TOOLS,
    TURNS_FOLDER,
    SharedByChats,
    Turn,
)
from agent.memory.store import Forgetting, UserStore
from agent.state import events as ev
from agent.state.attempt import Idle, InJob, InTool
from agent.state.limits import Limit
from agent.state.model import ENDING_TOOLS, AgentState
from agent.state.options import Options
from agent.state.queries import is_finished, last_result, live_jobs, open_calls
from agent.store.catalog import load_if_readable, readable_state
from agent.store.checkpoint import Loaded, load
from agent.store.journal import events_in_order
from agent.store.layout import AgentPaths

RETRY_SECONDS = 20  # a person is waiting
MOST_TRIES = 5
LOCK_SECONDS = 10
UNKNOWN = "was cut off: outcome unknown. Find out what it did before it is repeated"
NOT_MADE = "was not made"
DAMAGED = "The record of this turn is damaged, so tools may have run: outcome unknown"


class ChatModel(ModelClient):
    """A chat's model connects on first use, keeps to the chat's budget, and retries briefly."""

    def __init__(
        self,
        choice: Choice,
        options: Options,
        settings: Settings,
        backends: Backends,
        redactor: Redactor,
        announce: Callable[[str], None],
        shared: SharedByChats,
    ) -> None:
        is_stated = "stayer_retry_seconds" in settings.model_fields_set
        seconds = settings.stayer_retry_seconds if is_stated else RETRY_SECONDS
        retries = RetryPolicy(
            seconds,
            backends.clock,
            announce,
            lambda: shared.usage.steps > 0,
            overrun=SHORT_RETRY_AFTER,
        )
        super().__init__(
            options, retries, redactor, settings.stayer_request_seconds, backends.model
        )
        self.choice, self.down_until, self._shared = choice, shared.down_until, shared

    async def connect(self) -> None:
        if not self._chain:
            pricing = partial(with_prices, self.choice, self._options, None, charged=False)
            priced = await threads.run(pricing)
            if not self._chain:  # or another turn has been first
                self._open(priced)
        if self.traits.was_down:
            await self._learn_traits()

    async def ask(self, prompt: Prompt) -> Reply:
        for limit in (
            Limit("--max-tokens", self._options.max_tokens or 0, self._shared.usage.tokens),
            Limit("--max-cost", self._options.max_cost or 0, self._shared.usage.cost),
        ):
            if 0 < limit.most <= limit.used:
                raise limit.pause
        if not self._chain:
            await self.connect()
        reply, usage = await self._call(prompt, size_of(prompt))
        self._shared.usage += usage
        if reply.filtered and not reply.output_tokens:  # Gemini's way to refuse a prompt
            raise PromptFilteredError("no reply was begun")
        return reply


class TextStream:
    """The stream passes on a turn's text as it arrives, and its pieces end with the whole reply.

    An empty line follows a text that came before a tool call, or whose stream broke off.
    """

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._received = self._sent = self._gap = ""

    def begin(self) -> None:
        """Start on the text of another request."""
        self._gap = "\n\n" if self._sent else self._gap
        self._received = self._sent = ""

    def add(self, piece: str) -> None:
        self._received += piece
        self.complete(without_thinking(self._received, is_whole=False))

    def complete(self, text: str) -> None:
        """Send what has not been sent of this text."""
        if not (text := text.strip()).startswith(self._sent):
            self.begin()
        if rest := text[len(self._sent) :]:
            gap, self._gap, self._sent = self._gap, "", text
            self._on_text(gap + rest)


@dataclass
class Exchange:
    """An exchange makes a turn's requests. They open with the memory, unless that is refused.

    With tools, it is the model of the turn's run. Without them, `reply` is the whole turn.
    """

    model: ChatModel
    turn: Turn
    known: Recalled
    instructions: str
    stream: TextStream | None
    withhold: Callable[[Sequence[str]], Awaitable[None]]
    announce: Callable[[str], None]
    budget: int = 0  # for the opening

    async def reply(self) -> str:
        """Ask for the reply, again with a new prompt if one is too long or is refused."""
        context, to_rewrite = self.model.context, (ContextOverflowError, StalePromptError)

        @retry(retry=retry_if_exception_type(to_rewrite), stop=stop_after_attempt(MOST_TRIES))
        async def attempt() -> Reply:
            try:
                return await self.ask(prompt := self._opening(context.budget))
            except ContextOverflowError as overflow:
                context.overflowed(size_of(prompt), overflow.window)
                raise

        try:
            return (await attempt()).text
        except RetryError:
            raise Pause("model", "The message does not fit the model's context.") from None

    def opening(self, window: int) -> Prompt:
        """Return the start of each prompt, which leaves half of the window to tools and steps."""
        return self._opening(Context(window).budget // 2)

    async def ask(self, prompt: Prompt) -> Reply:
        if prompt.purpose == "summary":
            return await self.model.ask(prompt)
        if self.stream:
            self.stream.begin()
            prompt = replace(prompt, on_text=self.stream.add)
        try:
            reply = await self.model.ask(prompt)
        except PromptFilteredError as error:
            raise await self._after_refusal(error) from None
        if reply.filtered:
            await self.withhold([self.turn.text])  # or the model would answer it with the next turn
            raise Pause(
                "model",
                "A content filter stopped the model's reply. Your turn is saved, and left out of "
                "later prompts to this provider.",
            )
        if reply.cut_off and not reply.calls:
            self.announce("The reply was cut off at the model's length limit.")
        if self.stream:
            self.stream.complete(reply.text)
        return reply

    async def traits(self) -> Traits:
        return self.model.traits

    def _opening(self, budget: int) -> Prompt:
        if len(self.turn.text) > budget // 2 and budget != self.budget:
            self.announce("The model sees only the start of that message; all of it is saved.")
        self.budget = budget
        return ask_for_reply(self.turn, self.known, self.instructions, budget)

    async def _after_refusal(self, error: PromptFilteredError) -> Exception:
        """Return what to raise: first to try without the memory, and then to give the turn up."""
        if (without_memory := self.known.only(lambda _: False)) != self.known:
            self.known = without_memory
            self.announce(WITHOUT_MEMORY)
            return StalePromptError()
        await self.withhold([self.turn.text])
        return Pause(
            "model",
            f"A content filter refused that message ({error.said}). It is saved, and "
            "left out of later prompts to this provider.",
        )


@dataclass(frozen=True)
class TurnRecord:
    """A record says what a turn has done, with a line for each call."""

    at: datetime
    unfinished: Sequence[str] = ()
    finished: Sequence[str] = ()
    reply: str = ""
    requests_made: int = 0

    def turns(self) -> list[Turn]:
        texts = {TOOLS: "\n".join((*self.unfinished, *self.finished)), ASSISTANT: self.reply}
        said = {speaker: shorten(text, MOST_CHARACTERS) for speaker, text in texts.items() if text}
        return [Turn(at=self.at, speaker=speaker, text=text) for speaker, text in said.items()]

    def report(self, announce: Callable[[str], None]) -> None:
        for line in self.unfinished:
            announce(f"In the unfinished turn: {line}.")


@dataclass(frozen=True)
class OpenTurn:
    """A turn that may call tools is an agent of one task, kept in the user's folder until it ends.

    Then its calls and reply go into the memory, and its journal is deleted, so that `forget` has
    one place to reach. Every method blocks. Those that change the turn need its `lock`.
    """

    paths: AgentPaths
    store: UserStore
    disk: Disk

    @staticmethod
    def all_of(store: UserStore, disk: Disk) -> list["OpenTurn"]:
        folder = store.folder / TURNS_FOLDER
        names = dict.fromkeys(path.name.partition(".")[0] for path in sorted(folder.glob("*")))
        return [OpenTurn(AgentPaths(folder / name, name), store, disk) for name in names if name]

    def lock(self) -> Lock:
        self.disk.make_folder(self.paths.dir.parent)
        return Lock(self.paths.dir.with_suffix(".lock"), LOCK_SECONDS)

    def held(self) -> AbstractContextManager[None]:
        """Take the turn's lock for the block, or raise Pause if the turn is running."""
        busy = Pause("held", f"A turn of {self.store.user}'s chat is running. Try again.")
        return self.lock().held(2 * EMPTY_SECONDS, busy)

    def mentions(self, forgetting: Forgetting) -> bool:
        """Return whether the turn has the text, or cannot be loaded and so may have it."""
        if not (loaded := load_if_readable(self.paths)):
            return True
        events = events_in_order(self.paths.journal, loaded.end)
        return any(forgetting.is_in(event.model_dump_json().encode()) for event in events)

    def state(self) -> AgentState | None:
        return readable_state(self.paths)

    def record(self, now: datetime) -> TurnRecord:
        try:
            loaded = load(self.paths)
        except UsageError:
            return TurnRecord(now.astimezone(), [DAMAGED])
        return _record_of(self.paths, loaded) if loaded else TurnRecord(now.astimezone())

    def save(self, now: datetime) -> TurnRecord:
        """Save the turn in the memory, with the state's own time, so that it is added once."""
        record = self.record(now)
        for turn in record.turns():
            self.store.add_reply(turn)
        self.store.amend(
            lambda n: replace(n, requests_made=max(n.requests_made, record.requests_made))
        )
        return record

    def cancel_commands(self) -> None:
        if (state := self.state()) and (jobs := live_jobs(state)):
            threads.start_loop(partial(cancel_all, self.paths.folder, jobs)).result()

    def end(self, now: datetime) -> TurnRecord:
        """End the turn where it stands, and keep in the memory what it has done."""
        self.cancel_commands()
        record = self.save(now)
        self.discard()
        return record

    def discard(self) -> None:
        """Delete the turn by way of a rename, so that a crash leaves all of the turn or none."""
        ended = self.paths.dir.with_suffix(".ended")
        shutil.rmtree(ended, ignore_errors=True)
        if self.paths.dir.exists():
            self.disk.move(self.paths.dir, ended)
            shutil.rmtree(ended)


def reply_of(state: AgentState | None) -> str:
    """Return the reply, or "". A model that calls tools by a schema may reply with a failure."""
    if state and (is_finished(state) or state.tasks.count("failed")):
        return last_result(state) or ""
    return ""


def _record_of(paths: AgentPaths, loaded: Loaded) -> TurnRecord:
    state, made, finished = loaded.state, dict[str, str](), []
    for event in events_in_order(paths.journal, loaded.end):
        if isinstance(event, ev.Replied):
            for call in (one for one in event.message.calls if one.name not in ENDING_TOOLS):
                made[call.id] = f"{call.name}({one_line(as_text(call.arguments), 500)})"
        elif isinstance(event, ev.CallFinished) and event.call_id in made:
            finished.append(f"{made[event.call_id]} gave: {one_line(event.content, 500)}")
    unfinished = [DAMAGED] if loaded.problems.unrecorded else []
    for task in state.tasks.in_progress():
        has_begun = isinstance(task.phase, InTool | InJob) or task.phase == Idle(repeating=True)
        for place, call in enumerate(open_calls(state, task.id)):
            if call.id in made:
                fate = UNKNOWN if has_begun and not place else NOT_MADE
                unfinished.append(f"{made[call.id]} {fate}")
    at = state.updated_at.astimezone()
    return TurnRecord(at, unfinished, finished, reply_of(state), state.requests_made)
