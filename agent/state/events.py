"""These events are all that can happen to an agent, and the journal is a list of them."""

import zlib
from datetime import UTC, datetime
from functools import reduce
from operator import not_, or_
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, JsonValue

from agent.common.text import as_text, counted, one_line, some_of
from agent.state import model
from agent.state.attempt import Ending, Evidence, Job
from agent.state.base import STRICT
from agent.state.options import Connection, Options, Quirks
from agent.state.task import StoredDefinition

ANY_WORKER = "worker"
FinalStatus = Literal["completed", "failed", "skipped"]


class Event(BaseModel):
    model_config = STRICT | ConfigDict(frozen=True, defer_build=True)

    type: str
    at: AwareDatetime = datetime.fromtimestamp(0, UTC)  # set when it is recorded
    # Set when it is handed out, and not stored; see store/journal.py.
    seq: int = Field(default=0, exclude_if=not_)


class TaskEvent(Event):
    task_id: str


class InboxEvent(Event):
    """Another process can send this kind of event through the inbox."""

    mail_id: str | None = None


class StateSnapshot(Event):
    """A snapshot replaces the whole state: for a new agent, an edit, a migration or a repair."""

    type: Literal["snapshot"] = "snapshot"
    state: model.AgentState


class RunStarted(Event):
    type: Literal["run_started"] = "run_started"
    options: Options
    connection: Connection | None
    why: str  # the reason why this model was chosen
    instructions: str
    tool_names: tuple[str, ...]
    changes: tuple[str, ...] = ()
    context_files: model.ContextFiles = model.ContextFiles()


class Repaired(Event):
    type: Literal["repaired"] = "repaired"
    note: str


class QuirksLearnt(Event):
    type: Literal["quirks_learnt"] = "quirks_learnt"
    quirks: Quirks
    note: str = ""


class Planned(Event):
    """The model has planned the first goal that had no tasks."""

    type: Literal["planned"] = "planned"
    tasks: tuple[StoredDefinition, ...]


class Looked(Event):
    """A call that the model made before it planned has returned."""

    type: Literal["looked"] = "looked"
    call_id: str
    name: str
    content: str


class PlanRead(Event):
    type: Literal["plan_read"] = "plan_read"
    source: model.PlanSource
    tasks: tuple[StoredDefinition, ...]


class TaskAdded(Event):
    type: Literal["task_added"] = "task_added"
    task: StoredDefinition


class TaskEdited(Event):
    """A model has changed a task, which is pending afterwards."""

    type: Literal["task_edited"] = "task_edited"
    task: StoredDefinition
    changed: tuple[str, ...]  # the names of fields
    by: str  # the model's task
    reason: str = ""
    items_kept: int = 0  # that have completed with the earlier command
    warnings: tuple[str, ...] = ()
    masks: bool = False  # the command had failed, and now cannot

    @property
    def key(self) -> str:
        """Return a key that is the same for every edit that leaves the task in the same form."""
        form = (self.task.run or self.task.description, self.task.foreach)
        return f"{self.task.id} {zlib.crc32(ascii(form).encode()):08x}"

    @property
    def account(self) -> str:
        values = {name: one_line(as_text(getattr(self.task, name)), 200) for name in self.changed}
        new = ", ".join(f"{name} to `{value}`" for name, value in values.items())
        what = f"edited {self.task.id}: {new}." if new else f"retries {self.task.id}."
        if self.items_kept:
            what += f" The earlier command gave the results of {counted(self.items_kept, 'item')}."
        return f"{self.by} {what} {self.reason}".strip()


class TaskSkipped(InboxEvent):
    type: Literal["task_skipped"] = "task_skipped"
    task_id: str
    reason: str
    by: str | None = None  # a model's task, or else the user
    cycle: int | None = None  # that the user meant: ids are used again in each

    @property
    def account(self) -> str:
        if self.by:
            return f"{self.by} skipped {self.task_id}. {self.reason}"
        return f"You skipped {self.task_id}."


