"""Call users' code, and turn whatever it raises that is not an Exception into a ToolError."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from agent.common import threads
from agent.common.errors import ToolError

T = TypeVar("T")
_is_users: ContextVar[bool] = ContextVar("is_users", default=False)


@contextmanager
def contained() -> Iterator[None]:
    pid = os.getpid()
    try:
        yield
    except BaseException as error:
        if isinstance(error, SystemExit) and os.getpid() != pid:  # the child of an os.fork()
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        if isinstance(error, Exception | asyncio.CancelledError):
            raise
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise ToolError(f"the tool tried to end the program: {error!r}") from error
        raise ToolError(describe(error)) from error


async def call_back(
    function: Callable[..., Any], *arguments: object, may_block: bool = False
) -> Any:
    """Call a user's function, plain or async, and raise only an Exception or a CancelledError.

    A plain function that `may_block` runs in a thread.
    """
    call = partial(contained()(function), *arguments)
    in_thread = may_block and not inspect.iscoroutinefunction(function)
    result = await threads.run(call) if in_thread else call()
    return await start_contained(result) if inspect.isawaitable(result) else result


def start_contained(work: Awaitable[T]) -> "asyncio.Task[T]":
    """Start the work in a task of its own. The tasks that it starts are contained too."""
    loop, context = asyncio.get_running_loop(), copy_context()
    context.run(_is_users.set, True)
    factory = loop.get_task_factory()
    if not isinstance(factory, _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory))

    async def wait() -> T:
        return await work

    return context.run(loop.create_task, work if asyncio.iscoroutine(work) else wait())


def describe(error: BaseException) -> str:
    if isinstance(error, ToolError):
        return str(error)
    if isinstance(error, BaseExceptionGroup):  # its own text only counts its members
        return "; ".join(map(describe, error.exceptions))
    try:
        return f"{type(error).__name__}: {error}"
    except BaseException:
        return type(error).__name__


class _TaskFactory:
    """Contains users' tasks, since a SystemExit in one would end the loop, even the caller's.

    This is the loop's factory only while users' tasks are alive, and leaves other tasks alone.
    """

    def __init__(self, earlier: Any) -> None:
        self._earlier, self._alive = earlier, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        create = partial(self._earlier, loop) if self._earlier else partial(asyncio.Task, loop=loop)
        if not (_is_users.get() and asyncio.iscoroutine(work)):
            return create(work, **options)

        def ended(task: "asyncio.Task[Any]") -> None:
            work.close()  # it never began if the task was cancelled first
            self._alive -= 1
            if not self._alive and loop.get_task_factory() is self:
                loop.set_task_factory(self._earlier)

        task = create(_contain(work), **options)
        self._alive += 1
        task.add_done_callback(ended)
        return task


async def _contain(work: Coroutine[Any, Any, T]) -> T:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    with contained():
        try:
            return await work
        except GeneratorExit:
            if asyncio.current_task(loop) is task:
                raise
    return None  # type: ignore[return-value]  # a task that never ended is being collected
