"""The loop: plan what is unplanned, then work through the tasks that are ready."""

from agent.run.cycles import go_round
from agent.run.planner import plan
from agent.run.session import Session
from agent.run.tasks import advance, settle
from agent.state import events as ev
from agent.state.model import AgentState, Stop, Task
from agent.state.queries import is_finished, is_planning, next_task, unused_id


async def drive(session: Session) -> Stop:
    current: str | None = None
    while True:
        session.read_mail()
        session.ledger.between_steps()
        state = session.state
        task = state.tasks.get(current or "")
        if task is None or task.status != "in_progress":
            task = next_task(state)
        current = task.id if task else None
        if state.unheard and state.connection and not state.options.every and is_finished(state):
            session.record(ev.GoalsAdded())
            continue
        doubt = next((request for request in state.requests if request.kind == "unrecorded"), None)
        if not (doubt or task or is_planning(state) or _goal_is_unchecked(state)):
            every, ending = state.options.every, _ending(state)
            if stop := await go_round(session, every, ending) if every else ending:
                return stop
            continue
        session.stop.check()
        if doubt:
            await settle(session, doubt)
        elif task:
            await advance(session, task)
        elif is_planning(state):
            await plan(session)
        else:  # the last task was skipped, or --check is new
            check = Task(id=unused_id(state), description="Check the goal", run=state.options.check)
            session.record(ev.TaskAdded(task=check))


def _goal_is_unchecked(state: AgentState) -> bool:
    return state.options.check not in (None, state.goal_checked) and is_finished(state)


def _ending(state: AgentState) -> Stop:
    if is_finished(state):
        return Stop(status="completed", reason="done", exit_code=0)
    failed = [task.id for task in state.tasks.values() if task.status == "failed"]
    blocked = sum(task.status == "pending" for task in state.tasks.values())
    detail = (
        f"Failed: {', '.join(failed[:10])}." if failed else "The tasks left wait for each other."
    )
    if failed and blocked:
        detail += f" Not run, for that reason: {blocked} more."
    return Stop(status="failed", reason="task", detail=detail, exit_code=1)
