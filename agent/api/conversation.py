"""Hold a chat of many turns over one connection.

A turn is on disk before it is answered, and a reply before it is returned.
"""

import asyncio
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

from agent.api.callbacks import Delivery, announcer, import_runtime, in_thread
from agent.api.config import Config
from agent.api.notify import FailureNotifier
from agent.api.options import chosen_model, for_a_chat, has_tools, options_of, read_instructions
from agent.api.results import Outcome
from agent.common import threads
from agent.common.errors import Pause, PauseReason, UsageError
from agent.common.fs import Lock
from agent.common.redaction import Redactor
from agent.common.text import sections, shorten
from agent.llm.interface import Backends
from agent.memory import records
from agent.memory.chat import ChatModel, Exchange, OpenTurn, TextStream, reply_of
from agent.memory.learning import ChatMemory
from agent.memory.recall import Reranker
from agent.memory.records import SharedByChats, Turn
from agent.memory.store import UserStore
from agent.state.apply import replay
from agent.state.model import AgentState
from agent.state.queries import unanswered
from agent.state.stopping import StopRequest
from agent.store.inbox import Inbox
from agent.store.layout import AgentPaths
from agent.store.lease import live_holder

EMPTY = "The model's reply was empty."


class Conversation:
    """Use a conversation with `async with`, on one event loop. Its notices go to `on_event`."""

    def __init__(
        self,
        config: Config,
        backends: Backends,
        name: str,
        shared: SharedByChats,
        *,
        also_runs: bool,
    ) -> None:
        config, self._unsaid = for_a_chat(config, also_runs=also_runs)
        settings, redactor = config.settings, Redactor(config.settings.secrets)
        options = options_of(config, None, redactor)
        choice = chosen_model(config, options, None)
        self._unsaid += choice.remarks
        uses_tools = has_tools(config) and choice.connection.provider != "mock"
        if has_tools(config) and not uses_tools:
            self._unsaid.append("The mock calls no tools in a chat.")
        files = [Path(options.workspace, options.instructions)] if options.instructions else []
        instructions = redactor.text(sections(options.system, *map(read_instructions, files)))
        self._delivery = Delivery(config.on_event)
        config = replace(config, on_event=self._delivery)
        self._notify = announcer(self._delivery, redactor, backends.clock)
        self._loop: asyncio.AbstractEventLoop | None = None
        model = ChatModel(choice, options, settings, backends, redactor, self._announce, shared)
        user, announce = records.user_name(config.user), self._announce
        store = UserStore(config.dir, user, backends.disk, redactor, announce)
        reranker = Reranker(settings.stayer_reranker) if options.semantic else None
        self._memory = ChatMemory(config.dir, store, model, reranker, backends.clock, announce)
        paths = AgentPaths(records.turn_folder(store.folder, name), name)
        stored = OpenTurn(paths, store, backends.disk)
        self._blank_turn = ChatTurn(
            config, backends, redactor, shared, self._memory, stored, instructions, uses_tools
        )

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        while self._unsaid:
            self._notify(self._unsaid.pop(0))
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._memory.model.close()
        finally:
            self._loop = None
            await self._delivery.finish()

    async def reply(
        self,
        text: str | None = None,
        on_text: Callable[[str], None] | None = None,
        *,
        timeout: float | None = None,
        update_memory: bool = False,
    ) -> str:
        """Save a turn and answer it. `on_text` gets the reply in pieces, as they arrive.

        With no text, an unfinished turn goes on. Raises Pause if the turn cannot go on now.
        """
        await self.__aenter__()
        async with self._turn(on_text) as turn:
            answering = turn.answer(text, timeout, update_memory=update_memory)
            return await threads.cancelled_once(answering)

    async def update_memory(self) -> None:
        """Extract facts and update the summary. If it is cancelled, the next call catches up."""
        await self._memory.reflect()

    def show(self) -> dict[str, Any]:
        """Return the fields of `Memory.show`, the model, and what the user has left unfinished."""
        store, choice = self._memory.store, self._memory.model.choice
        notes, blank = store.notes(), self._blank_turn
        turn = blank.stored.state() if blank.has_tools else None
        return notes.shown(store.user) | {
            "provider": choice.connection.provider,
            "model": choice.connection.model,
            "why": choice.why,
            "withheld": len(notes.withheld.get(choice.connection.base_url, ())),
            "unfinished": [asdict(agent) for agent in self._memory.work().unfinished],
            "unfinished_turn": turn.goals[0] if turn else None,
        }

    ashow = in_thread(show)

    def _turn(self, on_text: Callable[[str], None] | None) -> "ChatTurn":
        return replace(self._blank_turn, stream=TextStream(on_text) if on_text else None)

    async def _answer_once(self, turn: "ChatTurn", text: str | None, timeout: float | None) -> str:
        """Answer and close the connection, since nothing may be awaited once the turn has ended."""
        async with self:
            return await turn.answer(text, timeout, update_memory=True)

    def _announce(self, text: str) -> None:
        """Send a notice from any thread, or keep it until the conversation is entered."""
        if self._loop and not threads.is_on(self._loop):
            self._loop.call_soon_threadsafe(self._notify, text)
        elif self._loop:
            self._notify(text)
        else:
            self._unsaid.append(text)


