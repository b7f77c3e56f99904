"""Move a task on by one action. Its state alone decides which, so resuming is no special case."""

from agent import threads
from agent.plan import inputs
from agent.runtime.approvals import asking, start_request
from agent.runtime.calls import advance_calls, is_out_of_time
from agent.runtime.commands import await_job, check_job_limit, how_it_ended, start_job
from agent.runtime.cut_off import record_cut_off, record_early_end, rerun_request
from agent.runtime.session import Session
from agent.runtime.steps import take_step
from agent.runtime.sweeps import advance_sweep
from agent.state import directions
from agent.state import events as ev
from agent.state.items import checks_each_item
from agent.state.model import AgentState, Ending, Request, Task, Work
from agent.state.order import awaited
from agent.state.queries import open_calls
from agent.state.revision import anew
from agent.tools.quoting import with_item

RESULT_BYTES = 2000  # of the end of a command's output
MOST_FAILED_CHECKS = 3
SHORTENED = (
    "What you have told this agent no longer fits the model's window. The prompt has the newest "
    "of it and excerpts of the rest, and the model can read the whole."
)


async def advance(session: Session, task: Task) -> None:
    state, work = session.state, task.work
    if task.status != "in_progress" or work is None:
        return _follow_the_plan(session, task) if task.revised else await _start(session, task)
    for request in state.requests:
        if request.task_id == task.id and request.call_id is None:
            return await settle(session, request)
    if calls := open_calls(state, task.id):
        return await advance_calls(session, task, work, calls)
    if work.ending:
        return await _conclude(session, task, work, work.ending)
    if task.foreach is not None:
        return advance_sweep(session, task, work)
    if task.run:
        return await _run(session, task, work, task.run)
    if is_out_of_time(task):
        return _fail(session, task, f"The task timed out after {task.timeout:g} s.")
    await take_step(session, task)
    if not directions.is_whole(session.state, session.context.room):
        session.notice_once("directions", SHORTENED)


def is_waiting(session: Session, task: Task) -> bool:
    """For a person, a timer or its members, so that the crew must say when it goes on."""
    state, work = session.state, task.work or Work()
    if work.wake_at or (work.sweep == "released" and not work.ending):
        return True
    return bool(state.requests) and any(request.task_id == task.id for request in awaited(state))


async def settle(session: Session, request: Request) -> None:
    """An answered request about a task as a whole: yes goes on, and no skips the task."""
    session.record(ev.AnswerUsed(number=request.number))
    task = session.state.tasks.get(request.task_id or "")
    if task and request.approved and request.kind == "command" and task.foreach is not None:
        session.record(ev.Released(task_id=task.id))
    if task and not request.approved and not task.done:
        result = f"Skipped by the person. {request.reason}".strip()
        session.record(ev.TaskFinished(task_id=task.id, status="skipped", result=result))
        await _end_job(session, task)


async def _start(session: Session, task: Task) -> None:
    await _end_job(session, task)  # one can be left if a hand edit reset the task
    if task.run and task.foreach is None:
        check_job_limit(session.state)
    read = await _read_inputs(session, task)
    dropped = _added_earlier(session.state, task)
    session.record(ev.TaskStarted(task_id=task.id, read=read, dropped=dropped))
    if again := rerun_request(session.state, task):
        session.record(asking(session.state, kind="rerun", task_id=task.id, **again))
    elif ask := start_request(session.state, task):
        session.record(asking(session.state, kind="command", task_id=task.id, **ask))


def _added_earlier(state: AgentState, task: Task) -> tuple[str, ...]:
    """They waited for an attempt that never completed, and the next one adds its own."""
    tasks = state.tasks.values() if task.attempts and task.run is None else ()
    return tuple(one.id for one in tasks if one.added_by == task.id and not one.attempts)


def _follow_the_plan(session: Session, task: Task) -> None:
    """What starts again does so as the plan file has it now."""
    sweep = session.state.tasks.get(task.parent or "")
    if task.revised == "removed" or (sweep and sweep.status == "skipped"):
        why = "It has left the plan." if task.revised == "removed" else "Its sweep was skipped."
        return session.record(ev.TaskFinished(task_id=task.id, status="skipped", result=why))
    return session.record(ev.TasksReopened(task_ids=(task.id,), revised=True))


