"""Run blocking work and event loops in daemon threads, and tell and pace the time.

A coroutine uses `run`, or `run_to_end` for work that it must not leave behind. The work sees the
context variables of its caller, and runs even if the caller stops waiting. The threads of
`asyncio.to_thread` would delay the exit. `anyio.to_thread` would skip the work of a caller that is
cancelled first, and costs half as much again for each call.
"""

import asyncio
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

MOST_IDLE = 4
IO_THREADS = 4
T = TypeVar("T")
_Report = Callable[[], None]
_Job = Callable[[], _Report]  # does the work, and returns what hands over the result


class _ThreadPool:
    """Threads are reused: starting one costs a tenth of a fast step."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._threads = threading.Lock(), 0
        self._idle: list[SimpleQueue[_Job]] = []
        self._backlog: deque[_Job] = deque()

    def submit(
        self, work: Callable[[], T], settle: Callable[[T | None, BaseException | None], None]
    ) -> None:
        context = copy_context()

        def job() -> _Report:
            try:
                return partial(settle, context.run(work), None)
            except StopIteration as error:  # an asyncio future cannot hold it
                return partial(settle, None, RuntimeError(repr(error)))
            except BaseException as error:
                return partial(settle, None, error)

        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
            elif self._threads >= self._size:
                self._backlog.append(job)
            else:
                jobs: SimpleQueue[_Job] = SimpleQueue()
                jobs.put(job)
                threading.Thread(target=self._serve, args=[jobs], daemon=True).start()
                self._threads += 1

    def _serve(self, jobs: "SimpleQueue[_Job]") -> None:
        stays = True
        while stays:
            report = jobs.get()()
            # Become idle before reporting, so that the caller's next job finds this thread.
            with self._lock:
                if self._backlog:
                    jobs.put(self._backlog.popleft())
                elif stays := len(self._idle) < MOST_IDLE:
                    self._idle.append(jobs)
                else:
                    self._threads -= 1
            report()
            del report  # an idle thread must not keep the result alive


_unbounded, _io = _ThreadPool(math.inf), _ThreadPool(IO_THREADS)


def start(work: Callable[[], T]) -> "Future[T]":
    """Start work in a thread, for a caller that has no event loop or must outlive it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    _unbounded.submit(work, partial(_settle, future))
    return future


def run(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Start work that may take any time. It gets a thread at once."""
    return _run_in(_unbounded, work)


async def run_to_end(
    work: Callable[[], T], *, may_wait: bool = False, keep_result: bool = False
) -> T:
    """Run our own disk work. A caller that is cancelled still waits until the work has ended.

    It queues for one of a few threads, since hundreds would starve the event loop of the GIL.
    Work that `may_wait`, as for a lock or a server, gets its own. With `keep_result`, a cancelled
    caller gets the result, and is cancelled at its next `await` unless a timeout withdraws that.
    """
    future, caller = _run_in(_unbounded if may_wait else _io, work), asyncio.current_task()
    assert caller is not None
    earlier = caller.cancelling()

    def cancel_again(message: object = None) -> None:
        if caller.cancelling() > earlier and caller.cancel(message):
            caller.uncancel()  # it is one request, and not two

    try:
        return await uncancelled(future)
    except asyncio.CancelledError as error:
        if not keep_result:
            raise
        earlier = min(earlier, caller.cancelling() - 1)  # an earlier call may have put it off
        caller.get_loop().call_soon(cancel_again, *error.args[:1])
        return future.result()


async def uncancelled(future: "asyncio.Future[T]") -> T:
    """Wait for the future. A cancellation of the caller is raised once it is done."""
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await outwait(future)
        raise


async def cancelled_once(work: Coroutine[Any, Any, T]) -> T:
    """Run work in a task that gets only the caller's first cancellation, and so can clean up.

    An anyio scope cancels its tasks again at each `await`, in `finally` blocks too.
    """
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.cancel()
        await outwait(task)
        raise


async def outwait(future: "asyncio.Future[Any]") -> None:
    """Wait until the future is done, ignoring its result and any cancellation of the caller."""
    import anyio  # only a cancellation needs it

    with anyio.CancelScope(shield=True):  # or this loop would spin inside a cancelled scope
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
    if not future.cancelled():
        future.exception()  # or asyncio would log it as never retrieved


def _run_in(pool: _ThreadPool, work: Callable[[], T]) -> "asyncio.Future[T]":
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(result: T | None, error: BaseException | None) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_settle, future, result, error)

    pool.submit(work, settle)
    return future


def _settle(
    future: "Future[Any] | asyncio.Future[Any]", result: object, error: BaseException | None
) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


def is_on(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


def run_loop(work: Callable[[], Coroutine[Any, Any, T]], interrupt: Callable[[], object]) -> T:
    """Run a coroutine to its end. A KeyboardInterrupt calls `interrupt`, and is raised after."""
    result, interrupts, passed_on = start_loop(work), 0, 0
    while not result.done():
        try:
            if passed_on < interrupts:  # in here, since the next may come meanwhile
                passed_on += 1
                interrupt()
            wait([result], timeout=0.1)
        except KeyboardInterrupt:
            interrupts += 1
    if interrupts:
        raise KeyboardInterrupt
    return result.result()


def start_loop(work: Callable[[], Coroutine[Any, Any, T]]) -> "Future[T]":
    """Start a coroutine in a thread: asyncio.run would take SIGINT, and fail in a notebook."""
    future: Future[T] = Future()

    async def main() -> None:  # sets the result before the loop waits for leftover tasks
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
                except (SystemExit, KeyboardInterrupt) as error:  # report it as asyncio does others
                    message = "A callback tried to end the program"
                    loop.call_exception_handler({"message": message, "exception": error})

    threading.Thread(target=copy_context().run, args=[serve], daemon=True).start()
    return future


class Clock:
    """Tells the time of day. It is passed in, so that a test can skip a month."""

    def now(self) -> datetime:
        return datetime.now(UTC)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def sleep_briefly(self, seconds: float) -> None:
        """Sleep a second at most toward a time of day: a suspend would pause a long sleep."""
        await self.sleep(min(seconds, 1))


class Throttle:
    """Keeps work that may be put off to a tenth of the time."""

    def __init__(self) -> None:
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._due_at = began + 10 * (time.monotonic() - began)
