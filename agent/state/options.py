"""Every option is declared once, here. Its flag, help, checks, storage and docs follow from it.

To add one, give it a field in `Options` or `UnstoredOptions`, and a keyword in `Agent`.
An action's `--help` reads this module, so it imports no library.
"""

import re
import shlex
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from agent.state.base import CheckedBy, Frozen

Provider = Literal["openai", "first", "ollama", "anthropic", "mock"]
Api = Literal["responses", "chat"]
Wire = Api | Literal["messages"]
ToolCalls = Literal["auto", "native", "schema"]
Executor = Literal["local", "slurm", "pbs", "lsf"]
Price = tuple[float, float]  # dollars for a million tokens in, and out
WIND_UP = timedelta(minutes=5)  # before a deadline, or a tenth of the time if that is less
SHORT_WIND_UP = timedelta(seconds=30)  # at least, unless that is over a quarter of the time
ASSUMED_WINDOW = 32_000  # tokens, of a model that nothing is known about

# The actions. `preview` is --resume with --dry-run.
RUNS = ("goal", "plan", "resume")
RUNS_AND_CHAT = (*RUNS, "chat")
STATUS = ("list", "show", "diff", "follow", "report", "health")
STEERING = ("tell", "untell", "skip", "approve", "deny", "stop")
REVISING = ("preview", "redo", "undo", "fork", "delete", "prune")
OF_A_USER = (*RUNS_AND_CHAT, *STATUS, *STEERING, *REVISING, "memory", "forget")
EVERY_ACTION = (*OF_A_USER, "worker")


class Option(NamedTuple):
    """This declares an option. `declarations` adds the type and default of its field."""

    topic: "Topic"
    metavar: str | None
    help: str | None  # None if it is only a keyword in Python
    actions: tuple[str, ...] = RUNS  # those that take it
    # A path is made absolute. Inside the workspace, a `file` or `pattern` is stored relative to it.
    path: Literal["folder", "file", "pattern"] | None = None
    off: bool = False  # the value `off` clears what the agent remembers
    needs_tools: bool = False  # in Python a chat takes it too, and uses it only if it has tools
    per_turn: bool = False  # a chat's unfinished turn forgets it, so that it can be lifted
    per_provider: bool = False  # an agent forgets it when it is given another provider
    parse: Callable[[str], object] | None = None  # the flag's text, where its type does not say how
    type: Any = None
    default: Any = None

    @property
    def kind(self) -> Any:
        """Return the type of the option's value, without `Annotated` and `| None`."""
        kind = self.type
        while get_origin(kind) is Annotated or type(None) in get_args(kind):
            kind = get_args(kind)[0]
        return kind

    @property
    def is_list(self) -> bool:
        return bool(self.kind == tuple[str, ...])

    @property
    def is_list_or_switch(self) -> bool:
        return bool(self.kind == bool | tuple[str, ...])


class Topic(NamedTuple):
    """A topic is a section of the help. Calling it declares an option there, as a field."""

    title: str
    page: str  # under docs/
    shared: dict[str, Any]  # the traits of its options, unless an option gives its own

    def __call__(
        self, default: object, metavar: str | None = None, help: str | None = None, **traits: Any
    ) -> Any:
        """Declare an option. `traits` are fields of `Option`, or pydantic's, such as `gt`."""
        own = {name: traits.pop(name) for name in Option._fields if name in traits}
        metadata = {"option": Option(self, metavar, help, **self.shared | own), **traits}
        if default == {}:
            return field(default_factory=dict, metadata=metadata)
        return field(default=default, metadata=metadata)


_IN_A_CHAT_TOO: dict[str, Any] = {"actions": RUNS_AND_CHAT}
GENERAL = Topic("general", "cli.md", _IN_A_CHAT_TOO)
PROMPT = Topic("instruct the model", "prompts.md", _IN_A_CHAT_TOO)
MODEL = Topic("choose a model", "providers.md", _IN_A_CHAT_TOO | {"per_provider": True})
TOOLS = Topic("add, remove and permit tools", "tools.md", _IN_A_CHAT_TOO)
SAFETY = Topic("sandbox commands and protect files", "safety.md", {"needs_tools": True})
RESULT = Topic("check the result", "recovery.md", {})
HISTORY = Topic("review and undo file changes", "undo.md", {})
LIMITS = Topic(
    "limit spending, over an agent's whole life or one turn of a chat",
    "unattended.md",
    _IN_A_CHAT_TOO | {"per_turn": True},
)
SCHEDULE = Topic("schedule and get notified", "unattended.md", {})
CAMPAIGN = Topic("run many tasks", "campaigns.md", {})
CLUSTER = Topic("use a cluster and a mirror", "clusters.md", {})
WORKERS = Topic("run many agents with workers", "workers.md", {})
MEMORY = Topic("chat and memory", "memory.md", _IN_A_CHAT_TOO)