async def _read_inputs(session: Session, task: Task) -> tuple[str, ...]:
    if not task.inputs or task.foreach is not None:
        return ()
    confined = task.source == "model"
    read = await session.attend(
        threads.run(
            lambda: tuple(inputs.digest(session.root, name, confined) for name in task.inputs)
        )
    )
    for name, digest in zip(task.inputs, read, strict=True):
        if digest == inputs.MISSING:
            file = "file in the workspace" if confined else "file"
            text = f"Warning: no {file} matches {name}, an input of {task.parent or task.id}."
            session.notice_once(task.parent or text, text)
    return read


async def _end_job(session: Session, task: Task) -> None:
    if task.work and task.work.job:
        session.ledger.before_effect()
        await session.jobs.cancel([task.work.job])


async def _run(session: Session, task: Task, work: Work, command: str) -> None:
    if work.job is None and task.revised:
        return _follow_the_plan(session, task)
    if work.job is None and task.stale:  # it will read its inputs as they are now
        read = await _read_inputs(session, task)
        return session.record(ev.TaskStarted(task_id=task.id, read=read))
    try:
        command = _for_its_item(task, command)
    except (LookupError, ValueError) as error:  # the plan has changed since its sweep was listed
        return _fail(session, task, f"Its item does not fit the command: {error}.")
    if ran := await _command(session, task, work, command, is_check=False):
        succeeded, output = ran
        ending = Ending(status="completed" if succeeded else "failed", result=output)
        session.record(ev.EndingProposed(task_id=task.id, ending=ending))
    return None


def _for_its_item(task: Task, command: str) -> str:
    return with_item(command, task.item) if task.parent else command


async def _conclude(session: Session, task: Task, work: Work, ending: Ending) -> None:
    if ending.status == "failed":
        return _fail(session, task, ending.result)
    try:
        checks = [one for one in _checks(session.state, task) if one not in work.checks_passed]
    except (LookupError, ValueError) as error:
        return _fail(session, task, f"Its item does not fit the check: {error}.")
    if not checks and not work.job:
        return session.record(
            ev.TaskFinished(task_id=task.id, status="completed", result=ending.result)
        )
    check = work.job.command if work.job else checks[0]
    if not (ran := await _command(session, task, work, check, is_check=True)):
        return None
    passed, output = ran
    session.record(ev.Checked(task_id=task.id, command=check, passed=passed, output=output))
    if passed:
        return None
    verdict = f"The check `{check}` failed: {output}"
    if task.run or task.foreach is not None or work.checks_failed + 1 >= MOST_FAILED_CHECKS:
        return _fail(session, task, verdict)
    text = f"The task is not complete. {verdict}\nMend that, then call mark_task_complete again."
    return session.record(ev.Prompted(task_id=task.id, text=text))


def _checks(state: AgentState, task: Task) -> list[str]:
    """The goal's check falls to the last task, whose model can still mend what it finds."""
    for_members = task.foreach is not None and checks_each_item(task)
    checks = [_for_its_item(task, task.check)] if task.check and not for_members else []
    of_goal = state.options.check
    if of_goal and of_goal != task.run and all(t.done or t is task for t in state.tasks.values()):
        checks.append(of_goal)
    return checks


async def _command(
    session: Session, task: Task, work: Work, command: str, *, is_check: bool
) -> tuple[bool, str] | None:
    """Whether the task's own command succeeded, and its output; None while it has not ended."""
    if work.job is None:
        start_job(session, task, command, task.timeout, is_check=is_check)
        return None
    exit = await await_job(session, task, work.job)
    if exit.cut_off:
        record_cut_off(session, task, work, work.job, exit)
        return None
    if exit.ended_early and task.run and task.foreach is None:
        record_early_end(session, task, work.job, exit)
    output = (await session.jobs.output(work.job, exit, RESULT_BYTES, head_share=0)).strip()
    verdict = "" if exit.succeeded else how_it_ended(exit, work.job)
    return exit.succeeded, f"{verdict}\n{output}".strip()


def _fail(session: Session, task: Task, result: str) -> None:
    if task.revised == "removed":
        result = f"It has left the plan. {result}"
        session.record(ev.TaskFinished(task_id=task.id, status="skipped", result=result))
    elif task.foreach is None and task.retries_used < anew(task).retries:  # members have theirs
        session.record(ev.TaskRetried(task_id=task.id, result=result))
    else:
        session.record(ev.TaskFinished(task_id=task.id, status="failed", result=result))