class TasksReopened(Event):
    type: Literal["tasks_reopened"] = "tasks_reopened"
    task_ids: tuple[str, ...]
    revised: bool = False  # because the plan has changed, and not because they failed


class TaskStarted(TaskEvent):
    type: Literal["task_started"] = "task_started"
    read: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()  # the tasks that an earlier attempt added


class Swept(TaskEvent):
    """A sweep's items have been listed, by the ids of its members."""

    type: Literal["swept"] = "swept"
    items: dict[str, JsonValue]
    read: tuple[str, ...] = ()  # the digest of a plan's `foreach` file
    changed: tuple[str, ...] = ()  # members that had begun, and whose results no longer stand
    withdrawn: dict[str, model.Finding | None] = Field(default_factory=dict)  # as in Redone


class Released(TaskEvent):
    """A sweep's members may start."""

    type: Literal["released"] = "released"


class StaleFound(Event):
    """The inputs were checked. The event lists every task that is stale now, with the cause."""

    type: Literal["stale_found"] = "stale_found"
    causes: dict[str, str]
    changed_inputs: dict[str, str] = Field(default_factory=dict)  # each with its digest now


class DoubtsAccepted(Event):
    """The person takes the work as it is, so it is no longer `unverified`."""

    type: Literal["doubts_accepted"] = "doubts_accepted"
    doubts: tuple[str, ...]


class Redone(Event):
    type: Literal["redone"] = "redone"
    reset: tuple[str, ...]
    dropped: tuple[str, ...]
    withdrawn: dict[str, model.Finding | None]  # each with the earlier finding that stands again
    undo: bool = False  # by --undo, and not --redo
    replan: bool = False  # the tasks were the mock's, and a real model now plans the goals
    by: str | None = None  # a model's task, which has named the first of `reset`
    reason: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def author(self) -> str:
        return self.by or ("--undo" if self.undo else "--redo")

    @property
    def account(self) -> str:
        if self.replan:
            return "A model is set up now, so it starts over on what the mock stood in for."
        removed = f", and removed {some_of(self.dropped)}" if self.dropped else ""
        return f"{self.author} reset {some_of(self.reset)}{removed}. {self.reason}".strip()


class TaskRetried(TaskEvent):
    type: Literal["task_retried"] = "task_retried"
    result: str


class TaskFinished(TaskEvent):
    type: Literal["task_finished"] = "task_finished"
    status: FinalStatus
    result: str
    denied: bool = False  # it has failed because the person did not let it run


class EndingProposed(TaskEvent):
    type: Literal["ending_proposed"] = "ending_proposed"
    ending: Ending
    seconds: float = 0  # that a task's own command took


class Checked(TaskEvent):
    type: Literal["checked"] = "checked"
    command: str
    passed: bool
    output: str


class Prompted(Event):
    type: Literal["prompted"] = "prompted"
    task_id: str | None
    text: str
    filtered: bool = False  # it tells the model that a content filter stopped its reply


class Noted(Event):
    type: Literal["noted"] = "noted"
    text: str


class NotesDelivered(TaskEvent):
    type: Literal["notes_delivered"] = "notes_delivered"
    text: str


class Replied(Event):
    type: Literal["replied"] = "replied"
    message: model.Message
    usage: model.Usage
    seconds: float = 0


class Compacted(TaskEvent):
    """`text` replaces the task's first `dropped` messages."""

    type: Literal["compacted"] = "compacted"
    dropped: int
    summary: str
    text: str
    usage: model.Usage


class Masked(Event):
    """Short texts replace results in the prompt. The journal still has them whole."""

    type: Literal["masked"] = "masked"
    task_id: str | None  # None for what the planner has read
    results: dict[str, str]  # by call id
    reasoning: bool = False  # the task's reasoning so far is left out too
    unseen: bool = False  # they are excerpts of new results, which did not fit together


