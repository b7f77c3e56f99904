"""Give each ready task a coroutine, and wait for whatever comes next.

A task that waits for the user or a timer has none. One that has paused keeps its slot, so that
whatever stopped it stops at most --parallel tasks.
"""

import asyncio
import time
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, assert_never

from agent.common import threads
from agent.common.errors import Pause
from agent.common.tracing import span
from agent.runtime import actions
from agent.runtime.actions import Action, Record
from agent.runtime.decisions import approvals, next_action, use_answer
from agent.runtime.decisions.commands import left_over
from agent.runtime.decisions.goals import next_agent_action, repair
from agent.runtime.performers import RunContext, commands, commits, steps, tasks, tools
from agent.runtime.plan_changes import revise
from agent.runtime.waiting import POLL_SECONDS, ApprovalPrompt, Asker, NotReadyError
from agent.state import events as ev
from agent.state.model import Request, Stop
from agent.state.queries import unanswered
from agent.state.readiness import QUEUED, Scheduler, Wait, blocking_request
from agent.state.stopping import Interrupted

OWNERSHIP_SECONDS = 1  # between two checks that an idle agent is still ours
SLICE_SECONDS = 10  # for which an agent keeps its place in a worker while others wait
SLICE_SECONDS_WITH_MCP = 600  # since MCP servers end with each run
_PLANNING = ""  # in place of a task's id


