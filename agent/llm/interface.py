"""Define the types for prompts, replies, models and their errors, for every provider."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from pydantic import BaseModel

from agent.common.errors import Pause
from agent.common.fs import Disk
from agent.common.threads import Clock
from agent.state.model import Message, Native
from agent.state.options import Connection

if TYPE_CHECKING:
    from agent.llm.retries import SharedBackoffs

Json = dict[str, Any]
# What some servers require of a request, and others would refuse. A refusal teaches it.
Requirement = Literal["no schema", "reply after a result", "signatures", "reasoning"]


class Quote(NamedTuple):
    source: str
    text: str
    whole: bool = False  # it is not to be split into sentences


@dataclass(frozen=True)
class Prompt:
    purpose: Literal["plan", "step", "summary", "account", "chat", "facts"]
    system: str
    messages: Sequence[Message]
    tools: Sequence[Json] = ()  # each with name, description and parameters
    schema: Json | None = None  # of the reply
    schema_calls: bool = False  # call tools through a schema and not natively
    choices: Sequence[Json] = ()  # for that schema: the tools as they may be called at this step
    images: Mapping[str, str] = field(default_factory=dict)  # data URLs, by reference
    max_output: int | None = None
    required: Collection[Requirement] = ()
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
    tier: dict[str, str] = field(default_factory=dict)  # as {"service_tier": "flex"}, if unusual
    seconds: float = 0  # of the attempt that was answered
    connection: Connection | None = None  # of the model that gave it, which may be a fallback


def without_thinking(text: str, *, is_whole: bool = True) -> str:
    """Remove the reasoning that a server has left before a reply, which may not have begun yet."""
    while "<think>".startswith(text.lstrip()[:7]):
        if "</think>" not in text:
            return text if is_whole else ""
        text = text.partition("</think>")[2].lstrip()
    # Some chat templates put the opening tag into the prompt, so a reply has only the closing one.
    thinking, _, answer = text.partition("</think>")
    is_quoted = "<think>" in thinking or thinking.count("`") % 2
    return answer.lstrip() if answer.startswith("\n") and not is_quoted else text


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
    """Holds what a server reports about its model."""

    window: int | None = None  # in tokens
    small: bool = False  # too small to call tools well natively
    was_down: bool = False  # so it is worth asking again
    parameters: float | None = None
    vision: bool | None = None


@runtime_checkable
class LanguageModel(Protocol):
    async def ask(self, prompt: Prompt) -> Reply: ...

    async def traits(self) -> Traits: ...


@dataclass(frozen=True)
class Backends:
    """Holds the disk, the clock and the model, so that tests can replace them."""

    disk: Disk = field(default_factory=Disk)
    clock: Clock = field(default_factory=Clock)
    model: LanguageModel | None = None  # in place of the provider's
    backoffs: "SharedBackoffs | None" = None  # a worker's


class _Cache(BaseModel):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class ReportedUsage(BaseModel):
    """Holds the `usage` of a reply, in the Chat Completions or the Responses format."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cache | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Cache | None = None
    total_tokens: object = None
    cost_in_usd_ticks: float | None = None  # xAI's, at 1e10 to the dollar
    # OpenRouter's fields. Other servers use the same names for values of other types.
    cost: object = None
    cost_details: object = None
    is_byok: object = None

    def as_reply(self) -> Reply:
        """Return a reply that has these counts and no content yet."""
        cache = self.prompt_tokens_details or _Cache()
        counts = self.prompt_tokens, self.completion_tokens
        # Some gateways send both formats' names, with zeros under those that they do not use.
        if not any(counts) and (self.input_tokens, self.output_tokens) != (None, None):
            cache = self.input_tokens_details or _Cache()
            counts = self.input_tokens, self.output_tokens
        if counts[0] and counts[1] is not None and isinstance(total := self.total_tokens, int):
            counts = counts[0], max(counts[1], total - counts[0])  # xAI has reasoning only there
        return Reply(
            input_tokens=counts[0],
            output_tokens=counts[1],
            cache_read_tokens=max(cache.cached_tokens or 0, 0),
            cache_write_tokens=max(cache.cache_write_tokens or 0, 0),
            cost=self._total_cost(),
        )

    def _total_cost(self) -> float | None:
        cost = _dollars(self.cost_in_usd_ticks / 1e10 if self.cost_in_usd_ticks else self.cost)
        if cost is not None and self.is_byok and isinstance(self.cost_details, dict):
            # With the user's own upstream key, `cost` is only OpenRouter's fee.
            cost += _dollars(self.cost_details.get("upstream_inference_cost")) or 0
        return cost


def _dollars(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e9 else None
