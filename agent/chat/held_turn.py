"""Keep a turn with tools open until its caller has the reply.

A caller who is cut off before that gets the same reply at the next try, and no tool runs twice.
"""

from collections.abc import Callable
from typing import Self

from agent import threads
from agent.lock import Lock


class HeldTurn:
    """Leaving the block without an error ends the turn, so await nothing more before returning."""

    def __init__(self) -> None:
        self.lock: Lock | None = None  # a chat without tools has none
        self.discard: Callable[[], None] | None = None  # once there is a reply

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if self.lock and error_type:
            await threads.run_to_end(self.release)
        elif self.lock:
            await threads.run_to_end(self._end, keep_result=True)

    def release(self) -> None:
        """Let the conversation's next message go ahead."""
        if self.lock:
            self.lock.release()

    def _end(self) -> None:
        assert self.lock and self.discard
        try:
            if self.lock.lease.is_locked or self.lock.try_to_take():
                self.discard()
        finally:
            self.release()