def check_address(address: str) -> str:
    parts = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", address, re.ASCII)
    if not (parts and 0 < int(parts[2]) < 65536):
        raise ValueError("it takes HOST:PORT, such as localhost:7233")
    return address


def _check_schedule(every: str) -> str:
    from agent.common.times import check_schedule  # which --help should not wait for

    return check_schedule(every)


def _check_hosts(hosts: bool | tuple[str, ...]) -> bool | tuple[str, ...]:
    from agent.common.hosts import parse_host

    return (
        hosts if isinstance(hosts, bool) else tuple(dict.fromkeys(map(parse_host, hosts))) or False
    )


def _check_zone(time: datetime) -> datetime:
    if time.tzinfo is None:
        raise ValueError("the time has no zone")
    return time


def _check_price(price: Price) -> Price:
    if min(price) < 0:
        raise ValueError("a price cannot be negative")
    return price


class OtherModel(Frozen):
    """An agent uses such a model as a fallback, or to write summaries."""

    name: str
    provider: Provider | None = None
    base_url: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    key_checksum: str | None = None  # if it has a key of its own


class Branch(Frozen):
    """With --worktree, an agent works on this git branch, in a worktree of its own."""

    name: str = ""
    worktree: str = ""
    base: str  # the commit that it started from
    checkout: str  # the top of the person's own
    repository: str  # the git folder that the two share
    subfolder: str  # the workspace, from the top of either
    untracked: tuple[str, ...] = ()  # the checkout's `.env` files, and those that options name
    python_path: tuple[str, ...] = ()  # the folders that editable installs import from

    @property
    def root(self) -> Path:
        return Path(self.worktree, self.subfolder)

    @property
    def origin(self) -> Path:
        return Path(self.checkout, self.subfolder)

    @property
    def shown(self) -> dict[str, str]:
        git = f"git -C {shlex.quote(self.checkout)}"
        review, merge = f"{git} log -p {self.base[:12]}..{self.name}", f"{git} merge {self.name}"
        return {"name": self.name, "worktree": self.worktree, "review": review, "merge": merge}


