"""`AgentState` and its parts are all that is stored of an agent, apart from its journal."""

from dataclasses import field, replace
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AwareDatetime, Field, JsonValue, NonNegativeFloat, NonNegativeInt

from agent.common.errors import Pause
from agent.common.text import one_line, some_of
from agent.state.attempt import Background, CycleAnswer, Evidence, Recovery
from agent.state.base import Frozen
from agent.state.options import Connection, Options, Price, Quirks
from agent.state.task import StoredTask, Tasks, flattened

AGENTS_FILE = "AGENTS.md"
AGENTS_PATH = "stayer:AGENTS.md"  # read_file serves `ContextFiles.instructions` under this name
SKILLS_FOLDERS = (".agents/skills", ".claude/skills")
SKILL_FILE = "SKILL.md"
PACK = r"\d{8,}-[0-9a-f]{8}\.pack"
PackName = Annotated[str, Field(pattern=f"^{PACK}$")]
ENDING_TOOLS = ("mark_task_complete", "mark_task_failed")  # each ends its task
LIMITED = ("deadline", "budget")  # the reasons for a pause that comes with an account
RequestKind = Literal["call", "command", "own_command", "rerun", "unrecorded", "question"]
IMAGE_SIZE = 7000  # the characters of text that cost as much as an image at its largest


class Usage(Frozen):
    steps: NonNegativeInt = 0
    input_tokens: NonNegativeInt = 0
    output_tokens: NonNegativeInt = 0
    cost: NonNegativeFloat = 0  # in dollars, of the calls whose price was known

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def at(self, price: Price) -> "Usage":
        return replace(
            self, cost=(self.input_tokens * price[0] + self.output_tokens * price[1]) / 1e6
        )

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            steps=self.steps + other.steps,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=self.cost + other.cost,
        )


class Skill(Frozen):
    name: str
    description: str
    path: str


class ContextFiles(Frozen):
    """These are the workspace's own instructions and skills for the model."""

    instructions: str = ""  # the text of each AGENTS.md, from the repository's top to the workspace
    sources: tuple[str, ...] = ()  # the paths of those, from the workspace
    nested: tuple[str, ...] = ()  # the paths of those below it, which the model reads itself
    skills: tuple[Skill, ...] = ()


class Undoing(Frozen):
    before: str | None  # the task that --at named
    number: NonNegativeInt  # of the snapshot to go back to
    task_ids: tuple[str, ...]  # to reset
    saved_as: NonNegativeInt | None = None  # its folder in undone/; format 2 used `number`
    branches: tuple[str, ...] | None = None  # git's, as they were then


class FileHistory(Frozen):
    """The state records where the file history stands. Its contents are in packs."""

    head: PackName | None = None  # the newest pack, which names the one before it
    number: NonNegativeInt = 0  # of the newest snapshot
    # What has changed since then is the work of these tasks; or, of a path that a file tool has
    # written, which is percent-encoded here, of those.
    active: tuple[str, ...] = ()
    written: dict[str, tuple[str, ...]] = field(default_factory=dict)
    until: float | None = None  # after which those did nothing, if their run was cut off
    left_running: tuple[str, ...] = ()  # tasks with processes that outlived their commands
    unrecorded_turns: NonNegativeInt = 0  # the tasks that started before it was kept
    undoing: Undoing | None = None  # until an undo has finished

    @property
    def warning(self) -> str:
        if not self.left_running:
            return ""
        return (
            f"These tasks left processes running: {some_of(self.left_running)}. What those have "
            "changed since is not in the file history, and --undo does not end them."
        )


class ScriptChange(Frozen):
    path: str
    check: str  # that runs it
    task_id: str | None  # that was at work when the change was first seen
    by_model: bool = True  # or else only the person's own commands were at work
    was: str | None = None  # its digest before

    @property
    def warning(self) -> str:
        when = f"during task {self.task_id}" if self.task_id else "while the agent was at work"
        advice = "" if self.path.startswith("/") else f" --protect {self.path} prevents that."
        return (
            f"{self.path} was changed {when}, and the check `{one_line(self.check, 80)}` depends "
            f"on it. See that the check still tests what you want.{advice}"
        )