class CallStarted(TaskEvent):
    type: Literal["call_started"] = "call_started"
    call_id: str
    name: str
    may_write: bool = True  # False if the tool is known to change no file of the workspace


class CallAbandoned(TaskEvent):
    """The run was stopped while a tool was still at work, or just before it began."""

    type: Literal["call_abandoned"] = "call_abandoned"
    name: str
    began: bool = True


class CallFinished(TaskEvent):
    type: Literal["call_finished"] = "call_finished"
    call_id: str
    name: str
    content: str
    outcome: Literal["ok", "error", "unknown"] = "ok"
    seconds: float = 0
    images: tuple[str, ...] = ()


class CutOff(TaskEvent):
    """A call or command that is safe to repeat, or that needs approval to, never ended."""

    type: Literal["cut_off"] = "cut_off"
    what: str
    crashed: bool
    repeating: bool


class JobStarted(TaskEvent):
    type: Literal["job_started"] = "job_started"
    job: Job
    is_check: bool = False


class JobClaimed(TaskEvent):
    """A supervisor has taken the job, or a scheduler has."""

    type: Literal["job_claimed"] = "job_claimed"
    native_id: str | None = None


class BackgroundStarted(TaskEvent):
    type: Literal["background_started"] = "background_started"
    job: Job


class BackgroundRead(TaskEvent):
    """The model has been given a background job's output up to `offset`, and its status."""

    type: Literal["background_read"] = "background_read"
    name: str
    offset: int
    ended: bool
    outcome_unknown: bool = False


class BackgroundClosed(Event):
    """The tasks of these jobs have ended, and so have the jobs."""

    type: Literal["background_closed"] = "background_closed"
    names: tuple[str, ...]
    note: str = ""  # names those that were still running


class WaitStarted(TaskEvent):
    type: Literal["wait_started"] = "wait_started"
    wake_at: AwareDatetime
    seconds: float
    job: str | None = None


class Notified(TaskEvent):
    """The model has sent the user a message that needs no answer."""

    type: Literal["notified"] = "notified"
    text: str


class CycleEnded(Event):
    type: Literal["cycle_ended"] = "cycle_ended"
    next_at: AwareDatetime
    fault: str = ""
    answer: str | None = None  # None if it had ended before, and only `next_at` has moved
    warnings: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # which would have left a single run unverified


class CycleStarted(Event):
    type: Literal["cycle_started"] = "cycle_started"
    late: str = ""


class Spent(Event):
    """A model call has left no reply: it was cancelled, or a content filter stopped it."""

    type: Literal["spent"] = "spent"
    usage: model.Usage


class Accounted(Event):
    """The run is about to pause at its deadline or a budget, and this is where the work stands."""

    type: Literal["accounted"] = "accounted"
    text: str
    usage: model.Usage = model.Usage()  # none, if no model could be asked


class FindingStored(TaskEvent):
    type: Literal["finding_stored"] = "finding_stored"
    key: str
    value: JsonValue
    step: str | None = None
    source: Evidence | None = None

    @property
    def finding(self) -> model.Finding:
        return model.Finding(
            value=self.value, task_id=self.task_id, at=self.at, step=self.step, source=self.source
        )


class FindingForgotten(TaskEvent):
    type: Literal["finding_forgotten"] = "finding_forgotten"
    key: str
    reason: str

    @property
    def account(self) -> str:
        return f"{self.task_id} withdrew the finding {self.key}. {self.reason}"


class FilesAccepted(Event):
    """A run begins, and takes the protected files and the checks' scripts as they are."""

    type: Literal["files_accepted"] = "files_accepted"
    watched: model.Watched


class ProtectedChanged(Event):
    type: Literal["protected_changed"] = "protected_changed"
    changed: dict[str, str]
    files: str


class CheckVoided(TaskEvent):
    """A protected file has changed, so the task's check does not count, and is to run again."""

    type: Literal["check_voided"] = "check_voided"


class CheckScriptsChanged(Event):
    type: Literal["check_scripts_changed"] = "check_scripts_changed"
    digests: dict[str, str]
    first: tuple[model.ScriptChange, ...]  # those that had not changed before