class Options(Frozen):
    """An agent stores and remembers these options, so none of them is a secret.

    A field with no topic is not given by the user, but derived from what was.
    """

    workspace: str = GENERAL(
        MISSING,
        "DIR",
        "working directory (default: the current one)",
        path="folder",
        actions=(*RUNS_AND_CHAT, "preview", "redo", "undo", "fork"),
    )
    workspace_from_dir: str | None = None  # the way there from --dir, to recognise a copy of both
    plan: str | None = GENERAL(None, path="file", actions=RUNS)  # its flag is an action
    instructions: str | None = PROMPT(None, "FILE", "add this to the system prompt", path="file")
    system: str = PROMPT("", max_length=100_000)
    context_files: bool = PROMPT(True, help="use AGENTS.md and skills", actions=RUNS)
    tools: tuple[str, ...] = TOOLS((), "FILE.py", "add the file's @tool functions", path="file")
    mcp: str | None = TOOLS(None, "FILE.json", "add the tools of its MCP servers", path="file")
    without: tuple[str, ...] = TOOLS((), "TOOL", "disable a tool", needs_tools=True)
    builtins: tuple[str, ...] | None = TOOLS(None)  # None is all of them
    deps: bool = False  # the tools were given an object, which cannot be stored
    functions: bool = False  # it was given tools as functions, which cannot be stored either
    output_schema: dict[str, Any] | None = None
    semantic: bool = MEMORY(False, help="rerank memory search results")
    allow: tuple[str, ...] = TOOLS(
        (), "PATTERN", "auto-approve simple commands like 'python *'", needs_tools=True
    )
    yes: bool = TOOLS(
        False,
        help="auto-approve commands, and skip confirmations",
        needs_tools=True,
        actions=(*RUNS_AND_CHAT, "undo", "delete", "prune", "forget"),
    )
    only_approved: bool = False  # a chat's turn is ending, and starts no other call
    check: str | None = RESULT(None, "CMD", "the goal is reached when this exits 0", min_length=1)
    repairs: int = RESULT(3, "N", "repairs of failed tasks per goal", ge=0)
    review: int | None = RESULT(None, "N", "most reviews per goal (default: 3 for a --goal)", ge=0)
    sandbox: bool | None = SAFETY(  # a new agent has None, which leaves it to `default_sandbox`
        False, help="confine every command (default: a model's, and checks)"
    )
    default_sandbox: Literal["on", "off", "unavailable"] = "off"  # as the latest run found it
    network: Annotated[bool | tuple[str, ...], CheckedBy(_check_hosts)] = SAFETY(
        False, "HOST", "hosts to allow: name, *.name or address:port; with none, all", off=True
    )
    writable: tuple[str, ...] = SAFETY(
        (), "DIR", "let the sandbox write here too", path="folder", off=True
    )
    protect: tuple[str, ...] = SAFETY(
        (), "GLOB", "files that the agent may not change", path="pattern", off=True
    )
    hide: tuple[str, ...] = SAFETY(
        (), "GLOB", "files that the model may not read", path="pattern", off=True
    )
    hidden_targets: tuple[str, ...] = ()  # what `hide` covers under other names, as behind a link
    edit: tuple[str, ...] = SAFETY(
        (), "GLOB", "files that the work should change", path="pattern", off=True
    )
    worktree: bool = HISTORY(False, help="work and commit on a new git branch, stayer/ID")
    branch: Branch | None = None
    history: bool = HISTORY(True, help="record files for --diff and --undo")
    history_file_mb: float = HISTORY(50, "MB", "largest file recorded", gt=0)
    history_files: int = HISTORY(30_000, "N", "most files recorded", gt=0)
    history_mb: float = HISTORY(500, "MB", "total history size", gt=0)
    keep: int = GENERAL(5, "N", "checkpoint backups to keep", gt=0, actions=RUNS)
    model: str | None = MODEL(None, "NAME", "the model's name", min_length=1)
    base_url: str | None = None
    key_checksum: str | None = None  # of a `Model`'s key, so that no other is taken for it
    model_settings: dict[str, Any] = MODEL({}, "JSON", 'for each request, as {"temperature": 0}')
    fallback_models: tuple[OtherModel, ...] = ()
    summary_model: OtherModel | None = MODEL(None, "NAME", "writes summaries and facts", off=True)
    api: Api | None = MODEL(None, help="OpenAI API format")
    tool_calls: ToolCalls = MODEL("auto", help="how the model calls tools")
    context_tokens: int | None = MODEL(None, "N", "context window, if it is not detected", ge=1000)
    mock: bool | None = None  # whether it was asked for; format 2 did not say
    mock_delay: float = MODEL(0.5, "SECONDS", "delay per mock reply", ge=0, per_provider=False)
    max_steps: int | None = LIMITS(None, "N", "pause after this many model calls", gt=0)
    max_tokens: int | None = LIMITS(None, "N", "pause after this many tokens", gt=0)
    max_cost: float | None = LIMITS(None, "USD", "pause after spending this much", gt=0)
    max_jobs: int | None = LIMITS(
        None, "N", "pause after this many commands", gt=0, needs_tools=True
    )
    parallel: int = CAMPAIGN(1, "N", "tasks to run at once", ge=1, le=1000)
    executor: Executor = CLUSTER(
        "local", help="where commands run", needs_tools=True, actions=RUNS_AND_CHAT
    )
    mirror: str | None = CLUSTER(
        None,
        "URL",
        "keep a copy in s3://, gs://, az:// or a folder",
        off=True,
        actions=(*RUNS, "worker", "list", "show", *STEERING),
    )
    mirror_files: bool = CLUSTER(False, help="mirror the workspace too")
    temporal: Annotated[str, CheckedBy(check_address)] | None = WORKERS(
        None,
        "HOST:PORT",
        "schedule across machines with Temporal",
        off=True,
        actions=(*RUNS, "worker", "show", *STEERING),
    )
    temporal_queue: str | None = None
    price: Annotated[Price, CheckedBy(_check_price)] | None = LIMITS(
        None,
        "IN,OUT",
        "dollars per million tokens, where they are not known",
        per_provider=True,
        per_turn=False,
    )
    api_key_command: str | None = MODEL(
        None, "CMD", "prints an API key; rerun when one is rejected", min_length=1
    )
    every: Annotated[str, CheckedBy(_check_schedule)] | None = SCHEDULE(
        None, "SCHEDULE", "repeat: 6h, or a cron expression", off=True
    )
    until: Annotated[datetime, CheckedBy(_check_zone)] | None = SCHEDULE(
        None, "WHEN", "stop by then, with an account: 07:00, 8h, or a date and time", off=True
    )
    until_given_at: Annotated[datetime, CheckedBy(_check_zone)] | None = None
    notify: bool = False  # the URL is a secret

    @property
    def root(self) -> Path:
        return Path(self.workspace)

    @property
    def wind_up_at(self) -> datetime | None:
        """Return when work stops, so that there is time for an account before the deadline."""
        if self.until is None:
            return None
        span = self.until - (self.until_given_at or self.until)
        return self.until - min(WIND_UP, max(span / 10, min(span / 4, SHORT_WIND_UP)))

    @property
    def hosts(self) -> tuple[str, ...]:
        return () if isinstance(self.network, bool) else self.network

    @property
    def origin(self) -> Path:
        """Return the person's own folder, which is the workspace unless there is a worktree."""
        return self.branch.origin if self.branch else self.root

    @property
    def can_commit(self) -> bool:
        return any(folder.endswith("/.git") for folder in self.writable)

    @property
    def has_sandbox(self) -> bool:
        return self.sandbox or self.default_sandbox == "on"

    @property
    def approves_commands(self) -> bool:
        """Return whether --yes covers commands outside the sandbox, which see hidden files."""
        return self.yes and not self.hide

    @property
    def moves_between_machines(self) -> bool:
        """Return whether any machine may run the agent, so that only its mirror is current."""
        return bool(self.temporal and self.mirror)

    def offers(self, *builtins: str) -> bool:
        """Return whether `builtins` allows any of these tools."""
        return any(self.builtins is None or name in self.builtins for name in builtins)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)  # it holds secrets
