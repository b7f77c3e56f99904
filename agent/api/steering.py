"""Reach an agent from outside, whether it is running or not. None of this resumes it."""

import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from tenacity import retry, retry_if_exception, retry_if_exception_type, stop_after_attempt

from agent.api.callbacks import in_thread, wait_until
from agent.common import threads
from agent.common.errors import Pause, UsageError, cannot_write, no_such_task
from agent.common.fs import Disk, Lock
from agent.common.redaction import Redactor
from agent.common.settings import Settings, workspace_secrets
from agent.common.text import one_line
from agent.jobs.runner import cancel_all, is_running
from agent.llm.interface import Backends
from agent.runtime.opening import open_agent
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.describe import as_one_question, is_among
from agent.state.model import AgentState
from agent.state.queries import is_check_task, live_jobs, needs_a_model, unanswered
from agent.state.readiness import has_ended, has_no_work_left, is_stopped
from agent.state.stopping import STOPPED
from agent.store import mirror_files
from agent.store.bucket import Bucket, must_reach
from agent.store.catalog import must_load, next_run_of
from agent.store.checkpoint import Loaded
from agent.store.inbox import Inbox, InboxMessage, clear_backoff
from agent.store.layout import AgentPaths
from agent.store.lease import holder_of, live_holder
from agent.store.mirror import Announce
from agent.store.mirror_files import Manifest, Remote, RemoteInbox
from agent.tools.context import exempt_what_is_stored
from agent.workspace.authors import Presence

MOST_CHARACTERS = 20_000
STOP_SECONDS = 10
Numbers = int | Collection[int] | None  # of requests; None for whichever waits


