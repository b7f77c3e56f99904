"""What the loop asks of any model, in terms that belong to no provider."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from agent.state.model import Message, Native

Json = dict[str, Any]


@dataclass(frozen=True)
class Ask:
    purpose: Literal["plan", "step", "summary"]
    system: str
    messages: Sequence[Message]
    tools: Sequence[Json] = ()  # each with name, description and parameters
    schema: Json | None = None  # of the reply
    schema_calls: bool = False  # call tools through a schema and not natively
    choices: Sequence[Json] = ()  # for that schema: the tools as they may be called at this step
    max_output: int | None = None
    goal: str = ""  # these two are in `system` as well; the mock reads no prose
    task: str = ""


@dataclass(frozen=True)
class RawCall:
    name: str
    arguments: str  # JSON, if all went well


@dataclass
class Reply:
    text: str = ""
    calls: list[RawCall] = field(default_factory=list)
    cut_off: bool = False
    native: Native | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    seconds: float = 0  # of the attempt that was answered


class ContextOverflowError(Exception):
    def __init__(self, window: int | None) -> None:
        self.window = window


class ToolsRejectedError(Exception):
    """The server or model has no native tool calls."""


class Model(Protocol):
    async def ask(self, ask: Ask) -> Reply: ...

    async def window(self) -> int | None:
        """The context size in tokens, if the server will tell."""

    async def close(self) -> None: ...
