"""One turn of a chat, with the update of the memory after it, in each of its three forms."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from agent import threads

if TYPE_CHECKING:
    from agent.api.chat_turn import ChatTurn
    from agent.api.conversation import Conversation

READER_SECONDS = 5  # for which a finished stream that is not read keeps the next turn waiting

Opening = Callable[[], Awaitable["Conversation"]]


async def whole(opening: Opening, text: str | None, timeout: float | None) -> str:
    conversation = await opening()
    async with conversation._turn(None) as turn:
        return await threads.cancelled_once(_answer(conversation, turn, text, timeout))


async def _answer(
    conversation: "Conversation", turn: "ChatTurn", text: str | None, timeout: float | None
) -> str:
    async with conversation:  # it is closed first, since nothing may be awaited after the turn
        return await turn.answer(text, timeout, update_memory=True)


def blocking(turn: Callable[[], Awaitable[str]]) -> str:
    """KeyboardInterrupt cancels the turn, and is raised again once that is saved."""
    started: Future[asyncio.Future[str]] = Future()

    async def run() -> str:
        started.set_result(task := asyncio.ensure_future(turn()))
        return await task

    def cancel() -> None:
        with suppress(RuntimeError):  # its loop has ended
            (task := started.result()).get_loop().call_soon_threadsafe(task.cancel)

    return threads.run_loop(run, cancel)


async def in_pieces(
    opening: Opening, text: str | None, timeout: float | None
) -> AsyncGenerator[str, None]:
    """Closing it cancels the turn, which ends only once the last piece has been taken."""
    conversation, pieces = await opening(), asyncio.Queue[str | None]()

    async def release_if_unread() -> None:
        await asyncio.wait([answering])
        await asyncio.sleep(READER_SECONDS)
        await turn.release()

    async with conversation._turn(pieces.put_nowait) as turn:
        answering = asyncio.create_task(_answer(conversation, turn, text, timeout))
        answering.add_done_callback(lambda _: pieces.put_nowait(None))
        releasing = asyncio.create_task(release_if_unread())
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            answering.result()
        finally:
            answering.cancel()
            releasing.cancel()
            await threads.uncancelled(asyncio.gather(answering, releasing, return_exceptions=True))