class Watched(Frozen):
    """These are the files that checks depend on, and what the agent has done to them.

    Digests are by path. That of a file that is gone is empty, or left out.
    """

    patterns: tuple[str, ...] = ()  # of --protect
    protected: dict[str, str] = field(default_factory=dict)
    follows_links: bool = False  # `protected` covers linked subfolders, as format 2's did not
    changed: dict[str, str] = field(default_factory=dict)  # those of them that differ now
    changed_files: str = ""  # their names; in `changed`, one digest may cover a folder
    scripts: dict[str, str] = field(default_factory=dict)  # unprotected ones, as last seen
    script_changes: tuple[ScriptChange, ...] = ()
    unseen: bool = False  # a task was reset before its last command's work was looked at

    @property
    def warnings(self) -> list[str]:
        return [one.warning for one in self.script_changes]

    def is_a_script_restored_in(self, now: "Watched") -> bool:
        """Return whether the person has put back a check's script that the agent had changed."""
        paths = (one.path for one in self.script_changes if one not in now.script_changes)
        return any(now.scripts.get(path) not in (None, self.scripts.get(path)) for path in paths)

    @property
    def pause(self) -> Pause | None:
        if not self.changed:
            return None
        return Pause(
            "protected",
            f"Protected, and changed while the agent was at work: "
            f"{self.changed_files or some_of(self.changed)}. No check counts until you put that "
            "right, by hand or with --undo, or resume with --accept-changes.",
        )


class Identity(Frozen):
    id: str
    user: str
    created_at: AwareDatetime
    nonce: str  # keeps idempotency keys apart when two agents have one id


class Call(Frozen):
    id: str
    name: str
    arguments: dict[str, JsonValue]
    fault: str | None = None  # why the arguments cannot be used
    stored: str | None = None  # the file with the whole arguments, when these are an excerpt

    @property
    def number(self) -> int:
        return int(self.id[1:]) if self.id[1:].isdecimal() else 0  # a hand edit can give any id


class Native(Frozen):
    """Only the model that made these parts of a reply, such as reasoning, gets them back."""

    origin: str
    items: tuple[dict[str, JsonValue], ...]


class Message(Frozen):
    task_id: str | None  # None while planning
    role: Literal["user", "assistant", "tool"]
    content: str
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    native: Native | None = None
    images: tuple[str, ...] = ()  # references to files in outputs/
    failed: bool = False  # of a call's result

    @property
    def size(self) -> int:
        extras = sum(len(str(call.arguments)) + 80 for call in self.calls)
        extras += IMAGE_SIZE * len(self.images)
        return len(self.content) + extras + (len(str(self.native.items)) if self.native else 0) + 40


class Finding(Frozen):
    value: JsonValue
    task_id: str | None
    at: AwareDatetime
    step: str | None = None  # the id of the call that stored it
    source: Evidence | None = None


class Request(Frozen):
    """A request waits for the user's approval, or for the answer to a question."""

    number: int
    kind: RequestKind
    task_id: str | None
    question: str
    subject: str = ""  # the command or call that the question is about
    call_id: str | None = None
    tool: str | None = None  # of that call
    arguments: dict[str, JsonValue] | None = None
    scope: str | None = None  # what "always" would allow
    hosts: tuple[str, ...] = ()  # that an approval lets the agent reach from then on
    batch: str | None = None  # the sweep whose cut-off members one answer covers
    sandbox_would_do: bool = False  # under --sandbox it would not have been made
    joint: bool = False  # an answer given during the run serves for all of its `batch`
    approved: bool | None = None
    reason: str = ""

    @property
    def shown(self) -> dict[str, Any]:
        fields = {"number", "kind", "question", "subject", "task_id", "batch", "sandbox_would_do"}
        return self.model_dump(include={*fields, "tool", "arguments"})


class Stop(Frozen):
    status: Literal["completed", "failed", "paused", "sleeping", "interrupted", "crashed"]
    reason: str
    detail: str = ""
    exit_code: int

    @property
    def has_a_report(self) -> bool:
        return self.status in ("completed", "failed") or self.reason in ("unverified", *LIMITED)


