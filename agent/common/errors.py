"""The ways in which work is refused or put off. Anything else that is raised is a bug."""

import asyncio
import errno
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from agent.common import threads

if TYPE_CHECKING:
    from pydantic import ValidationError

PauseReason = Literal[
    "approval",
    "question",
    "budget",
    "stuck",
    "credit",
    "login",
    "model",
    "tool",
    "provider",
    "scheduler",
    "mirror",
    "temporal",
    "disk",
    "held",
    "protected",
    "unverified",
    "workspace",
    "loop",
    "timeout",
    "stopped",
]
# Errors of a folder that is wrong, which waiting does not fix.
WRONG_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)
T = TypeVar("T")
_is_users: ContextVar[bool] = ContextVar("is_users", default=False)


class UsageError(Exception):
    """Bad usage, input or settings, or damage beyond repair. Nothing was changed."""


class UntrustedError(UsageError):
    """Lines of a workspace's `.env` need a person's trust. `trust()` gives it, and remembers it."""

    def __init__(self, lines: str, trust: Callable[[], bool]) -> None:
        super().__init__(f"{lines}\nIf you trust these lines, run it again with --trust.")
        self.lines, self.trust = lines, trust


class ToolError(Exception):
    """An error that the model can correct. It gets the message as the result."""


class Pause(Exception):
    """The run cannot go on now, and can be resumed. For a chat, `requests` are those that wait."""

    def __init__(self, reason: PauseReason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.requests: list[dict[str, Any]] = []

    @property
    def exit_code(self) -> int:
        temporary = ("provider", "scheduler", "mirror", "temporal", "disk", "held", "timeout")
        return 75 if self.reason in temporary else 3


def cannot_read(error: OSError) -> UsageError:
    return UsageError(f"Cannot read {error.filename}: {error.strerror}.")


def cannot_write(error: OSError) -> UsageError:
    return UsageError(f"Cannot write {error.filename}: {error.strerror}.")


def write_failure(error: OSError) -> UsageError | Pause:
    """Return a usage error if the folder is wrong, and a pause if waiting may help."""
    refusal = cannot_write(error)
    return refusal if error.errno in WRONG_PLACE else Pause("disk", str(refusal))


def not_utf8(source: object) -> UsageError:
    return UsageError(f"{source} is not UTF-8 text. Save it as UTF-8.")


def no_such_task(agent_id: str, task_id: str) -> UsageError:
    return UsageError(f"Agent {agent_id} has no task {task_id!r}. --show lists its tasks.")


def missing_extra(flag: str, extra: str) -> UsageError:
    return UsageError(f"{flag} needs an extra. In Stayer's checkout, run: pip install '.[{extra}]'")


def explain(error: "ValidationError") -> str:
    """Put the first few faults on one line, each with its field and without the value."""
    faults = []
    for fault in error.errors()[:5]:
        field = ".".join(str(part) for part in fault["loc"])
        is_unknown = fault["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        cause = "unknown field" if is_unknown else fault["msg"]
        cause = cause.removeprefix("Value error, ")
        faults.append(f"{field}: {cause}" if field else cause)
    return "; ".join(faults)


# MERGED: Users' code may raise anything. What is not an Exception becomes a ToolError here.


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
        raise _as_tool_error(error) from error


async def call_back(
    function: Callable[..., Any], *arguments: object, may_block: bool = False
) -> Any:
    """Call a user's function, plain or async. It raises only an Exception or CancelledError.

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


def _as_tool_error(error: BaseException) -> ToolError:
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return ToolError(f"the tool tried to end the program: {error!r}")
    return ToolError(describe(error))


class _TaskFactory:
    """asyncio lets SystemExit out of any task and ends the loop, which may be the caller's.

    This is the loop's factory only while users' tasks are alive, and leaves other tasks alone.
    """

    def __init__(self, earlier: Any) -> None:
        self._earlier, self._alive = earlier, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        if not (_is_users.get() and asyncio.iscoroutine(work)):
            return self._create(loop, work, options)

        def ended(task: "asyncio.Task[Any]") -> None:
            work.close()  # it never began if the task was cancelled first
            self._alive -= 1
            if not self._alive and loop.get_task_factory() is self:
                loop.set_task_factory(self._earlier)

        task = self._create(loop, _contain(work), options)
        self._alive += 1
        task.add_done_callback(ended)
        return task

    def _create(self, loop: asyncio.AbstractEventLoop, work: Any, options: dict[str, Any]) -> Any:
        if self._earlier:
            return self._earlier(loop, work, **options)
        return asyncio.Task(work, loop=loop, **options)


async def _contain(work: Coroutine[Any, Any, T]) -> T:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    with contained():
        try:
            return await work
        except GeneratorExit:
            if asyncio.current_task(loop) is task:
                raise
    return None  # type: ignore[return-value]  # a task that never ended is being collected
