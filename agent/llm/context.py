"""How much the model can be shown. Sizes are in characters, at a rate learnt from its replies."""

from dataclasses import dataclass, field

from agent.llm.interface import Ask
from agent.llm.schema_calls import EXAMPLES_SIZE

ASSUMED_WINDOW = 32_000
LARGEST_WINDOW = 100_000  # past this, a step costs much more and gains little
SMALLEST_WINDOW = 1500
TASKS_WATCHED = 100
SPARSEST = 4.5  # characters to a token, in ordinary text
FULL = 0.7  # of the window; the rest is for the reply, and for error in the estimate


def size_of(ask: Ask) -> int:
    tools = sum(len(tool["description"]) + 250 for tool in ask.tools)
    examples = EXAMPLES_SIZE if ask.schema_calls else 0
    return len(ask.system) + tools + examples + sum(message.size for message in ask.messages)


@dataclass
class Context:
    stated: int | None = None  # by the person or the server
    shrunk: int | None = None  # after the server refused a request
    overflows: int = 0  # in a row
    characters_per_token: float = 3.5
    last: dict[str, tuple[int, int]] = field(default_factory=dict)  # a task's size and tokens

    @property
    def window(self) -> int:
        return min(self.stated or ASSUMED_WINDOW, self.shrunk or LARGEST_WINDOW)

    @property
    def room(self) -> int:
        return int(self.window * FULL * self.characters_per_token)

    @property
    def max_output(self) -> int | None:
        """Only a small window needs a cap, which keeps a ramble from filling it."""
        return self.window // 4 if self.stated and self.stated <= 16_384 else None

    def tokens(self, size: int) -> int:
        return int(size / self.characters_per_token)

    def answered(self, size: int, input_tokens: int | None) -> None:
        if input_tokens:
            self.characters_per_token = min(max(size / input_tokens, 1), 4)

    def dropped_past(self, task: str, size: int, input_tokens: int | None) -> int | None:
        """The window, if the request grew and its count did not: Ollama drops messages silently."""
        (last_size, last_tokens), tokens = self.last.pop(task, (0, 0)), input_tokens or 0
        self.last[task] = (size, tokens)
        if len(self.last) > TASKS_WATCHED:
            del self.last[next(iter(self.last))]
        stuck = size > last_size and SMALLEST_WINDOW <= tokens <= last_tokens
        if not (stuck and size > tokens * SPARSEST):
            return None
        self.shrunk = min(last_tokens, self.window)
        return self.shrunk

    def overflowed(self, size: int, window: int | None) -> None:
        self.overflows += 1
        self.shrunk = max(min(window or self.window, self.window, self.tokens(size)), 1)
