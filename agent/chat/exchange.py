"""The requests for one turn. Each opens with the memory, unless a content filter refuses that."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from agent.chat.model import ChatModel
from agent.chat.text_stream import TextStream
from agent.errors import Pause
from agent.llm.context import Context, size_of
from agent.llm.interface import (
    ContextOverflowError,
    Prompt,
    PromptFilteredError,
    Reply,
    StalePromptError,
    Traits,
)
from agent.memory.briefing import WITHOUT_MEMORY
from agent.memory.history import Turn
from agent.prompt.chat import Recalled, ask_for_reply

MOST_TRIES = 5


@dataclass
class Exchange:
    """With tools, it is the model of the turn's run. Without, `reply` is the whole turn."""

    model: ChatModel
    turn: Turn
    known: Recalled
    instructions: str
    stream: TextStream | None
    withhold: Callable[[Sequence[str]], Awaitable[None]]
    announce: Callable[[str], None]
    room: int = 0  # for the opening

    async def reply(self) -> str:
        context = self.model.context
        for _ in range(MOST_TRIES):
            prompt = self._opening(context.room)
            try:
                return (await self.ask(prompt)).text
            except ContextOverflowError as overflow:
                context.overflowed(size_of(prompt), overflow.window)
            except StalePromptError:
                continue
        raise Pause("model", "The message does not fit the model's context.")

    def opening(self, window: int) -> Prompt:
        """Fill half of the window, with the same bytes each time. Tools and steps get the rest."""
        return self._opening(Context(window).room // 2)

    async def ask(self, prompt: Prompt) -> Reply:
        if prompt.purpose == "summary":
            return await self.model.ask(prompt)
        if self.stream:
            self.stream.begin()
            prompt = replace(prompt, on_text=self.stream.add)
        try:
            reply = await self.model.ask(prompt)
        except PromptFilteredError as error:
            raise await self._after_refusal(error) from None
        if reply.filtered:
            await self.withhold([self.turn.text])  # or the model would answer it with the next turn
            raise Pause(
                "model",
                "A content filter stopped the model's reply. Your turn is saved, and left out of "
                "later prompts to this provider.",
            )
        if reply.cut_off and not reply.calls:
            self.announce("The reply was cut off at the model's length limit.")
        if self.stream:
            self.stream.complete(reply.text)
        return reply

    async def traits(self) -> Traits:
        return self.model.traits

    def _opening(self, room: int) -> Prompt:
        if len(self.turn.text) > room // 2 and room != self.room:
            self.announce("The model sees only the start of that message; all of it is saved.")
        self.room = room
        return ask_for_reply(self.turn, self.known, self.instructions, room)

    async def _after_refusal(self, error: PromptFilteredError) -> Exception:
        """Leave the memory out. If the turn is refused even so, keep it out of later prompts."""
        if (without_memory := self.known.only(lambda _: False)) != self.known:
            self.known = without_memory
            self.announce(WITHOUT_MEMORY)
            return StalePromptError()
        await self.withhold([self.turn.text])
        return Pause(
            "model",
            f"A content filter refused that message ({error.said}). It is saved, and "
            "left out of later prompts to this provider.",
        )
