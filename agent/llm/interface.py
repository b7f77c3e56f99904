"""The provider-neutral types for prompts, replies and models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from agent.errors import Pause
from agent.state.model import Message, Native
from agent.state.options import Connection

Json = dict[str, Any]


class Quote(NamedTuple):
    source: str
    text: str
    whole: bool = False  # it is not to be split into sentences


@dataclass(frozen=True)
class Prompt:
    purpose: Literal["plan", "step", "summary", "chat", "facts"]
    system: str
    messages: Sequence[Message]
    tools: Sequence[Json] = ()  # each with name, description and parameters
    schema: Json | None = None  # of the reply
    schema_calls: bool = False  # call tools through a schema and not natively
    choices: Sequence[Json] = ()  # for that schema: the tools as they may be called at this step
    images: Mapping[str, str] = field(default_factory=dict)  # data URLs, by reference
    max_output: int | None = None
    once: bool = False  # not worth a retry
    on_text: Callable[[str], None] | None = None  # gets the reply as it comes, if it can
    # These repeat parts of the prompt as data, for the mock.
    goal: str = ""
    task: str = ""  # in a chat, the new message
    recalled: Sequence[Quote] = ()  # oldest first
    latest: Sequence[Quote] = ()


@dataclass(frozen=True)
class RawCall:
    name: str
    arguments: str  # JSON, if all went well


@dataclass
class Reply:
    text: str = ""
    calls: list[RawCall] = field(default_factory=list)
    cut_off: bool = False
    filtered: bool = False  # a content filter stopped it, and what there was of it is discarded
    malformed: str = ""  # the server's error, if it could not parse what the model wrote
    secret: str | None = None  # names a secret that was redacted from it
    native: Native | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int = 0  # these two are part of the input
    cache_write_tokens: int = 0
    cost: float | None = None  # in dollars, if the server reports it
    seconds: float = 0  # of the attempt that was answered
    connection: Connection | None = None  # of the model that gave it, which may be a fallback


class ContextOverflowError(Exception):
    def __init__(self, window: int | None) -> None:
        self.window = window


class StalePromptError(Exception):
    """What the prompt was made from has changed, so it is to be made and sent again."""


class ToolsRejectedError(Exception):
    """The server or model has no native tool calls."""


class RefusedError(Pause):
    """The server refused the request. It pauses the run unless a caller knows what to change."""

    def __init__(self, detail: str) -> None:
        super().__init__("model", f"The request was refused ({detail}).")
        self.said = detail


class PromptFilteredError(RefusedError):
    """A content filter refused some text in the request."""


class ReasoningRejectedError(RefusedError):
    """The request has reasoning that was made for another organisation or conversation."""


class ImagesRejectedError(RefusedError):
    """The server says that its model takes no images."""


class Traits(NamedTuple):
    """What a server reports about its model."""

    window: int | None = None  # in tokens
    small: bool = False  # too small to call tools well natively
    was_down: bool = False  # so it is worth asking again
    parameters: float | None = None
    vision: bool | None = None


@runtime_checkable
class LanguageModel(Protocol):
    async def ask(self, prompt: Prompt) -> Reply: ...

    async def traits(self) -> Traits: ...
