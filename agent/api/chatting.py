"""One turn of a chat, with the update of the memory after it, in each of its three forms."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from agent import threads
from agent.chat.held_turn import HeldTurn

if TYPE_CHECKING:
    from agent.api.conversation import Conversation

READER_SECONDS = 5  # for which a finished stream that is not read keeps the next turn waiting

OnText = Callable[[str], None]
Opening = Callable[[], Awaitable["Conversation"]]


async def whole(opening: Opening, text: str | None, timeout: float | None) -> str:
    async with HeldTurn() as held:
        return await threads.cancelled_once(_answer(opening, text, None, timeout, held))


async def _answer(
    opening: Opening,
    text: str | None,
    on_text: OnText | None,
    timeout: float | None,
    held: HeldTurn,
) -> str:
    async with await opening() as conversation:
        return await conversation._answer(text, on_text, timeout, held, update_memory=True)


def blocking(turn: Callable[[], Coroutine[Any, Any, str]]) -> str:
    """KeyboardInterrupt cancels the turn, and is raised again once that is saved."""
    started: Future[asyncio.Task[str]] = Future()

    async def run() -> str:
        started.set_result(task := asyncio.create_task(turn()))
        return await task

    result = threads.start_loop(run)
    try:
        return result.result()
    except KeyboardInterrupt:
        with suppress(RuntimeError):  # its loop has ended
            (task := started.result()).get_loop().call_soon_threadsafe(task.cancel)
        wait([result])
        raise


async def in_pieces(
    opening: Opening, text: str | None, timeout: float | None
) -> AsyncGenerator[str, None]:
    """Closing it cancels the turn, which ends only once the last piece has been taken."""
    pieces: asyncio.Queue[str | None] = asyncio.Queue()

    async def release_if_unread() -> None:
        await asyncio.wait([turn])
        await asyncio.sleep(READER_SECONDS)
        await threads.run_to_end(held.release)

    async with HeldTurn() as held:
        turn = asyncio.create_task(_answer(opening, text, pieces.put_nowait, timeout, held))
        turn.add_done_callback(lambda _: pieces.put_nowait(None))
        releasing = asyncio.create_task(release_if_unread())
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            turn.result()
        finally:
            turn.cancel()
            releasing.cancel()
            await threads.uncancelled(asyncio.gather(turn, releasing, return_exceptions=True))
