"""Where a chat's turns come from. Each reader gives None at the end of input."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future

from agent.errors import UsageError
from agent.state.clean import printable

MOST_LINE_BYTES = 1_000_000  # more than any turn that is accepted

Reader = Callable[[], Awaitable[str | None]]


def typed_lines(earlier: Sequence[str]) -> Reader:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import InMemoryHistory

    # Not a history file, which --forget would have to know of.
    session = PromptSession[str]("you> ", history=InMemoryHistory(list(map(printable, earlier))))

    async def read() -> str | None:
        try:
            return await session.prompt_async(handle_sigint=False)
        except EOFError:
            return None

    return read


async def piped_lines() -> str | None:
    # As bytes, so that a bad line fails alone, and not the ones before it too.
    data = await asyncio.wrap_future(_start_reading())
    if len(data) > MOST_LINE_BYTES:
        raise UsageError("A turn is over the limit: its line is longer than 1 MB.")
    try:
        line = data.decode("utf-8-sig")
        if "\0" in line:
            raise UnicodeError
    except UnicodeError:
        raise UsageError("The input is not UTF-8 text. Save it as UTF-8.") from None
    return line.rstrip("\r\n") if data else None


def _start_reading() -> "Future[bytes]":
    """In a daemon thread: one of `asyncio.to_thread` would keep the process from exiting."""
    line: Future[bytes] = Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        try:
            line.set_result(_STDIN.readline(MOST_LINE_BYTES + 1))
        except OSError as error:
            line.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return line


# A reader of our own: at exit, Python waits for the lock of sys.stdin, which a thread may hold.
_STDIN = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
