"""Where a chat's turns come from. Each reader gives None at the end of input."""

import sys
from collections.abc import Awaitable, Callable, Sequence

from agent import threads
from agent.errors import UsageError
from agent.memory.memory import MOST_CHARACTERS
from agent.state.clean import printable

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
    data = await threads.run(lambda: _STDIN.readline(4 * MOST_CHARACTERS + 8))
    try:
        line = data.decode("utf-8-sig")
        if "\0" in line:
            raise UnicodeError
    except UnicodeError:
        raise UsageError("The input is not UTF-8 text. Save it as UTF-8.") from None
    return line.rstrip("\r\n") if data else None


# A reader of our own: at exit, Python waits for the lock of sys.stdin, which a thread may hold.
_STDIN = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
