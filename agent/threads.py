"""Work in a thread that does not hold up the exit, as `asyncio.to_thread`'s would.

The work sees the context variables of whoever started it.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

MOST_IDLE = 4

T = TypeVar("T")

_idle: "list[SimpleQueue[Callable[[], None]]]" = []
os.register_at_fork(after_in_child=_idle.clear)


def start(work: Callable[[], T]) -> "Future[T]":
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = copy_context()

    def call() -> None:
        try:
            future.set_result(context.run(work))
        except StopIteration as error:  # an asyncio future cannot hold it
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    try:
        _idle.pop().put(call)
    except IndexError:
        threading.Thread(target=_serve, args=[call], daemon=True).start()
    return future


def _serve(first: Callable[[], None]) -> None:
    """Stay for more work: starting a thread costs a tenth of a fast step."""
    inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
    inbox.put(first)
    while True:
        inbox.get()()
        if len(_idle) >= MOST_IDLE:
            return
        _idle.append(inbox)


def run(work: Callable[[], T]) -> "asyncio.Future[T]":
    return asyncio.wrap_future(start(work))


def start_loop(work: Callable[[], Coroutine[Any, Any, T]]) -> "Future[T]":
    """On a loop of its own: asyncio.run here would take over SIGINT, and fail inside a notebook."""
    future: Future[T] = Future()

    async def main() -> None:  # the result is out before the loop waits for what is left on it
        try:
            future.set_result(await work())
        except BaseException as error:
            future.set_exception(error)

    def serve() -> None:
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            task = loop.create_task(main())
            while not task.done():
                try:
                    loop.run_until_complete(task)
                except (SystemExit, KeyboardInterrupt) as error:  # asyncio reports all others so
                    message = "A callback tried to end the program"
                    loop.call_exception_handler({"message": message, "exception": error})

    threading.Thread(target=copy_context().run, args=[serve], daemon=True).start()
    return future