class CodeUnchanged(Event):
    """Whatever a model has written so far is data, so the person's own commands may run."""

    type: Literal["code_unchanged"] = "code_unchanged"


class FilesRecorded(Event):
    """The file history has the workspace as it is. The fields are those of `FileHistory`."""

    type: Literal["files_recorded"] = "files_recorded"
    head: model.PackName
    number: int
    active: tuple[str, ...] = ()
    written: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    first: bool = False  # the history begins here
    branches: tuple[str, ...] | None = None  # git's branches and their commits, if they have moved
    warnings: tuple[str, ...] = ()  # of files that the history cannot restore


class WorkEnded(Event):
    """A run that was cut off last worked at `until`, so later changes may be somebody else's."""

    type: Literal["work_ended"] = "work_ended"
    until: float  # in seconds since the epoch, as files' times are


class ProcessesLeft(TaskEvent):
    """A command has ended, and something that it started has not."""

    type: Literal["processes_left"] = "processes_left"


class FileSaved(Event):
    """The file history has a file as it is, and a task's file tool may now change it."""

    type: Literal["file_saved"] = "file_saved"
    head: model.PackName
    number: int
    written: dict[str, tuple[str, ...]]


class Committed(Event):
    """What these tasks have left is on the agent's branch, or `warnings` says why not."""

    type: Literal["committed"] = "committed"
    task_ids: tuple[str, ...]
    warnings: tuple[str, ...] = ()


class UndoStarted(Event):
    type: Literal["undo_started"] = "undo_started"
    undoing: model.Undoing


class UndoFinished(Event):
    type: Literal["undo_finished"] = "undo_finished"
    scripts: tuple[str, ...] = ()  # of checks, whose changes it has taken back


class CheckpointAsked(Event):
    type: Literal["checkpoint_asked"] = "checkpoint_asked"
    reason: str


class ApprovalAsked(Event):
    type: Literal["approval_asked"] = "approval_asked"
    request: model.Request


class Answered(InboxEvent):
    type: Literal["answered"] = "answered"
    number: int
    question: str  # an answer counts only for the question that was shown
    subject: str = ""
    approved: bool
    reason: str = ""
    always: bool = False


class AnswerUsed(Event):
    type: Literal["answer_used"] = "answer_used"
    number: int


class HostsGranted(Event):
    type: Literal["hosts_granted"] = "hosts_granted"
    hosts: tuple[str, ...]


class Told(InboxEvent):
    type: Literal["told"] = "told"
    text: str


class Untold(InboxEvent):
    type: Literal["untold"] = "untold"
    text: str  # all of a direction, or of a goal that is not planned yet


class GoalsAdded(Event):
    """Each --tell that came after the last task had ended becomes a further goal."""

    type: Literal["goals_added"] = "goals_added"


class StopAsked(InboxEvent):
    type: Literal["stop_asked"] = "stop_asked"
    holder: str  # the lease that it is meant for, so that it stops no later run; or ANY_WORKER


class Stopped(Event):
    type: Literal["stopped"] = "stopped"
    stop: model.Stop


class Notice(Event):
    """A notice changes no state. It goes to observers and the log, and is not journaled."""

    type: Literal["notice"] = "notice"
    text: str


class Alert(Notice):
    """Something needs a person, though the run goes on. --notify passes it on."""


PlanChange = TaskEdited | TaskSkipped | Redone | FindingForgotten  # each has an `account`

if TYPE_CHECKING:
    Journaled = Event
else:  # every event that has a `type` of its own, but for notices
    _KINDS = (*Event.__subclasses__(), *TaskEvent.__subclasses__(), *InboxEvent.__subclasses__())
    _STORED = (kind for kind in _KINDS if kind not in (TaskEvent, InboxEvent, Notice))
    Journaled = Annotated[reduce(or_, _STORED), Field(discriminator="type")]
