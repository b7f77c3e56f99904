"""Reach an agent from outside, whether it is running or not. None of this resumes it."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from agent.backends import Backends
from agent.errors import Pause, UsageError, cannot_write, no_such_task
from agent.file_history.presence import Presence
from agent.fs import Disk
from agent.jobs.runner import cancel_all, is_running
from agent.lock import Lock
from agent.mirror.inbox import mirror_inbox
from agent.mirror.sync import Announce
from agent.runtime.opening import open_agent
from agent.settings import Settings, workspace_secrets
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner, one_line
from agent.state.model import AgentState
from agent.state.next_run import has_no_work_left, is_stopped
from agent.state.options import Options
from agent.state.queries import live_jobs, needs_a_model, unanswered
from agent.state.questions import as_one_question, is_among
from agent.state.sandbox_policy import is_check_task
from agent.stopping import STOPPED
from agent.store.backoff import clear_backoff
from agent.store.catalog import must_load, next_run_of
from agent.store.inbox import Inbox, InboxMessage
from agent.store.layout import Home
from agent.store.lease import holder_of, live_holder
from agent.store.recovery import Loaded
from agent.tools.masks import exempt_what_is_stored

MOST_CHARACTERS = 20_000
STOP_SECONDS = 10

Numbers = int | Collection[int] | None  # of requests; None for whichever waits


@dataclass(frozen=True)
class RemoteControl:
    home: Home
    disk: Disk
    cleaner: Cleaner
    settings: Settings
    warn: Callable[[str], None]
    wake: Callable[[Options], None]  # its workflow, if Temporal schedules it

    def tell(self, text: str, number: int | None) -> str | None:
        """While a question waits, this is its answer, and the question is returned."""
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
                f"Agent {self.home.id} only runs commands on a schedule, so no model would read "
                "this. To change what it does, edit its plan file."
            )
        self._send(ev.Told(text=text.strip()))
        self._deliver(state)
        return None

    def untell(self, text: str) -> str:
        state, part = self._state(), self.cleaner.text(text.strip())
        told = dict.fromkeys((*state.directions, *state.goals[1:]))
        found = (
            [part] if part in told else [one for one in told if part.casefold() in one.casefold()]
        )
        if len(found) != 1 or not part:
            listed = "".join(f"\n  {one_line(one, 200)}" for one in found or told)
            count = "Several things" if found else "Nothing"
            raise UsageError(f"{count} that {self.home.id} was told has that text.{listed}")
        after = replay(state, [event := ev.Untold(text=found[0])])
        if (after.goals, after.directions) == (state.goals, state.directions):
            raise UsageError("That has become a goal, and is planned already. --skip its tasks.")
        self._send(event)
        self._deliver(state)
        return found[0]

    def skip(self, name: str) -> bool:
        state = self._state()
        if (task := state.tasks.get(name)) is None:
            raise no_such_task(self.home.id, name)
        if task.done:
            raise UsageError(f"Task {name} has ended already: {task.status}.")
        if is_check_task(state.options, task.definition):
            raise UsageError("That is the goal's check. --tell a model, or give another --check.")
        reason = "Skipped by the person."
        self._send(ev.TaskSkipped(task_id=name, reason=reason, cycle=state.cycle.number))
        self._deliver(state)
        return task.status != "in_progress"

    def answer(self, number: Numbers, *, approved: bool, reason: str = "") -> str:
        """Returns the question. Of two answers that are sent at once, the second is refused."""
        must_load(self.home)  # or the lock would make the folder of an agent that is not there
        try:
            with Lock(self.home.folder / "answering", STOP_SECONDS).held():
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
            raise UsageError(f"Agent {self.home.id} has {count} waiting. {advice}".strip())
        for request in chosen:
            shown = request.model_dump(include={"number", "question", "subject"})
            self._send(ev.Answered(**shown, approved=approved, reason=reason[:MOST_CHARACTERS]))
        return joint or chosen[0].question

    async def stop(self, announce: Announce) -> bool:
        """End the run and its commands. False if they have been asked, and have not all ended."""
        deadline, has_stopped = time.monotonic() + STOP_SECONDS, False
        asked_at = datetime.now(UTC)
        while not has_stopped and time.monotonic() < deadline:
            await self._end_the_run(deadline)
            try:
                if has_stopped := not live_holder(self.home):
                    await self._record_the_stop(announce, asked_at)
            except Pause as pause:
                is_elsewhere = time.monotonic() > deadline and not live_holder(self.home)
                if pause.reason != "held" or is_elsewhere:
                    raise
                has_stopped = False  # another run has just taken it
        state = self._state()
        await cancel_all(self.home.folder, jobs := live_jobs(state))
        has_ended = has_stopped and not any(is_running(self.home.folder, job) for job in jobs)
        if has_ended and jobs and not state.history.active:  # or else an undo needs the marker
            Presence(self.home, state.options.root).leave()
        return has_ended

    async def _end_the_run(self, deadline: float) -> None:
        asked = None
        while (holder := live_holder(self.home)) and time.monotonic() < deadline:
            if holder.token != asked:
                self._send(ev.StopAsked(holder=(asked := holder.token)))
            await asyncio.sleep(0.05)

    async def _record_the_stop(self, announce: Announce, asked_at: datetime) -> None:
        """Then only a later resume runs the agent, and --health no longer reports a crash."""
        if not self._could_go_on(must_load(self.home), asked_at):
            return
        settings = self.settings
        if (last := holder_of(self.home)) and last.duration:
            settings = settings.model_copy(update={"stayer_lease_seconds": last.duration})
        async with open_agent(self.home, settings, Backends(self.disk), announce) as agent:
            if self._could_go_on(agent.loaded, asked_at):
                has_crashed = not (was := agent.loaded.state.stop) or was.status == "crashed"
                detail = "It had crashed before it was stopped." if has_crashed else ""
                async with agent.recording(self.cleaner) as log:
                    log.record(ev.Stopped(stop=replace(STOPPED, detail=detail)))
                clear_backoff(self.home)

    def _could_go_on(self, loaded: Loaded, asked_at: datetime) -> bool:
        """An earlier stop is not enough: a resume that is starting up would lift it."""
        state = loaded.state
        if loaded.problems.unrecorded or (is_stopped(state) and state.updated_at >= asked_at):
            return False
        return not has_no_work_left(state) or next_run_of(self.home, loaded).is_planned

    def _state(self) -> AgentState:
        """As it will be once the inbox is read, so that nothing is answered twice."""
        sent = Inbox(self.home, self.disk).waiting()  # first, since a run journals and then deletes
        state = must_load(self.home).state
        self.cleaner.learn_all(workspace_secrets(state.options.root))
        exempt_what_is_stored(state, self.cleaner)  # an answer quotes its request
        return replay(state, (one for _, one in sent if one and one.mail_id not in state.mail_read))

    def _deliver(self, state: AgentState) -> None:
        if warning := mirror_inbox(self.home, state, self.settings):
            self.warn(warning)
        self.wake(state.options)

    def _send(self, message: InboxMessage) -> None:
        try:
            Inbox(self.home, self.disk).send(self.cleaner.model(message))
        except OSError as error:
            raise cannot_write(error) from None
