"""Commands that run while their task goes on: how they are started, checked and closed."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from agent.prompt import feedback
from agent.runtime.actions import Action, CallOutcome, CheckCommand, FinishCall, Record
from agent.runtime.decisions.commands import how_it_ended
from agent.state import events as ev
from agent.state.attempt import Job
from agent.state.background import Background, handle_of
from agent.state.clean import one_line
from agent.state.exits import Exit
from agent.state.model import AgentState, Call
from agent.state.task import Task
from agent.state.words import some_of


def after_start(task: Task, call: Call, job: Job) -> FinishCall:
    started = ev.BackgroundStarted(task_id=task.id, job=job)
    return FinishCall(task, call, feedback.STARTED.format(handle_of(job)), changes=[started])


def check(task: Task, call: Call, command: Background, seconds: float, now: datetime) -> Action:
    """A wait is stored first, so that it ends at its own time after a restart too."""
    if command.ended or not seconds:
        return CheckCommand(task, call, command)
    due, name = now + timedelta(seconds=seconds), command.job.name
    return Record([ev.WaitStarted(task_id=task.id, wake_at=due, seconds=seconds, job=name)])


def after_check(
    asked: CheckCommand, exit: Exit | None, output: str, offset: int, seconds: float
) -> FinishCall:
    """`exit` is None while it runs. `output` is what it has printed since the last check."""
    task, job = asked.task, asked.command.job
    status = _status(job, exit, is_stopping=asked.stop)
    is_first_report = not (asked.stop or asked.command.ended)
    is_partly_done = bool(exit and (exit.cut_off or exit.ended_early))
    read = ev.BackgroundRead(
        task_id=task.id,
        name=job.name,
        offset=offset,
        ended=bool(exit),
        outcome_unknown=is_partly_done and is_first_report,
    )
    outcome: CallOutcome = "error" if exit and not exit.succeeded and is_first_report else "ok"
    text = f"{handle_of(job)}: {status}\n{feedback.command_output(output) or 'No new output.'}"
    if is_partly_done:
        text = f"{text.rstrip()}\n{feedback.PARTLY_DONE}"
    return FinishCall(task, asked.call, text, outcome, seconds, [read], is_excerpt=True)


def left_over(state: AgentState) -> list[Background]:
    """Those whose attempt at a task has ended."""

    def is_current(one: Background) -> bool:
        task = state.tasks.get(one.task_id)
        return task is not None and task.status == "in_progress" and task.turn == one.turn

    return [one for one in state.background if not is_current(one)]


def after_closing(closed: list[Background], exits: Mapping[str, Exit | None]) -> Record:
    """`exits` has, by name, the jobs whose ends the model never saw."""
    unfinished = [
        f"{handle_of(job)} (`{one_line(job.command, 80)}`) of task {one.task_id}: "
        f"{_status(job, exit, is_stopping=True)}"
        for one in closed
        if (job := one.job).name in exits and not ((exit := exits[job.name]) and exit.succeeded)
    ]
    note = feedback.CLOSED.format(some_of(unfinished, longest=500)) if unfinished else ""
    return Record([ev.BackgroundClosed(names=tuple(one.job.name for one in closed), note=note)])


def _status(job: Job, exit: Exit | None, *, is_stopping: bool) -> str:
    if exit:
        return how_it_ended(exit, job)
    if is_stopping:
        return "was asked to stop, and has not ended yet"
    return "still running" if job.executor == "local" else "still queued or running"
