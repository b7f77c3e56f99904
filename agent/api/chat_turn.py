"""A turn of a chat with tools, run by the same loop as any task."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from agent import threads
from agent.api.config import Config
from agent.api.notify_failure import FailureNotifier
from agent.api.outcome import Outcome
from agent.api.run import Run
from agent.backends import Backends
from agent.chat.exchange import Exchange
from agent.chat.held_turn import HeldTurn
from agent.chat.open_turn import OpenTurn, reply_of
from agent.errors import Pause, PauseReason, UsageError
from agent.state.apply import replay
from agent.state.model import AgentState
from agent.state.queries import unanswered
from agent.stopping import StopRequest
from agent.store.inbox import Inbox

Begin = Callable[..., Awaitable[Exchange]]  # takes the text, and `is_saved`


@dataclass(frozen=True)
class TurnRunner:
    turn: OpenTurn
    config: Config
    backends: Backends
    announce: Callable[[str], None]

    async def answer(self, text: str | None, begin: Begin, held: HeldTurn) -> str:
        """Return the reply. An open turn goes on if there is no text or the same, or else ends."""
        held.lock = await threads.run(self.turn.lock)  # a conversation's turns wait for each other
        await held.lock.take()
        state = await threads.run(self.turn.state)
        earlier = state.goals[0] if state else None
        if not (text := text or earlier):
            raise UsageError("There is no unfinished turn to continue.")
        if text != earlier:
            if await threads.run(partial(self._is_answered, state)):
                await self._run(await begin(earlier, is_saved=True), only_approved=True)
            await threads.run_to_end(self._end, may_wait=True)
        if not (state and text == earlier and reply_of(state)):
            try:
                outcome = await self._run(await begin(text, is_saved=text == earlier))
            finally:
                state = await threads.run_to_end(self._settle, may_wait=True)
            if not (state and reply_of(state)):
                raise _error_for(outcome)
        await threads.run_to_end(partial(self.turn.save, self.backends.clock.now()), may_wait=True)
        held.discard = partial(self.turn.discard_if_current, state.identity.nonce)
        return reply_of(state)

    async def _run(self, exchange: Exchange, **options: object) -> Outcome:
        config = replace(
            self.config,
            goal=exchange.turn.text,
            options=self.config.options | options,
            chat=exchange.opening,
            requests_made=exchange.known.notes.requests_made,
        )
        backends, home = replace(self.backends, model=exchange), self.turn.home
        run = Run(config, backends, StopRequest(), FailureNotifier(None, None, None), home.dir)
        return await run.run(home.id, resume=False)

    def _settle(self) -> AgentState | None:
        """A stop ends the turn's commands. A turn with no call and no reply is not kept."""
        state = self.turn.state()
        if not (state and (state.calls_made or reply_of(state))):
            self._end()
        elif state.stop and state.stop.status == "interrupted":
            self.turn.cancel_commands()
        return state

    def _end(self) -> None:
        self.turn.end(self.backends.clock.now()).report(self.announce)

    def _is_answered(self, state: AgentState | None) -> bool:
        if state is None:
            return False
        state = replay(state, Inbox(self.turn.home, self.backends.disk).unread(state))
        return len(unanswered(state)) < len(state.requests)


def _error_for(outcome: Outcome) -> Exception:
    if outcome.status == "crashed":
        return RuntimeError(outcome.detail)
    if outcome.status == "interrupted":
        return Pause("stopped", "The turn was stopped.")
    if outcome.status != "paused":
        return Pause("provider", "The model's reply was empty.")
    pause = Pause(cast(PauseReason, outcome.reason), outcome.detail)
    pause.requests = outcome.requests
    return pause
