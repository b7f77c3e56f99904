"""Hands events to `on_event`, in order. Nothing that it raises reaches the run."""

import asyncio
import inspect
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from agent.clock import Clock
from agent.state.clean import Cleaner
from agent.state.events import Event, Notice
from agent.stopping import GRACE_SECONDS, StopRequest
from agent.tools.containment import call_back, start_contained

Observer = Callable[[Event], object]

_LOGGER = logging.getLogger("stayer")
_LOGGER.addHandler(logging.NullHandler())  # the library prints nothing


@contextmanager
def logging_failure(what: str, warn: Callable[..., None] = _LOGGER.warning) -> Iterator[None]:
    """Log what an awaited callback raises. Only a cancellation of the caller gets through."""
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        warn(what, exc_info=True)


class Delivery:
    """Calls a plain observer at once, and awaits an async one while the run goes on."""

    def __init__(self, observer: Observer | None, log: Callable[[], Any] = lambda: None) -> None:
        self._observer, self._agent_log = observer or (lambda _: None), log
        self._context = copy_context()
        self._queue: deque[Event] = deque()
        self._task: asyncio.Task[None] | None = None

    def __call__(self, event: Event) -> None:
        if self._task:
            self._queue.append(event)
            return
        try:
            result = self._observer(event)
        except BaseException:
            self.warn("observer_failed", exc_info=True)
        else:
            if inspect.isawaitable(result):
                self._task = self._context.run(asyncio.create_task, self._await_all(result))

    async def finish(self, stop: StopRequest | None = None) -> None:
        """Wait until every event is delivered; after a stop, only briefly or until a signal."""
        stop, caller = stop or StopRequest(), asyncio.current_task()
        signals, deadline = stop.signals, math.inf
        try:
            while self._task and stop.signals == signals and time.monotonic() < deadline:
                if stop.stop or (caller and caller.cancelling()):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                await asyncio.wait([self._task], timeout=0.1)
        finally:
            if self._task:
                self.warn(f"observer_interrupted: {len(self._queue)} events not delivered")
                self._queue.clear()
                self._task.cancel()

    async def _await_all(self, first: Awaitable[object]) -> None:
        try:
            with logging_failure("observer_failed", self.warn):
                await start_contained(first)
            while self._queue:
                with logging_failure("observer_failed", self.warn):
                    await call_back(self._observer, self._queue.popleft())
        finally:
            self._task = None

    def warn(self, what: str, **details: Any) -> None:
        (self._agent_log() or _LOGGER).warning(what, **details)


def announcer(observer: Observer, cleaner: Cleaner, clock: Clock) -> Callable[..., None]:
    """Return a function that sends a text as a `Notice`, for work with no journal open."""

    def announce(text: str, kind: type[Notice] = Notice) -> None:
        observer(kind(text=cleaner.text(text), at=clock.now()))

    return announce
