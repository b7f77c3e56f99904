"""The requests for one turn. Each opens with the memory, less what a content filter refuses."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from agent.chat.filtering import refused_among
from agent.chat.model import ChatModel
from agent.chat.text_stream import TextStream
from agent.errors import Pause
from agent.llm.context import Context, size_of
from agent.llm.interface import ContextOverflowError, Prompt, PromptFilteredError, Reply, Traits
from agent.memory.history import Turn
from agent.prompt.chat import Recalled, ask_for_reply, with_opening
from agent.state.clean import one_line

MOST_OVERFLOWS = 4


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
        for _ in range(MOST_OVERFLOWS):
            prompt = self._opening(context.room)
            try:
                return (await self.ask(prompt)).text
            except ContextOverflowError as overflow:
                context.overflowed(size_of(prompt), overflow.window)
        raise Pause("model", "The message does not fit the model's context.")

    def opening(self, window: int) -> Prompt:
        """It leaves half for tools and steps, and stays the same bytes while the window does."""
        return self._opening(Context(window).room // 2)

    async def ask(self, prompt: Prompt) -> Reply:
        if prompt.purpose == "summary":
            return await self.model.ask(prompt)
        on_text = self.stream.add if self.stream else None
        while True:
            if self.stream:
                self.stream.begin()
            try:
                reply = await self.model.ask(replace(prompt, on_text=on_text))
                break
            except PromptFilteredError as error:
                before = self._opening(self.room)
                await self._leave_out_refused(error)
                prompt = with_opening(prompt, before, self._opening(self.room))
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

    async def close(self) -> None:
        """The model stays open for the next turn."""

    def _opening(self, room: int, known: Recalled | None = None) -> Prompt:
        if len(self.turn.text) > room // 2 and room != self.room:
            self.announce("The model sees only the start of that message; all of it is saved.")
        self.room = room
        return ask_for_reply(self.turn, known or self.known, self.instructions, room)

    async def _leave_out_refused(self, error: PromptFilteredError) -> None:
        """Such text stays in the memory, and out of this and later prompts."""
        if not self.known.texts or await self._is_refused(()):
            await self.withhold([self.turn.text])
            raise Pause(
                "model",
                f"A content filter refused that message ({error.said}). It is saved, and "
                "left out of later prompts to this provider.",
            ) from None
        self.announce("A content filter refused something remembered; finding out what.")
        refused = await refused_among(self.known.texts, self._is_refused)
        await self.withhold(refused)
        for text in refused:
            self.announce(
                f"Still saved, but left out of prompts to this provider: {one_line(text, 200)}"
            )
        if not refused:
            self.announce(
                "No single part is refused, so this reply is made without the memory. "
                "--memory shows it, and --forget TEXT removes a part."
            )
        self.known = self.known.without(refused or self.known.texts)

    async def _is_refused(self, texts: Sequence[str]) -> bool:
        try:
            await self.model.ask(self._opening(self.room, self.known.only(texts.__contains__)))
        except PromptFilteredError:
            return True
        return False
