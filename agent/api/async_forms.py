"""The forms of blocking methods that are safe on an event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from agent import threads
from agent.api.observer import Observer
from agent.state.events import Event
from agent.tools.containment import call_back

P = ParamSpec("P")
T = TypeVar("T")

_callers_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("loop", default=None)


def in_thread(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """If the caller is cancelled, the work goes on to its end."""

    @wraps(method)
    async def form(*args: P.args, **kwargs: P.kwargs) -> T:
        loop = asyncio.get_running_loop()

        def work() -> T:
            _callers_loop.set(loop)
            return method(*args, **kwargs)

        return await threads.run(work)

    return form


def on_callers_loop(observer: Observer | None) -> Observer | None:
    """An `on_event` may use what belongs to the loop that awaits the async form."""
    if not (observer and (loop := _callers_loop.get())):
        return observer

    def deliver(event: Event) -> object:
        delivering = asyncio.run_coroutine_threadsafe(call_back(observer, event), loop)
        return asyncio.wrap_future(delivering)

    return deliver
