"""The model's plan for a goal becomes tasks. A plan that is wrong goes back with its fault."""

from collections.abc import Container
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator

from agent.errors import Pause, explain
from agent.llm.interface import Reply
from agent.llm.schema_calls import loads_reply
from agent.prompt import feedback
from agent.prompt.planning import LOOKING_TOOLS, has_budget_to_look
from agent.runtime.actions import Record
from agent.state import events as ev
from agent.state.clean import Cleaner, shorten
from agent.state.model import AgentState, Call
from agent.state.queries import messages_of, unused_id
from agent.state.task import Definition

LONGEST_DESCRIPTION = 4000
TRIES = 4
MOST_TASKS = 200


class _Step(BaseModel, defer_build=True):
    description: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=LONGEST_DESCRIPTION)
    ]
    after: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_string(cls, given: Any) -> Any:
        return {"description": given} if isinstance(given, str) else given


class _Plan(BaseModel, defer_build=True):
    tasks: list[_Step] = Field(min_length=1, max_length=MOST_TASKS)


def refusal_to_look(state: AgentState, call: Call, tools: Container[str], room: int) -> str:
    """Empty if the planner's call is to run."""
    if call.name not in (allowed := [name for name in LOOKING_TOOLS if name in tools]):
        return feedback.ONLY_LOOKING.format(", ".join(allowed))
    if call.fault:
        return feedback.UNUSABLE_CALL.format(call.fault)
    return "" if has_budget_to_look(state, room) else feedback.NO_ROOM_TO_LOOK


def after_plan(state: AgentState, reply: Reply) -> Record:
    """`state` has the reply."""
    try:
        return Record([ev.Planned(tasks=_tasks(state, _read(reply)))])
    except ValueError as error:
        fault = explain(error) if isinstance(error, ValidationError) else str(error)
    tries = sum(one.role == "assistant" and not one.calls for one in messages_of(state, None))
    stuck = Pause("stuck", f"The model gave no valid plan in {TRIES} tries: {fault}")
    return Record(
        [ev.Prompted(task_id=None, text=feedback.BAD_PLAN.format(fault))],
        "A content filter stopped the model's plan." if reply.filtered else "",
        None if tries % TRIES else stuck,
    )


def _read(reply: Reply) -> _Plan:
    if reply.filtered:
        raise ValueError("the provider's content filter stopped it")
    try:
        found = loads_reply(reply.text)
    except ValueError as error:
        if reply.cut_off:
            raise ValueError("it was cut off, so make it shorter") from None
        raise ValueError(f"it is not JSON ({error})") from None
    return _Plan.model_validate(Cleaner().value(found))


def _tasks(state: AgentState, plan: _Plan) -> tuple[Definition, ...]:
    tasks: list[Definition] = []
    for place, step in enumerate(plan.tasks):
        after: tuple[str, ...] = (tasks[-1].id,) if tasks else ()
        if step.after is not None and state.options.parallel > 1:
            if not all(1 <= number <= place for number in step.after):
                raise ValueError(f"`after` of task {place + 1} should name only earlier tasks")
            after = tuple(tasks[number - 1].id for number in step.after)
        name, description = unused_id(state, place), step.description
        if state.quirks.small and len(plan.tasks) == 1:  # its rewording loses and invents details
            description = shorten(state.goals[state.goals_planned], LONGEST_DESCRIPTION)
        tasks.append(Definition(id=name, description=description, after=after, source="model"))
    return tuple(tasks)