class Incident(Frozen):
    at: AwareDatetime
    text: str


class Notification(Frozen):
    at: AwareDatetime
    task_id: str
    text: str


class Cycle(Frozen):
    number: NonNegativeInt = 1
    began_at: AwareDatetime | None = None  # the first began with the agent
    next_at: AwareDatetime | None = None  # set once this one has ended
    failed_before: NonNegativeInt = 0  # cycles in a row
    last_result: str = ""  # of the cycle before

    def reopened(self) -> "Cycle":
        return replace(self, next_at=None) if self.next_at else self


class PlanSource(Frozen):
    digest: str
    goal: str


def _by_id(tasks: object) -> object:
    if not isinstance(tasks, list):
        raise ValueError("should be a list")
    indexed: dict[str, object] = {}
    for place, task in enumerate(tasks):
        name = str(task.get("id", place) if isinstance(task, dict) else place)
        if name in indexed:
            raise ValueError(f"two tasks have the id {name!r}")
        indexed[name] = task
    return indexed


_StoredTasks = Annotated[
    dict[str, StoredTask],
    pydantic.BeforeValidator(_by_id),
    pydantic.AfterValidator(lambda by_id: Tasks(by_id.values())),
    pydantic.PlainSerializer(lambda tasks: list(map(flattened, tasks.values()))),
]


class AgentState(Frozen):
    """The state grows with tasks and findings, and not with steps."""

    identity: Identity
    updated_at: AwareDatetime
    stop: Stop | None = None  # None while running, and so after a crash
    goals: Annotated[tuple[str, ...], Field(min_length=1)]
    goals_planned: NonNegativeInt = 0
    goal_checked: str | None = None  # the --check command, if it has passed on the finished work
    instructions: str = ""
    context_files: ContextFiles = field(default_factory=ContextFiles)
    directions: tuple[str, ...] = ()  # from --tell
    unheard: tuple[str, ...] = ()  # those of them that no model has been shown
    tasks: Annotated[Tasks, pydantic.GetPydanticSchema(lambda _, schema: schema(_StoredTasks))]
    findings: dict[str, Finding]
    requests: tuple[Request, ...] = ()
    background: tuple[Background, ...] = ()
    notifications: tuple[Notification, ...] = ()  # the latest from notify_user
    always_allowed: tuple[str, ...] = ()
    granted_hosts: tuple[str, ...] = ()  # at a model's request, beside those of --network
    watched: Watched = field(default_factory=Watched)
    history: FileHistory = field(default_factory=FileHistory)
    to_commit: tuple[str, ...] = ()  # with --worktree, the tasks that have ended since a commit
    recovery: Recovery = field(default_factory=Recovery)
    changed_inputs: dict[str, str] = field(default_factory=dict)  # as in StaleFound
    revisions: tuple[Incident, ...] = ()  # the latest changes to the plan and the findings
    revisions_made: NonNegativeInt = 0
    answers: tuple[CycleAnswer, ...] = ()  # of the latest cycles
    account: str = ""  # of where the work stood at a deadline or a budget, until more is done
    usage: Usage = field(default_factory=Usage)
    cycle: Cycle = field(default_factory=Cycle)
    options: Options
    connection: Connection | None = None
    quirks: Quirks = field(default_factory=Quirks)
    tool_names: tuple[str, ...] = ()
    plan_source: PlanSource | None = None
    incidents: tuple[Incident, ...] = ()  # the latest stops and recoveries
    notes: tuple[str, ...] = ()  # for the model, before its next call
    briefed_at: AwareDatetime | None = None  # when the model last replied, or was told the time
    model_acted_at: AwareDatetime | None = None  # first, since the code was last found unchanged
    calls_made: NonNegativeInt = 0
    tasks_started: NonNegativeInt = 0
    jobs_made: NonNegativeInt = 0
    commands_run: NonNegativeInt = 0  # the jobs that were no checks
    requests_made: NonNegativeInt = 0
    mail_read: tuple[str, ...] = ()
    transcript: tuple[Message, ...]

    @property
    def hosts(self) -> tuple[str, ...]:
        return (*self.options.hosts, *self.granted_hosts)
