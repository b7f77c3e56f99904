"""Call the caller's callbacks without letting them harm a run, and keep its event loop free."""

import asyncio
import inspect
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from agent.common import threads
from agent.common.containment import call_back, start_contained
from agent.common.redaction import Redactor
from agent.common.threads import Clock
from agent.state.events import Answered, Event, Notice
from agent.state.model import Request
from agent.state.stopping import GRACE_SECONDS, StopRequest

Observer = Callable[[Event], object]
_LOGGER = logging.getLogger("stayer")
P = ParamSpec("P")
T = TypeVar("T")
_callers_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("loop", default=None)
_LOGGER.addHandler(logging.NullHandler())  # the library prints nothing


@dataclass(frozen=True)
class Answer:
    approved: bool
    reason: str = ""  # for the model. To a question, this is the answer
    always: bool = False  # with `approved`, also allow all that is in the request's scope


OnRequest = Callable[[dict[str, Any]], Answer | Awaitable[Answer | None] | None]


class Delivery:
    """This hands events to `on_event` in order. An async one is awaited while the run goes on."""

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


def announcer(observer: Observer, redactor: Redactor, clock: Clock) -> Callable[..., None]:
    """Return a function that sends a text as a `Notice`, for work with no journal open."""

    def announce(text: str, kind: type[Notice] = Notice) -> None:
        observer(kind(text=redactor.text(text), at=clock.now()))

    return announce


async def ask(
    on_request: OnRequest, warn: Callable[..., None], request: Request
) -> Answered | None:
    """Ask the callback. If it gives no answer or fails, return None: the request stays open."""
    with logging_failure("on_request_failed", warn):
        shown = request.shown | {"scope": request.scope}
        if (answer := await call_back(on_request, shown, may_block=True)) is not None:
            return Answered(
                number=request.number,
                question=request.question,
                subject=request.subject,
                approved=answer.approved,
                reason=answer.reason,
                always=answer.always and answer.approved,
            )
    return None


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


def in_thread(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make the async form of a blocking method. If its caller is cancelled, the work goes on."""

    @wraps(method)
    async def form(*args: P.args, **kwargs: P.kwargs) -> T:
        loop = asyncio.get_running_loop()

        def work() -> T:
            _callers_loop.set(loop)
            return method(*args, **kwargs)

        return await threads.run(work)

    return form


async def wait_until(
    is_so: Callable[[], bool | Awaitable[bool]], every: float, deadline: float = math.inf
) -> bool:
    """Poll a condition, and return whether it held by the deadline, on the monotonic clock."""
    while True:
        holds = await found if inspect.isawaitable(found := is_so()) else found
        if holds or time.monotonic() >= deadline:
            return holds
        await asyncio.sleep(every)


def on_callers_loop(observer: Observer | None) -> Observer | None:
    """Make `on_event` run on the loop that awaits an async form, since it may use its objects."""
    if not (observer and (loop := _callers_loop.get())):
        return observer

    def deliver(event: Event) -> object:
        delivering = asyncio.run_coroutine_threadsafe(call_back(observer, event), loop)
        return asyncio.wrap_future(delivering)

    return deliver


@cache
def import_runtime() -> "Future[object]":
    """Import the runtime in a thread, since it would stall the caller's loop for half a second."""
    return threads.start(partial(import_module, "agent.api.run"))