class Loop:
    def __init__(self, run: RunContext, asker: Asker | None) -> None:
        self._run, self._log, self._waiter, self._stop = run, run.log, run.waiter, run.stop
        self._perform, self._now = partial(perform, run), run.clock.now
        self._scheduler, self._prompt = Scheduler(), ApprovalPrompt(run.log, asker)
        self._active: dict[str, asyncio.Task[None]] = {}
        self._paused: dict[str, Pause | NotReadyError] = {}
        self._revisions_seen = run.state.revisions_made
        self._announced: set[int | str] = set()
        self._directions, self._polled_at = run.state.directions, time.monotonic()
        self._acted_at: float | None = None  # a time slice begins after its first action
        self._is_yielding = False
        self._inputs_checked_for = run.state.tasks  # opening the agent has done so
        run.log.on_record = self._scheduler.observe

    async def run(self) -> Stop:
        """Return how the work ended. If it has not, raise Pause, NotReadyError or Interrupted."""
        self._waiter.shorten_stored_waits()
        try:
            while (stop := await self._turn()) is None:
                pass
            return stop
        except Exception as error:
            if not (isinstance(error, Pause) and error.reason == "held"):
                await self._let_tasks_finish()
            raise
        finally:
            for work in self._active.values():
                work.cancel()
            await asyncio.gather(*self._active.values(), return_exceptions=True)
            await self._prompt.close()

    async def ask_ahead(self) -> None:
        """Ask now about a later command. Only a yes is stored, so no other run waits for it."""
        if not (request := approvals.to_run_own_later(self._log.state)):
            return
        [asked] = approvals.request_events(self._log.state, request)
        answer = await self._prompt.ask_unrecorded(asked.request, self._run.inbox, self._stop)
        if answer and answer.approved:
            self._log.record(asked, answer, ev.AnswerUsed(number=answer.number))

    async def _work_on(self, task_id: str, revisions_made: int) -> None:
        """Work on a task until it ends or has to wait."""
        if self._log.state.revisions_made != revisions_made:  # it may no longer be ready
            return
        with span("run_task", task_id, {"stayer.task.id": task_id}) as current:
            await self._take_steps(task_id)
            if (task := self._log.state.tasks.get(task_id)) and task.status == "failed":
                current.fail("task")

    async def _take_steps(self, task_id: str) -> None:
        log = self._log
        while True:
            self._waiter.check_deadline()
            self._stop.check()
            action = next_action(log.state, log.state.tasks[task_id], self._now(), self._run.tools)
            if isinstance(action, Wait):
                return
            await self._perform(action)
            self._acted_at = self._acted_at or time.monotonic()
            if not (task := log.state.tasks.get(task_id)) or task.status != "in_progress":
                return
            await self._run.inbox.read()
            await log.checkpoint_if_due()
            if self._should_yield():
                return

    def _should_yield(self) -> bool:
        """Return whether to let a worker run another agent. Actions under way still finish."""
        if (others_wait := self._stop.others_wait) and self._acted_at and not self._is_yielding:
            seconds = SLICE_SECONDS_WITH_MCP if self._log.state.options.mcp else SLICE_SECONDS
            self._is_yielding = time.monotonic() - self._acted_at > seconds and others_wait()
            self._is_yielding = self._is_yielding and not self._waiter.must_stay
        return self._is_yielding

    async def _turn(self) -> Stop | None:
        self._waiter.check_clock()
        await self._run.inbox.read()
        self._collect_tasks()
        with suppress(Interrupted):  # the stop is met below
            await self._run.snapshots.after_tasks()
        await self._log.checkpoint_if_due(between_tasks=True)
        await self._end_skipped_commands()
        if self._should_yield():
            await self._prompt.close()
            self._stop.check()
            if not self._active:
                return QUEUED
            await self._wait(None, None)
            return None
        state, timer = self._log.state, None
        # After damage to the journal, nothing runs until the user has said so.
        request = next((one for one in state.requests if one.kind == "unrecorded"), None)
        if request and request.approved is not None:
            await self._perform(use_answer(state, request))
            return None
        if running := left_over(state):  # first, or a retry would run beside its last attempt
            await self._perform(actions.CloseCommands(running))
            return None
        if state.to_commit and not request:  # first, or it would hold the next task's work too
            await commits.commit_ended_tasks(self._run)
            return None
        if not request and (added := repair(state)):
            await self._perform(added)
            return None
        if not request:
            self._start_tasks()
            request = self._prompt.still_open(state) or blocking_request(state)
            timer = self._scheduler.next_timer(state)
        if not self._active:
            await self._run.protection.catch_up()
        if not (self._active or self._paused or request or timer):
            await self._prompt.close()
            return await self._when_no_task_is_left()
        self._stop.check()
        if self._paused and not self._active:
            raise self._most_urgent_pause(request)
        if not await self._prompt.show(request):
            await self._wait(request, timer)
        return None

    async def _when_no_task_is_left(self) -> Stop | None:
        state = self._log.state
        is_checked = self._inputs_checked_for is state.tasks
        match action := next_agent_action(state, self._now(), inputs_checked=is_checked):
            case Stop():
                return action
            case Wait(until=due):
                await self._waiter.sleep_toward(due or self._now(), "schedule", "the next cycle")
                await self._poll()
            case (
                actions.PlanGoal() | actions.Look()
            ):  # in a coroutine, so that the inbox is still read
                self._stop.check()
                self._active[_PLANNING] = asyncio.create_task(self._perform(action))
            case actions.CheckInputs():
                await self._perform(action)
                self._inputs_checked_for = self._log.state.tasks
            case actions.EndCycle(ending, ended) if self._waiter.no_wait:
                await self._perform(action)
                if ending.status == "failed":
                    return ending
                # Even if the next is due: cycles that overrun would never let it exit.
                raise NotReadyError.until("schedule", "the next cycle", ended.next_at)
            case _:
                await self._perform(action)
        return None

    async def _end_skipped_commands(self) -> None:
        """End the commands of skipped tasks, which would not see the --skip while they wait."""
        if self._revisions_seen != (state := self._log.state).revisions_made:
            self._revisions_seen = state.revisions_made
            skipped = (task for task in state.tasks.in_progress() if task.skip_reason)
            await asyncio.gather(
                *(commands.cancel(self._run, task.job) for task in skipped if task.job)
            )

    def _start_tasks(self) -> None:
        state, busy = self._log.state, self._active.keys() | self._paused.keys()
        ready = self._scheduler.ready(state, self._now(), busy)
        for task in islice(ready, max(state.options.parallel - len(busy), 0)):
            self._stop.check()
            self._active[task.id] = asyncio.create_task(
                self._work_on(task.id, state.revisions_made)
            )

    def _collect_tasks(self) -> None:
        state = self._log.state
        if state.directions != self._directions:  # what was said may free a stuck task
            self._directions = state.directions
            self._release(*self._paused)
        paused = filter(None, map(state.tasks.get, self._paused))
        self._release(*(task.id for task in paused if task.skip_reason or task.status == "skipped"))
        for name in [name for name, work in self._active.items() if work.done()]:
            try:
                self._active.pop(name).result()
            except Interrupted:
                self._release(name)  # the stop request is still there, and ends this turn
            except (Pause, NotReadyError) as pause:
                if pause.reason == "held":
                    raise
                self._pause(name, pause)
            else:  # also retry the tasks that a provider's outage paused
                self._release(name, *(n for n, p in self._paused.items() if p.reason == "provider"))

    def _release(self, *names: str) -> None:
        for name in names:
            self._paused.pop(name, None)
            if name != _PLANNING:
                self._scheduler.reconsider(name)

    def _pause(self, name: str, pause: Pause | NotReadyError) -> None:
        is_new = all(pause.reason != other.reason for other in self._paused.values())
        self._paused[name] = pause
        if is_new and isinstance(pause, Pause) and self._active:
            text = f"Task {name} has paused ({pause.reason}), and the others go on. {pause}"
            self._log.notice(text, ev.Alert)

    def _most_urgent_pause(self, request: Request | None) -> Exception:
        """Pick the pause to report: one that needs the user comes before a wait."""
        pauses = [*self._paused.values(), *([_pause_for(request)] if request else [])]
        return min(pauses, key=lambda pause: (pause.exit_code, isinstance(pause, NotReadyError)))

    async def _wait(self, request: Request | None, timer: tuple[datetime, str] | None) -> None:
        asking = [self._prompt.answer] if self._prompt.answer else []
        if request and not asking:
            if not self._active and (self._waiter.no_wait or not timer):
                raise _pause_for(request)
            await self._announce_requests()
        elif not request:
            self._announced.clear()
        if timer and not (self._active or asking):
            await self._waiter.sleep_toward(timer[0], "wait", f"task {timer[1]}")
        else:
            futures: list[asyncio.Future[Any]] = [*self._active.values(), *asking]
            futures.append(self._stop.next_change())
            await asyncio.wait(futures, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        await self._poll()

    async def _announce_requests(self) -> None:
        """Tell of the requests that the run does not pause for, since nothing else would."""
        waiting = unanswered(self._log.state)
        self._announced &= {request.batch or request.number for request in waiting}
        for request in waiting:
            if (topic := request.batch or request.number) not in self._announced:
                self._announced.add(topic)
                await self._log.sync()  # so that it can be answered at once
                how = "--tell" if request.kind == "question" else "--approve or --deny"
                text = f"Request {request.number} waits for {how}, and the other tasks go on."
                self._log.notice(f"{text} {request.question}", ev.Alert)

    async def _poll(self) -> None:
        """Store what waiting tasks have recorded, and see that the agent is still ours."""
        interval = OWNERSHIP_SECONDS if self._log.is_synced else POLL_SECONDS / 2
        if time.monotonic() - self._polled_at >= interval:
            self._polled_at = time.monotonic()
            await self._log.before_effect()

    async def _let_tasks_finish(self) -> None:
        """Give running tools and commands their grace period, and record their results."""
        await self._prompt.close()
        while running := [work for work in self._active.values() if not work.done()]:
            self._stop.by_error()
            await asyncio.wait(running, timeout=POLL_SECONDS)
            if not self._stop.is_error:
                with suppress(Pause, OSError):  # closing the run meets these again
                    await self._run.inbox.read()
                    await self._poll()


async def perform(run: RunContext, action: Action) -> None:
    """Perform an action and those that follow from it, up to a `Record`, whose pause is raised."""
    while not isinstance(action, Record):
        action = await _effect(run, action)
    run.log.record(*action.events)
    if action.notice:
        run.log.notice(action.notice)
    if action.pause:
        raise action.pause


async def _effect(run: RunContext, action: actions.Effect) -> Action:
    match action:
        case actions.AskModel(task):
            return await steps.ask_model(run, task)
        case actions.CallTool(task, call):
            calling = tools.call_tool(run, task, call)
            has_a_span = call.name != "run_command"  # its job has the span
            return await (tools.traced(run, call, calling) if has_a_span else calling)
        case actions.FinishCall():
            return await tools.finish_call(run, action)
        case actions.RunCommand(task, job, call):
            running = commands.run_command(run, task, job, call)
            return await (tools.traced(run, call, running) if call else running)
        case actions.CheckCode():
            return await run.protection.check_code(action)
        case actions.CheckInputs():
            state = run.state
            revising = threads.run(lambda: revise(state, None, run.workspace.root))
            return Record((await run.waiter.wait(revising)).events)
        case actions.CheckCommand():
            return await commands.check_background(run, action)
        case actions.CloseCommands():
            return await commands.close_background(run, action.commands)
        case actions.CancelCommand(job, events):
            run.log.record(*events)
            await commands.cancel(run, job)
            return Record()
        case actions.Start(task):
            return await tasks.start(run, task)
        case actions.ListItems(sweep):
            return await tasks.list_items(run, sweep)
        case actions.PlanGoal():
            return await steps.plan_goal(run)
        case actions.Look(call):
            return await tools.look(run, call)
        case actions.EndCycle(ending, event):
            await tasks.save_report(run, ending)
            return Record([event])
        case _:
            assert_never(action)


def _pause_for(request: Request) -> Pause:
    return Pause("question" if request.kind == "question" else "approval", request.question)
