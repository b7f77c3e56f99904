"""A turn of a chat with tools, run by the same loop as any task."""

import asyncio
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
from agent.jobs.runner import cancel_all
from agent.state.apply import replay
from agent.state.queries import live_jobs, unanswered
from agent.stopping import StopRequest
from agent.store.inbox import Inbox
from agent.store.recovery import Loaded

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
        loaded = await threads.run(self.turn.load)
        earlier = loaded.state.goals[0] if loaded else None
        if not (text := text or earlier):
            raise UsageError("There is no unfinished turn to continue.")
        if text != earlier:
            await self._end_earlier(loaded, begin)
        if not (loaded and text == earlier and reply_of(loaded)):
            loaded = await self._reply(text, begin, is_saved=text == earlier)
        await threads.run_to_end(partial(self.turn.save, self.backends.clock.now()), may_wait=True)
        held.discard = partial(self.turn.discard_if_current, loaded.state.identity.nonce)
        return reply_of(loaded)

    async def _reply(self, text: str, begin: Begin, *, is_saved: bool) -> Loaded:
        try:
            outcome = await self._run(await begin(text, is_saved=is_saved))
        finally:
            loaded = await threads.uncancelled(asyncio.create_task(self._settle()))
        if loaded and reply_of(loaded):
            return loaded
        raise _error_for(outcome)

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

    async def _settle(self) -> Loaded | None:
        """A stop ends the turn's commands. A turn with no call and no reply is not kept."""
        loaded = await threads.run(self.turn.load)
        if loaded and loaded.state.stop and loaded.state.stop.status == "interrupted":
            await cancel_all(self.turn.home.folder, live_jobs(loaded.state))
        if not (reply_of(loaded) or (loaded and loaded.state.calls_made)):
            await self._close(loaded)
        return loaded

    async def _end_earlier(self, loaded: Loaded | None, begin: Begin) -> None:
        is_answered = await threads.run(lambda: bool(loaded and self._is_answered(loaded)))
        if loaded and is_answered:
            await self._run(await begin(loaded.state.goals[0], is_saved=True), only_approved=True)
            loaded = await threads.run(self.turn.load)
        await self._close(loaded)

    async def _close(self, loaded: Loaded | None) -> None:
        await cancel_all(self.turn.home.folder, live_jobs(loaded.state) if loaded else ())
        record = await threads.run_to_end(
            partial(self.turn.save, self.backends.clock.now()), may_wait=True
        )
        await threads.run_to_end(self.turn.discard)
        for line in record.unfinished:
            self.announce(f"In the unfinished turn: {line}.")

    def _is_answered(self, loaded: Loaded) -> bool:
        inbox = Inbox(self.turn.home, self.backends.disk)
        state = replay(loaded.state, inbox.unread(loaded.state))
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
