"""The context window. Sizes are in characters, converted to tokens at a measured rate."""

import re
from dataclasses import dataclass, field

from agent.llm.interface import Json, Prompt, Reply
from agent.llm.schema_calls import EXAMPLES_SIZE
from agent.llm.schemas import is_external
from agent.state.model import Message
from agent.state.usage import Usage

ASSUMED_WINDOW = 32_000
LARGEST_WINDOW = 100_000  # past this, a step costs much more and gains little
SMALLEST_WINDOW = 1500
TASKS_TRACKED = 100
MOST_CHARACTERS_PER_TOKEN = 4.5  # in ordinary text
FULL = 0.7  # of the window; the rest is for the reply, and for error in the estimate
_THINKING = re.compile(r".*</think>", re.DOTALL)


def size_of(prompt: Prompt) -> int:
    tools = sum(map(_tool_size, prompt.tools))
    examples = EXAMPLES_SIZE if prompt.schema_calls else 0
    return len(prompt.system) + tools + examples + sum(message.size for message in prompt.messages)


def _tool_size(tool: Json) -> int:
    """Estimate a tool's size. A built-in's schema is too small to measure at each step."""
    return len(tool["description"]) + (len(str(tool["parameters"])) if is_external(tool) else 250)


def _reasoning_size(message: Message) -> int:
    if message.role != "assistant":
        return 0
    inline = _THINKING.match(message.content)
    separate = len(str(message.native.items)) if message.native else 0
    return separate + (inline.end() if inline else 0)


@dataclass
class Context:
    stated: int | None = None  # by the user or the server
    shrunk: int | None = None  # after the server refused a request
    overflows: int = 0  # in a row
    characters_per_token: float = 3.5
    last: dict[int, tuple[int, int]] = field(default_factory=dict)  # a task's size and tokens

    @property
    def window(self) -> int:
        return min(self.stated or ASSUMED_WINDOW, self.shrunk or LARGEST_WINDOW)

    @property
    def room(self) -> int:
        return int(self.window * FULL * self.characters_per_token)

    @property
    def max_output(self) -> int | None:
        """Only a small window needs a cap, which keeps a long reply from filling it."""
        return self.window // 4 if self.stated and self.stated <= 16_384 else None

    def tokens(self, size: int) -> int:
        return int(size / self.characters_per_token)

    def usage(self, steps: int, size: int, reply: Reply) -> Usage:
        """Count a call's tokens, with estimates where the server reports none. It has no cost."""

        def count(reported: int | None, characters: int) -> int:
            return self.tokens(characters) if reported is None or reported < 0 else reported

        written = len(reply.text) + sum(len(call.arguments) for call in reply.calls)
        return Usage(
            steps=steps,
            input_tokens=count(reply.input_tokens, size),
            output_tokens=count(reply.output_tokens, written),
        )

    def answered(self, size: int, input_tokens: int | None) -> None:
        if input_tokens:
            self.characters_per_token = min(max(size / input_tokens, 1), 4)

    def dropped_past(self, prompt: Prompt, size: int, input_tokens: int | None) -> int | None:
        """Return the window if a request grew and its count did not, as when Ollama drops text."""
        if prompt.purpose != "step":
            return None
        # Chat templates omit the reasoning from before the latest user message, which lowers the
        # count. So a request is compared only with one that it extends, with as much omitted.
        reasoning = omitted = 0
        for message in prompt.messages:
            reasoning += _reasoning_size(message)
            omitted = reasoning if message.role == "user" else omitted
        task = hash((prompt.system, prompt.schema_calls, prompt.messages[0].content, omitted))
        size, tokens = size - reasoning, input_tokens or 0
        last_size, last_tokens = self.last.pop(task, (0, 0))
        self.last[task] = (size, tokens)
        if len(self.last) > TASKS_TRACKED:
            del self.last[next(iter(self.last))]
        stuck = size > last_size and SMALLEST_WINDOW <= tokens <= last_tokens
        if not (stuck and size > tokens * MOST_CHARACTERS_PER_TOKEN):
            return None
        self.shrunk = min(last_tokens, self.window)
        return self.shrunk

    def overflowed(self, size: int, window: int | None) -> None:
        self.overflows += 1
        self.shrunk = max(min(window or self.window, self.window, self.tokens(size)), 1)
