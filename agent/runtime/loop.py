"""The loop: plan what is unplanned, then work through the tasks that are ready."""

from agent.runtime.crew import Crew
from agent.runtime.cycles import go_round
from agent.runtime.planner import plan
from agent.runtime.session import Session
from agent.state import events as ev
from agent.state.model import AgentState, Stop, Task
from agent.state.queries import is_finished, is_planning, to_retry, unused_id
from agent.state.words import some_of


async def drive(session: Session) -> Stop:
    while True:
        await Crew(session).work_through()
        state = session.state
        if state.unheard and not state.options.every and is_finished(state):
            session.record(ev.GoalsAdded())
        elif is_planning(state):
            session.stop.check()
            await plan(session)
        elif _goal_is_unchecked(state):  # the last task was skipped, or --check is new
            check = Task(id=unused_id(state), description="Check the goal", run=state.options.check)
            session.record(ev.TaskAdded(task=check))
        else:
            every, ending = state.options.every, _ending(state)
            if stop := await go_round(session, every, ending) if every else ending:
                return stop


def _goal_is_unchecked(state: AgentState) -> bool:
    return state.options.check not in (None, state.goal_checked) and is_finished(state)


def _ending(state: AgentState) -> Stop:
    if is_finished(state):
        return Stop(status="completed", reason="done", exit_code=0)
    failed = [name for name in to_retry(state) if state.tasks[name].parent is None]
    blocked = sum(task.status == "pending" for task in state.tasks.values())
    detail = f"Failed: {some_of(failed, 10)}." if failed else "The tasks left wait for each other."
    if failed and blocked:
        detail += f" Not run, for that reason: {blocked} more."
    return Stop(status="failed", reason="task", detail=detail, exit_code=1)