class UnstoredOptions:
    """These options are not stored as they were given, since they hold for one call."""

    id: str | None = GENERAL(
        None,
        "NAME",
        "the agent's name; a run continues it if it exists",
        actions=("goal", "plan", "chat", "fork"),
    )
    dir: Path | None = GENERAL(
        None, "DIR", "checkpoints (default: STAYER_DIR, or ./checkpoints)", actions=EVERY_ACTION
    )
    user: str | None = GENERAL(
        None, "NAME", "whose agent or chat it is (default: the login name)", actions=OF_A_USER
    )
    trust: bool = GENERAL(
        False, help="trust the lines that the workspace's .env has now", actions=EVERY_ACTION
    )
    provider: Provider | None = MODEL(None, help="who serves it (default: the first configured)")
    fallback_model: object = MODEL(None, "NAME", "takes over in an outage", off=True)
    deps: object = TOOLS(None, needs_tools=True)
    output_type: object = RESULT(None)
    output_schema: object = RESULT(None, "FILE.json", "the JSON Schema that the result must fit")
    accept_changes: bool = RESULT(
        False, help="accept unverified work or protected changes", needs_tools=True
    )
    ask_ahead: bool = GENERAL(False)
    no_wait: bool = SCHEDULE(
        False, help="do what is ready, then exit 75", actions=(*RUNS, "worker")
    )
    notify: str | None = SCHEDULE(
        None,
        "URL",
        "report pauses, failures and completion through Apprise",
        actions=(*RUNS, "worker", "health"),
    )


def declarations(cls: Any) -> dict[str, Option]:
    """Return the options that the fields of a dataclass declare, by name."""
    return {
        one.name: one.metadata["option"]._replace(type=one.type, default=one.default)
        for one in fields(cls)
        if "option" in one.metadata
    }


STORED = declarations(Options)
NOT_STORED = declarations(UnstoredOptions)


class Connection(Frozen):
    """A connection names the model that the flags and settings have selected, and its server."""

    provider: Provider | Literal["scripted"]
    model: str
    base_url: str = ""
    api: Wire = "chat"
    keyed: bool = False
    price: Price | None = None
    cache_price: Price | None = None  # of input that is read from the cache, and written to it
    reports_cost: bool = False  # each reply is expected to give its cost
    window: int | None = None  # in tokens, as the price table has it

    @property
    def origin(self) -> str:
        return f"{self.model} at {self.base_url} ({self.api})"


class Quirks(Frozen):
    """Quirks are what an agent has learnt about its model. Another model starts with none."""

    answered: bool = False
    schema_calls: bool = False
    small: bool = False  # in parameters, so it gets the short prompt
    vision: bool | None = None  # None until the server has said, or shown, whether it has
    charged: bool = False  # a reply has reported a cost above zero
    reported_window: int | None = field(default=None, metadata={"gt": 0})  # by the server
    # Past the window, the server refuses a request, or drops messages.
    window: int | None = field(default=None, metadata={"gt": 0})
    window_stated: str = ""  # what --context-tokens or the server said when that was learnt
    # Nothing reads this. Format 2 stores it, so its checkpoints and events need the field.
    reasoning_after: int | None = field(default=None, metadata={"ge": 0})
    # From a long Retry-After, and the first of those since the last reply.
    not_before: Annotated[datetime, CheckedBy(_check_zone)] | None = None
    failing_since: Annotated[datetime, CheckedBy(_check_zone)] | None = None