@dataclass
class ChatTurn:
    """This is one turn of a chat. With tools, it is an ordinary run of an agent with one task.

    Such a turn is kept until its caller has the reply, so a caller who is cut off gets the same
    reply at the next try, and no tool runs twice. Leaving the block without an error ends the turn,
    so await nothing more before returning.
    """

    config: Config
    backends: Backends
    redactor: Redactor
    shared: SharedByChats
    memory: ChatMemory
    stored: OpenTurn  # where the conversation keeps a turn with tools
    instructions: str
    has_tools: bool
    stream: TextStream | None = None
    _lock: Lock | None = None
    _nonce: str = ""  # of the stored turn, once that has a reply

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if error_type:
            await self.release()
        elif self._lock:
            await threads.run_to_end(partial(self._discard, self._lock), keep_result=True)

    async def release(self) -> None:
        """Let the conversation's next message go ahead."""
        if self._lock:
            await threads.run_to_end(self._lock.release)

    async def answer(self, text: str | None, timeout: float | None, *, update_memory: bool) -> str:
        _check(text, timeout)
        text, reply = text and self.redactor.text(text).strip(), ""
        try:
            async with self.shared.turn(timeout):
                reply = await (self._with_tools if self.has_tools else self._without_tools)(text)
                if self.stream:
                    self.stream.complete(reply)
                if update_memory:
                    await self.memory.reflect()
        except Pause:
            if not reply:  # or else only the memory's update was cut off, and the next catches up
                raise
        return reply

    async def _without_tools(self, text: str | None) -> str:
        """Answer with one request. With no tool, there is no effect to journal."""
        if text is None:
            raise UsageError("There is no text, and only a chat with tools has a turn to continue.")
        exchange = await self._begin(text, is_saved=False)
        exchange.known = exchange.known.with_recent(await threads.run(self._calls_left_open))
        if not (reply := shorten((await exchange.reply()).strip(), records.MOST_CHARACTERS)):
            raise Pause("provider", EMPTY)
        await self.memory.save_reply(reply)
        return reply

    def _calls_left_open(self) -> list[Turn]:
        """Report and return the calls of a stored turn, which a chat without tools cannot end."""
        if not self.stored.paths.dir.exists() or live_holder(self.stored.paths):
            return []
        record = self.stored.record(self.backends.clock.now())
        record.report(self.memory.announce)
        return [] if record.reply else record.turns()

    async def _with_tools(self, text: str | None) -> str:
        """Answer by a run. A stored turn goes on if the text is its own or None, or else ends."""
        self._lock = await threads.run(self.stored.lock)
        await self._lock.take()  # a conversation's turns wait for each other
        state = await threads.run(self.stored.state)
        earlier = state.goals[0] if state else None
        if not (text := text or earlier):
            raise UsageError("There is no unfinished turn to continue.")
        if text != earlier:
            if await threads.run(self._is_answered) and earlier:
                await self._run(earlier, is_saved=True, only_approved=True)
            await threads.run_to_end(self._end, may_wait=True)
        if not (state and text == earlier and reply_of(state)):
            try:
                outcome = await self._run(text, is_saved=text == earlier)
            finally:
                state = await threads.run_to_end(self._settle, may_wait=True)
            if not (state and reply_of(state)):
                raise _error_for(outcome)
        save = partial(self.stored.save, self.backends.clock.now())
        await threads.run_to_end(save, may_wait=True)
        self._nonce = state.identity.nonce
        return reply_of(state)

    async def _begin(self, text: str, *, is_saved: bool) -> Exchange:
        memory = self.memory
        turn, known = await memory.begin(text, is_saved=is_saved)
        await memory.model.connect()
        parts = (self.instructions, self.stream, memory.withhold, memory.announce)
        return Exchange(memory.model, turn, known, *parts)

    async def _run(self, text: str, *, is_saved: bool, **options: object) -> Outcome:
        await asyncio.wrap_future(import_runtime())
        from agent.api.run import Run

        exchange = await self._begin(text, is_saved=is_saved)
        config = replace(
            self.config,
            goal=exchange.turn.text,
            options=self.config.options | options,
            chat=exchange.opening,
            requests_made=exchange.known.notes.requests_made,
        )
        backends, paths = replace(self.backends, model=exchange), self.stored.paths
        run = Run(config, backends, StopRequest(), FailureNotifier(None, None, None), paths.dir)
        return await run.run(paths.id, resume=False)

    def _is_answered(self) -> bool:
        """Return whether the user has answered a request of the stored turn."""
        if not (state := self.stored.state()):
            return False
        state = replay(state, Inbox(self.stored.paths, self.backends.disk).unread(state))
        return len(unanswered(state)) < len(state.requests)

    def _settle(self) -> AgentState | None:
        """End a turn that has no call and no reply, or the commands of one that was stopped."""
        state = self.stored.state()
        if not (state and (state.calls_made or reply_of(state))):
            self._end()
        elif state.stop and state.stop.status == "interrupted":
            self.stored.cancel_commands()
        return state

    def _end(self) -> None:
        self.stored.end(self.backends.clock.now()).report(self.memory.announce)

    def _discard(self, lock: Lock) -> None:
        """Discard the stored turn, unless it was released and a later message has replaced it."""
        try:
            state = self.stored.state() if lock.lease.is_locked or lock.try_to_take() else None
            if state and state.identity.nonce == self._nonce:
                self.stored.discard()
        finally:
            lock.release()


def _check(text: str | None, timeout: object) -> None:
    if text is not None:
        records.check_length(text)
        if not text.strip():
            raise UsageError("The turn is empty.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError("timeout must be a number of seconds above 0.")


def _error_for(outcome: Outcome) -> Exception:
    if outcome.status == "crashed":
        return RuntimeError(outcome.detail)
    if outcome.status == "interrupted":
        return Pause("stopped", "The turn was stopped.")
    if outcome.status != "paused":
        return Pause("provider", EMPTY)
    pause = Pause(cast(PauseReason, outcome.reason), outcome.detail)
    pause.requests = outcome.requests
    return pause
