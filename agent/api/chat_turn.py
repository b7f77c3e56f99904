"""A turn of a chat with tools, run by the same loop as any task."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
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

    async def reply(self, text: str | None, begin: Begin) -> str:
        """An open turn goes on if there is no text, or the same. Any other text ends it."""
        async with self._locked():
            loaded = await threads.run(self.turn.load)
            earlier = loaded.state.goals[0] if loaded else None
            if not (text := text or earlier):
                raise UsageError("There is no unfinished turn to continue.")
            if text != earlier:
                await self._end_earlier(loaded, begin)
            try:
                exchange = await begin(text, is_saved=text == earlier)
                outcome = (
                    None if text == earlier and reply_of(loaded) else await self._run(exchange)
                )
            except BaseException:
                await threads.uncancelled(asyncio.create_task(self._settle()))
                raise
            if reply := await threads.uncancelled(asyncio.create_task(self._settle())):
                return reply
            raise _error_for(outcome)

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """The turns of one conversation wait for each other."""
        lock = await threads.run(self.turn.lock)
        try:
            while not await threads.uncancelled(threads.run(lock.try_to_take)):
                await asyncio.sleep(0.05)
            yield
        finally:
            await threads.run_to_end(lock.release)

    async def _run(self, exchange: Exchange, **options: object) -> Outcome:
        config = replace(
            self.config,
            goal=exchange.turn.text,
            options=self.config.options | options,
            chat=exchange.opening,
        )
        backends, home = replace(self.backends, model=exchange), self.turn.home
        run = Run(config, backends, StopRequest(), FailureNotifier(None, None, None), home.dir)
        return await run.run(home.id, resume=False)

    async def _settle(self) -> str:
        """Close the turn if it has its reply, or has made no call to go on from."""
        loaded = await threads.run(self.turn.load)
        if loaded and loaded.state.stop and loaded.state.stop.status == "interrupted":
            await cancel_all(self.turn.home.folder, live_jobs(loaded.state))
        if (reply := reply_of(loaded)) or not (loaded and loaded.state.calls_made):
            await self._close(loaded)
        return reply

    async def _end_earlier(self, loaded: Loaded | None, begin: Begin) -> None:
        is_answered = await threads.run(lambda: bool(loaded and self._is_answered(loaded)))
        if loaded and is_answered:
            # What was approved still runs. The limit keeps the model from taking a further step.
            exchange = await begin(loaded.state.goals[0], is_saved=True)
            await self._run(exchange, max_steps=max(loaded.state.usage.steps, 1))
            loaded = await threads.run(self.turn.load)
        await self._close(loaded)

    async def _close(self, loaded: Loaded | None) -> None:
        await cancel_all(self.turn.home.folder, live_jobs(loaded.state) if loaded else ())
        closing = threads.run(partial(self.turn.close, self.backends.clock.now()))
        for line in await threads.uncancelled(closing):
            self.announce(f"In the unfinished turn: {line}.")

    def _is_answered(self, loaded: Loaded) -> bool:
        inbox = Inbox(self.turn.home, self.backends.disk)
        state = replay(loaded.state, inbox.unread(loaded.state))
        return len(unanswered(state)) < len(state.requests)


def _error_for(outcome: Outcome | None) -> Exception:
    assert outcome is not None
    if outcome.status == "crashed":
        return RuntimeError(outcome.detail)
    if outcome.status == "interrupted":
        return Pause("stopped", "The turn was stopped.")
    if outcome.status != "paused":
        return Pause("provider", "The model's reply was empty.")
    pause = Pause(cast(PauseReason, outcome.reason), outcome.detail)
    pause.requests = outcome.requests
    return pause
