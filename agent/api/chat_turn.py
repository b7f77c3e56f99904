"""One turn of a chat. With tools it is an ordinary run of an agent that has one task.

Such a turn is kept until its caller has the reply. A caller who is cut off before that gets the
same reply at the next try, and no tool runs twice.
"""

from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Self, cast

from agent import threads
from agent.api.config import Config
from agent.api.notify_failure import FailureNotifier
from agent.api.outcome import Outcome
from agent.backends import Backends
from agent.chat.exchange import Exchange
from agent.chat.memory import ChatMemory
from agent.chat.open_turn import OpenTurn, reply_of
from agent.chat.shared import SharedByChats
from agent.chat.text_stream import TextStream
from agent.errors import Pause, PauseReason, UsageError
from agent.lock import Lock
from agent.memory.history import MOST_CHARACTERS, Turn, check_length
from agent.state.apply import replay
from agent.state.clean import Cleaner, shorten
from agent.state.model import AgentState
from agent.state.queries import unanswered
from agent.stopping import StopRequest
from agent.store.inbox import Inbox
from agent.store.lease import live_holder

EMPTY = "The model's reply was empty."


@dataclass
class ChatTurn:
    """Leaving its block without an error ends the turn, so await nothing more before returning."""

    config: Config
    backends: Backends
    cleaner: Cleaner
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
        text, reply = text and self.cleaner.text(text).strip(), ""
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
        """With no tool there is no effect to journal, and the turn is one request."""
        if text is None:
            raise UsageError("There is no text, and only a chat with tools has a turn to continue.")
        exchange = await self._begin(text, is_saved=False)
        exchange.known = exchange.known.with_recent(await threads.run(self._calls_left_open))
        if not (reply := shorten((await exchange.reply()).strip(), MOST_CHARACTERS)):
            raise Pause("provider", EMPTY)
        await self.memory.save_reply(reply)
        return reply

    def _calls_left_open(self) -> list[Turn]:
        """A chat without tools cannot continue a stored turn, and so it only tells of it."""
        if not self.stored.home.dir.exists() or live_holder(self.stored.home):
            return []
        record = self.stored.record(self.backends.clock.now())
        record.report(self.memory.announce)
        return [] if record.reply else record.turns()

    async def _with_tools(self, text: str | None) -> str:
        """A stored turn goes on if there is no text or the same, and otherwise it is ended."""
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
        await threads.run_to_end(
            partial(self.stored.save, self.backends.clock.now()), may_wait=True
        )
        self._nonce = state.identity.nonce
        return reply_of(state)

    async def _begin(self, text: str, *, is_saved: bool) -> Exchange:
        memory = self.memory
        turn, known = await memory.begin(text, is_saved=is_saved)
        await memory.model.connect()
        parts = (self.instructions, self.stream, memory.withhold, memory.announce)
        return Exchange(memory.model, turn, known, *parts)

    async def _run(self, text: str, *, is_saved: bool, **options: object) -> Outcome:
        await threads.run(partial(import_module, "agent.api.run"))  # it is slow
        from agent.api.run import Run

        exchange = await self._begin(text, is_saved=is_saved)
        config = replace(
            self.config,
            goal=exchange.turn.text,
            options=self.config.options | options,
            chat=exchange.opening,
            requests_made=exchange.known.notes.requests_made,
        )
        backends, home = replace(self.backends, model=exchange), self.stored.home
        run = Run(config, backends, StopRequest(), FailureNotifier(None, None, None), home.dir)
        return await run.run(home.id, resume=False)

    def _is_answered(self) -> bool:
        """Return whether the user has answered a request of the stored turn."""
        if not (state := self.stored.state()):
            return False
        state = replay(state, Inbox(self.stored.home, self.backends.disk).unread(state))
        return len(unanswered(state)) < len(state.requests)

    def _settle(self) -> AgentState | None:
        """A stop ends the turn's commands. A turn with no call and no reply is not kept."""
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
        check_length(text)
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