@dataclass(frozen=True)
class RemoteControl:
    """This steers an agent in a local folder, by leaving messages in its inbox."""

    paths: AgentPaths
    disk: Disk
    redactor: Redactor
    settings: Settings
    warn: Callable[[str], None]
    wake: Callable[[], None]  # tells whatever schedules the agent that it has a message

    def tell(self, text: str, number: int | None) -> str | None:
        """Send a text. While a question waits, this is its answer, and the question is returned."""
        if not 0 < len(text.strip()) <= MOST_CHARACTERS:
            raise UsageError(f"What you tell an agent is 1 to {MOST_CHARACTERS:,} characters.")
        state = self._state()
        questions = [r.number for r in unanswered(state) if r.kind == "question"]
        if number not in (None, *questions):
            raise UsageError(f"Request {number} is no question that waits for an answer.")
        if questions:
            return self.answer(number or questions[0], approved=True, reason=text.strip())
        if state.options.every and not needs_a_model(state):
            raise UsageError(
                f"Agent {self.paths.id} only runs commands on a schedule, so no model would read "
                "this. To change what it does, edit its plan file."
            )
        self._send(ev.Told(text=text.strip()))
        self._deliver(state)
        return None

    def untell(self, text: str) -> str:
        state, part = self._state(), self.redactor.text(text.strip())
        told = dict.fromkeys((*state.directions, *state.goals[1:]))
        found = (
            [part] if part in told else [one for one in told if part.casefold() in one.casefold()]
        )
        if len(found) != 1 or not part:
            listed = "".join(f"\n  {one_line(one, 200)}" for one in found or told)
            count = "Several things" if found else "Nothing"
            raise UsageError(f"{count} that {self.paths.id} was told has that text.{listed}")
        after = replay(state, [event := ev.Untold(text=found[0])])
        if (after.goals, after.directions) == (state.goals, state.directions):
            raise UsageError("That has become a goal, and is planned already. --skip its tasks.")
        self._send(event)
        self._deliver(state)
        return found[0]

    def skip(self, name: str) -> bool:
        state = self._state()
        if (task := state.tasks.get(name)) is None:
            raise no_such_task(self.paths.id, name)
        if task.done:
            raise UsageError(f"Task {name} has ended already: {task.status}.")
        if is_check_task(state.options, task.definition):
            raise UsageError("That is the goal's check. --tell a model, or give another --check.")
        reason = "Skipped by the person."
        self._send(ev.TaskSkipped(task_id=name, reason=reason, cycle=state.cycle.number))
        self._deliver(state)
        return task.status != "in_progress"

    def answer(self, number: Numbers, *, approved: bool, reason: str = "") -> str:
        """Answer a request and return its question. Of two answers at once, the second fails."""
        must_load(self.paths)  # or the lock would make the folder of an agent that is not there
        try:
            with Lock(self.paths.folder / "answering", STOP_SECONDS).held():
                question = self._answer(state := self._state(), number, approved, reason)
        except OSError as error:
            raise cannot_write(error) from None
        self._deliver(state)
        return question

    def _answer(self, state: AgentState, number: Numbers, approved: bool, reason: str) -> str:
        waiting = unanswered(state)
        chosen = [request for request in waiting if is_among(request.number, number)]
        joint = as_one_question([request.shown for request in chosen])
        if len(chosen) != 1 and not joint:
            listed = "".join(f"\n  {r.number}: {one_line(r.question, 200)}" for r in waiting)
            advice = f"Choose one with --request N:{listed}" if waiting else ""
            count = "several requests" if chosen else f"no {'such ' if waiting else ''}request"
            raise UsageError(f"Agent {self.paths.id} has {count} waiting. {advice}".strip())
        for request in chosen:
            shown = request.model_dump(include={"number", "question", "subject"})
            self._send(ev.Answered(**shown, approved=approved, reason=reason[:MOST_CHARACTERS]))
        return joint or chosen[0].question

    async def stop(self, announce: Announce) -> bool:
        """End the run and its commands. Return False if they have not all ended in time."""
        deadline, asked_at = time.monotonic() + STOP_SECONDS, datetime.now(UTC)

        # Between the end of one run and the record of the stop, another may take the agent.
        @retry(
            retry=retry_if_exception(_is_held),
            stop=lambda _: time.monotonic() >= deadline,
            reraise=True,
        )
        async def end_the_run() -> bool:
            if has_ended := await self._ask_to_stop(deadline):
                await self._record_the_stop(announce, asked_at)
            return has_ended

        try:
            has_stopped = await end_the_run()
        except Pause as pause:
            if not (_is_held(pause) and live_holder(self.paths)):
                raise
            has_stopped = False
        state = self._state()
        await cancel_all(self.paths.folder, jobs := live_jobs(state))
        has_ended = has_stopped and not any(is_running(self.paths.folder, job) for job in jobs)
        if has_ended and jobs and not state.history.active:  # or else an undo needs the marker
            Presence(self.paths, state.options.root).leave()
        return has_ended

    async def _ask_to_stop(self, deadline: float) -> bool:
        """Ask each process that holds the agent to stop, and return whether none is left."""
        asked = set()

        def is_free() -> bool:
            if (holder := live_holder(self.paths)) and holder.token not in asked:
                asked.add(holder.token)
                self._send(ev.StopAsked(holder=holder.token))
            return not holder

        return await wait_until(is_free, 0.05, deadline)

    async def _record_the_stop(self, announce: Announce, asked_at: datetime) -> None:
        """Record a stop, so that only a later resume runs the agent and --health sees no crash."""
        if not self._could_go_on(must_load(self.paths), asked_at):
            return
        settings = self.settings
        if (last := holder_of(self.paths)) and last.duration:
            settings = settings.model_copy(update={"stayer_lease_seconds": last.duration})
        async with open_agent(self.paths, settings, Backends(self.disk), announce) as agent:
            if self._could_go_on(agent.loaded, asked_at):
                has_crashed = not (was := agent.loaded.state.stop) or was.status == "crashed"
                detail = "It had crashed before it was stopped." if has_crashed else ""
                async with agent.recording(self.redactor) as log:
                    log.record(ev.Stopped(stop=replace(STOPPED, detail=detail)))
                clear_backoff(self.paths)

    def _could_go_on(self, loaded: Loaded, asked_at: datetime) -> bool:
        """Return whether the agent could run again. A resume may lift a stop from before ours."""
        state = loaded.state
        if loaded.problems.unrecorded or (is_stopped(state) and state.updated_at >= asked_at):
            return False
        return not has_no_work_left(state) or next_run_of(self.paths, loaded).is_planned

    def _state(self) -> AgentState:
        """Return the state as it will be once the inbox is read, so nothing is answered twice."""
        # The inbox is read first, since a run journals a message and then deletes it.
        sent = Inbox(self.paths, self.disk).waiting()
        state = must_load(self.paths).state
        self.redactor.learn_all(workspace_secrets(state.options.root))
        exempt_what_is_stored(state, self.redactor)  # an answer quotes its request
        return replay(state, (one for _, one in sent if one and one.mail_id not in state.mail_read))

    def _deliver(self, state: AgentState) -> None:
        if warning := mirror_files.mirror_inbox(self.paths, state, self.settings):
            self.warn(warning)
        self.wake()

    def _send(self, message: InboxMessage) -> None:
        try:
            Inbox(self.paths, self.disk).send(self.redactor.model(message))
        except OSError as error:
            raise cannot_write(error) from None


