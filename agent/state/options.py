"""What an agent remembers of how it was asked to run. No secret is among it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from agent.state.base import Frozen
from agent.state.resources import Executor
from agent.state.schedule import check_schedule

Provider = Literal["openai", "first", "ollama", "anthropic", "mock"]
Api = Literal["responses", "chat"]
Wire = Api | Literal["messages"]
Dollars = Annotated[
    tuple[NonNegativeFloat, NonNegativeFloat],
    BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given),
]
Price = tuple[float, float]  # dollars for a million tokens in, and out


def check_address(address: str) -> str:
    parts = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", address, re.ASCII)
    if not (parts and 0 < int(parts[2]) < 65536):
        raise ValueError("it takes HOST:PORT, such as localhost:7233")
    return address


@dataclass(frozen=True, kw_only=True, slots=True)
class OtherModel(Frozen):
    """A fallback, or the model for summaries."""

    name: str
    provider: Provider | None = None
    base_url: str | None = None
    settings: dict[str, JsonValue] = field(default_factory=dict)
    key_checksum: str | None = None  # if it has a key of its own


@dataclass(frozen=True, kw_only=True, slots=True)
class Options(Frozen):
    """The flags. A file inside the workspace is named relative to it, so that both can move."""

    workspace: str
    workspace_from_dir: str | None = None  # the way there from --dir, to recognise a copy of both
    plan: str | None = None
    instructions: str | None = None
    system: Annotated[str, Field(max_length=100_000)] = ""
    context_files: bool = True
    tools: tuple[str, ...] = ()
    mcp: str | None = None
    without: tuple[str, ...] = ()
    builtins: tuple[str, ...] | None = None  # None is all of them
    deps: bool = False  # the tools were given an object, which cannot be stored
    functions: bool = False  # it was given tools as functions, which cannot be stored either
    output_schema: dict[str, JsonValue] | None = None
    semantic: bool = False
    allow: tuple[str, ...] = ()
    yes: bool = False
    only_approved: bool = False  # a chat's turn is ending, and starts no other call
    check: Annotated[str | None, Field(min_length=1)] = None
    repairs: NonNegativeInt = 3
    review: NonNegativeInt | None = None  # None leaves it to `most_reviews`
    sandbox: bool | None = False  # a new agent has None, which leaves it to `default_sandbox`
    default_sandbox: Literal["on", "off", "unavailable"] = "off"  # as the latest run found it
    network: bool = False
    writable: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()
    edit: tuple[str, ...] = ()
    history: bool = True
    history_file_mb: PositiveFloat = 50
    history_files: PositiveInt = 30_000
    history_mb: PositiveFloat = 500
    keep: PositiveInt = 5
    model: Annotated[str | None, Field(min_length=1)] = None
    base_url: str | None = None
    key_checksum: str | None = None  # of a `Model`'s key, so that no other is taken for it
    model_settings: dict[str, JsonValue] = field(default_factory=dict)
    fallback_models: tuple[OtherModel, ...] = ()
    summary_model: OtherModel | None = None
    api: Api | None = None
    tool_calls: Literal["auto", "native", "schema"] = "auto"
    context_tokens: Annotated[int | None, Field(ge=1000)] = None
    mock: bool | None = None  # whether it was asked for; format 2 did not say
    mock_delay: NonNegativeFloat = 0.5
    max_steps: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_cost: PositiveFloat | None = None
    max_jobs: PositiveInt | None = None
    parallel: Annotated[int, Field(ge=1, le=1000)] = 1
    executor: Executor = "local"
    mirror: str | None = None
    mirror_files: bool = False
    temporal: Annotated[str, AfterValidator(check_address)] | None = None
    temporal_queue: str | None = None
    price: Dollars | None = None
    api_key_command: Annotated[str | None, Field(min_length=1)] = None
    every: Annotated[str, AfterValidator(check_schedule)] | None = None
    notify: bool = False  # the URL is a secret

    @property
    def root(self) -> Path:
        return Path(self.workspace)

    @property
    def has_sandbox(self) -> bool:
        return self.sandbox or self.default_sandbox == "on"

    @property
    def moves_between_machines(self) -> bool:
        """Then the mirror is current, and a local copy may be old."""
        return bool(self.temporal and self.mirror)

    def offers(self, *builtins: str) -> bool:
        """Whether `builtins` allows any of these tools."""
        return any(self.builtins is None or name in self.builtins for name in builtins)


@dataclass(frozen=True, kw_only=True, slots=True)
class Connection(Frozen):
    """The model that the flags and settings select."""

    provider: Provider | Literal["scripted"]
    model: str
    base_url: str = ""
    api: Wire = "chat"
    keyed: bool = False
    price: Price | None = None
    cache_price: Price | None = None  # of input that is read from the cache, and written to it
    reports_cost: bool = False  # each reply is expected to give its cost

    @property
    def origin(self) -> str:
        return f"{self.model} at {self.base_url} ({self.api})"


@dataclass(frozen=True, kw_only=True, slots=True)
class Quirks(Frozen):
    """What the run has learnt of that model. It is forgotten when the model changes."""

    answered: bool = False
    schema_calls: bool = False
    small: bool = False  # in parameters, so it gets the short prompt
    vision: bool | None = None  # None until the server has said, or shown, whether it has
    charged: bool = False  # a reply has reported a cost above zero
    window: PositiveInt | None = None  # past which the server refuses a request, or drops messages
    window_stated: str = ""  # what --context-tokens or the server said when that was learnt
    reasoning_after: NonNegativeInt | None = None  # reasoning up to this call number is refused
    not_before: AwareDatetime | None = None  # from a long Retry-After
    failing_since: AwareDatetime | None = None  # the first such since the last reply
