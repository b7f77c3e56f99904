"""`Worker`: its options, and its run."""

import asyncio
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from agent import threads
from agent.api.agent import Agent
from agent.api.config import as_list, checked_address
from agent.api.notify import Notifier
from agent.api.outcome import Outcome
from agent.errors import UsageError, write_failure
from agent.fs import PathLike
from agent.workers.folder import FolderScheduler
from agent.workers.runner import PerAgent, Runner

if TYPE_CHECKING:
    from agent.llm.model import Model

MOST_AT_ONCE = 1000


class Worker:
    """Runs every agent in a folder that can go on. It installs no signal handlers.

    `tools`, `deps`, `model` and `notify` go to every agent, as the keywords of `Agent`. `per_agent`
    takes an agent's id and user, and returns keywords for that one. `on_outcome` gets the end of
    each run, and `on_notice` other messages as text. All three may be async.
    """

    def __init__(
        self,
        dir: PathLike | None = None,
        *,
        concurrency: int = 10,
        tools: Iterable[Callable[..., Any]] = (),
        deps: object = None,
        model: "Model | str | None" = None,
        notify: str | None = None,
        per_agent: PerAgent | None = None,
        temporal: str | None = None,
        mirror: PathLike | None = None,
        no_wait: bool = False,
        trust: bool = False,
        on_outcome: Callable[[Outcome], object] | None = None,
        on_notice: Callable[[str], object] | None = None,
    ) -> None:
        if not (type(concurrency) is int and 1 <= concurrency <= MOST_AT_ONCE):
            raise UsageError(f"concurrency is a whole number from 1 to {MOST_AT_ONCE}.")
        callbacks = {"per_agent": per_agent, "on_outcome": on_outcome, "on_notice": on_notice}
        for name, callback in callbacks.items():
            if not (callback is None or callable(callback)):
                raise UsageError(f"{name} must be a function.")
        if not all(map(callable, functions := as_list(tools) or [])):
            raise UsageError("A worker's tools are functions. An agent remembers its own files.")
        self._temporal = None if temporal == "off" else checked_address(temporal)
        if mirror is not None and not self._temporal:
            raise UsageError("A worker's mirror needs temporal. An agent remembers its own.")
        if no_wait and self._temporal:
            raise UsageError("no_wait (--no-wait) does not go with temporal.")
        config = Agent(dir=dir, model=model, notify=notify, mirror=mirror, trust=trust)._config
        config.settings.check_trust()
        if config.notify:
            Notifier(config.notify)  # a wrong URL would hold back every agent
        self._no_wait = no_wait
        self._mirror = None if mirror == "off" else config.options.get("mirror")
        keywords = {"tools": functions, "deps": deps, "model": model, "notify": notify}
        self._new_runner = partial(
            Runner,
            config.dir,
            config.settings.stayer_temporal_queue if self._temporal else None,
            concurrency,
            config.settings,
            keywords | {"mirror": self._mirror},
            per_agent,
            on_outcome,
            on_notice,
        )
        self._runner, self._is_running = self._new_runner(), False

    def run(self) -> int:
        """Run until `interrupt` or, with `no_wait`, until idle. Returns the exit code.

        KeyboardInterrupt drains it, and is then raised again.
        """
        return threads.run_loop(self.arun, self.interrupt)

    async def arun(self) -> int:
        """Run as `run` does, on the caller's event loop. Cancelling this drains the worker."""
        if self._is_running:
            raise UsageError("This Worker is running already.")
        self._is_running, work = True, asyncio.create_task(self._work())
        try:
            has_more = await asyncio.shield(work)
            if stop := self._runner.stop.stop:
                return stop.exit_code
            return 75 if has_more else 0
        finally:
            await self._drain(work)
            self._runner, self._is_running = self._new_runner(), False

    def interrupt(self, signal_number: int = signal.SIGINT) -> None:
        """Drain: queue the running agents for another worker. A second call cuts off their tools.

        It is safe to call from any thread or signal handler.
        """
        self._runner.drain(signal_number)

    async def _work(self) -> bool:
        try:
            if not self._temporal:
                return await FolderScheduler(self._runner, no_wait=self._no_wait).run()
            from agent.workers.on_temporal import TemporalScheduler

            return await TemporalScheduler(self._runner, self._temporal, self._mirror).run()
        except OSError as error:
            raise write_failure(error) from None

    async def _drain(self, work: "asyncio.Task[bool]") -> None:
        """Drain the work. Each cancellation counts as a signal, except an anyio scope's repeats."""
        with anyio.CancelScope(shield=True):
            while not work.done():
                self._runner.drain()
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([work])