@dataclass(frozen=True)
class MirrorCopy:
    paths: AgentPaths
    remote: Remote
    manifest: Manifest


@dataclass(frozen=True)
class MirrorControl(RemoteControl):
    """This steers an agent that moves between machines, whose local copy may be old."""

    copy: MirrorCopy

    async def stop(self, announce: Announce) -> bool:
        """Ask for a stop, which the agent's worker or its next one carries out."""
        state, is_idle = self._state(), not self.copy.manifest.owner
        if is_idle and has_no_work_left(state):
            return True
        self._send(ev.StopAsked(holder=ev.ANY_WORKER))
        await threads.run(lambda: self._deliver(state))
        if is_idle and has_ended(state):  # workers leave it alone, and any other run reads this
            return True

        def has_stopped() -> bool:
            manifest = self.copy.remote.latest().manifest
            return bool(manifest and manifest != self.copy.manifest and _shows_an_end(manifest))

        return await wait_until(in_thread(has_stopped), 0.25, time.monotonic() + STOP_SECONDS)

    def _send(self, message: InboxMessage) -> None:
        """Send a message. No lock spans machines, so the mirror decides between two answers."""
        inbox = RemoteInbox(self.paths, self.copy.remote, self.copy.manifest.nonce)
        if not isinstance(message, ev.Answered):
            super()._send(message)
        elif not inbox.send_answer(self.redactor.model(message)):
            raise UsageError(f"Request {message.number} has just been answered by somebody else.")

    def _deliver(self, state: AgentState) -> None:
        RemoteInbox(self.paths, self.copy.remote, state.identity.nonce).upload()
        self.wake()


@contextmanager
def copy_of_mirror(id: str, url: str, settings: Settings) -> Iterator[MirrorCopy]:
    remote = Remote(Bucket(url, settings.variables), id)
    with tempfile.TemporaryDirectory(prefix="stayer-") as folder, must_reach(url):
        yield _fetch(Path(folder), remote)


def check_no_worker_goes_on(id: str, url: str, settings: Settings) -> str | None:
    """Refuse to delete the local copy of an agent that workers would run from its mirror.

    Returns a warning if the mirror cannot tell, since it may be gone for good.
    """
    try:
        manifest = mirror_files.latest_manifest(settings, url, id)
        if not manifest or _shows_an_end(manifest):
            return None
        with copy_of_mirror(id, url, settings) as copy:
            unread = (message for _, message in Inbox(copy.paths, Disk()).waiting())
            if not copy.manifest.is_held and any(isinstance(one, ev.StopAsked) for one in unread):
                return None
    except (Pause, UsageError) as error:
        return f"Warning: {error} If the mirror still has {id}, workers may run it from there."
    raise Pause("held", f"Workers run {id} from its mirror. End it with --stop {id}.")


class _ReplacedError(UsageError):
    """A run has written its next manifest, and deleted blobs of the one that was being read."""


@retry(retry=retry_if_exception_type(_ReplacedError), stop=stop_after_attempt(5), reraise=True)
def _fetch(folder: Path, remote: Remote) -> MirrorCopy:
    number, manifest = remote.latest()
    if manifest is None:
        raise UsageError(f"There is no agent {remote.id!r} in the mirror {remote.bucket.url}.")
    paths, disk = AgentPaths(folder / str(number), remote.id), Disk()
    try:
        mirror_files.Download(remote, manifest, disk).fetch_records(paths)
    except UsageError as error:
        if remote.latest().number != number:
            raise _ReplacedError(*error.args) from None
        raise
    RemoteInbox(paths, remote, manifest.nonce).download(disk, manifest.end, is_restored=False)
    return MirrorCopy(paths, remote, manifest)


def _is_held(error: BaseException) -> bool:
    return isinstance(error, Pause) and error.reason == "held"


def _shows_an_end(manifest: Manifest) -> bool:
    status, has_a_next_cycle = manifest.summary.status, manifest.summary.wake_at
    return status in ("completed", "interrupted") or (status == "failed" and not has_a_next_cycle)
