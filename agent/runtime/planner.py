"""The model plans a goal as structured output. A plan that is wrong goes back with its fault."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator

from agent.errors import Pause, explain
from agent.llm.context import size_of
from agent.llm.interface import ContextOverflowError, Prompt, PromptFilteredError, Reply
from agent.llm.schema_calls import loads_reply, tight
from agent.prompt import task as prompt
from agent.runtime.background import about_the_user
from agent.runtime.compaction import shrink
from agent.runtime.consult import calls_by_schema, connect, consult, replied
from agent.runtime.filtering import after_filtered_prompt
from agent.runtime.session import Session
from agent.state import events as ev
from agent.state.model import AgentState, Message, Task
from agent.state.queries import messages_of, unused_id

TRIES = 4
MOST_TASKS = 200

# Without examples, a small model splits a one-line goal into eight tasks, and garbles each.
_EXAMPLES = (
    ["When does the shop close, going by hours.txt?"],
    ["Build the site with `make html`.", "Write a summary of CHANGES.md to news.txt."],
    ["Read book.txt and copy the author's name into author.txt."],
)


class _Step(BaseModel):
    description: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4000)
    ]
    after: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_string(cls, given: Any) -> Any:
        return {"description": given} if isinstance(given, str) else given


class _Plan(BaseModel):
    tasks: list[_Step] = Field(min_length=1, max_length=MOST_TASKS)


async def plan(session: Session) -> None:
    await connect(session)
    now, room = session.backends.clock.now(), session.context.room
    request = prompt.planning_request(session.state, session.workspace, now, room)
    if not messages_of(session.state, None):
        session.record(ev.Prompted(task_id=None, text=request))
    state = session.state
    request_message, *corrections = messages_of(state, None)
    if session.context.shrunk:  # the stored request was made for a larger window
        request_message = replace(request_message, content=request)
    # Without reasoning, which a server may refuse and needs only along with tool calls.
    last_try = (replace(message, native=None) for message in corrections[-2:])
    ask = Prompt(
        "plan",
        prompt.planning_system(state, session.tools, about_the_user(session, None), room=room),
        [*_examples(state), request_message, *last_try],
        schema=_schema(together=state.options.parallel > 1),
        goal=state.goals[state.goals_planned],
    )
    try:
        reply, usage = await consult(session, ask)
    except ContextOverflowError as overflow:
        return shrink(session, size_of(ask), session.context.window, overflow)
    except PromptFilteredError as error:
        return after_filtered_prompt(session, None, error)
    session.context.overflows = 0
    session.record(replied(session, None, reply, usage))
    try:
        session.record(ev.Planned(tasks=_tasks(session.state, _read(session, reply))))
    except ValueError as error:
        fault = explain(error) if isinstance(error, ValidationError) else str(error)
        text = f"That plan cannot be used: {fault}. Reply with the corrected JSON alone."
        session.record(ev.Prompted(task_id=None, text=text))
        if (len(corrections) // 2 + 1) % TRIES == 0:
            raise Pause(
                "stuck", f"The model gave no valid plan in {TRIES} tries: {fault}"
            ) from None


def _schema(*, together: bool) -> dict[str, Any]:
    def record(**fields: object) -> dict[str, Any]:
        strict = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields, **strict}

    after = {"after": {"type": "array", "items": {"type": "integer"}}} if together else {}
    task = record(description={"type": "string"}, **after)
    return record(tasks={"type": "array", "minItems": 1, "items": task})


def _examples(state: AgentState) -> Iterator[Message]:
    for tasks in _EXAMPLES if calls_by_schema(state) else ():
        planned = tight({"tasks": [{"description": task} for task in tasks]})
        yield Message(task_id=None, role="user", content=f"Plan this goal: {' '.join(tasks)}")
        yield Message(task_id=None, role="assistant", content=planned)


def _read(session: Session, reply: Reply) -> _Plan:
    if reply.filtered:
        session.ledger.notice("A content filter stopped the model's plan.")
        raise ValueError("the provider's content filter stopped it")
    try:
        found = loads_reply(reply.text)
    except ValueError as error:
        cause = (
            "it was cut off, so make it shorter" if reply.cut_off else f"it is not JSON ({error})"
        )
        raise ValueError(cause) from None
    return _Plan.model_validate(session.ledger.cleaner.value(found))


def _tasks(state: AgentState, plan: _Plan) -> tuple[Task, ...]:
    tasks: list[Task] = []
    for place, step in enumerate(plan.tasks):
        after: tuple[str, ...] = (tasks[-1].id,) if tasks else ()
        if step.after is not None and state.options.parallel > 1:
            if not all(1 <= number <= place for number in step.after):
                raise ValueError(f"`after` of task {place + 1} should name only earlier tasks")
            after = tuple(tasks[number - 1].id for number in step.after)
        name = unused_id(state, place)
        tasks.append(Task(id=name, description=step.description, after=after, source="model"))
    return tuple(tasks)
