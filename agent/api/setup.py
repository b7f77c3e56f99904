"""Check all that a run was given, against what the agent remembers, before anything is written."""

import os
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from agent.api.config import Config
from agent.api.context_files import read_context_files
from agent.api.model_choice import in_place_of_the_mock, model_for_a_run
from agent.api.options import options_of, read_instructions
from agent.api.output import output_type_of
from agent.api.sandbox_choice import with_sandbox_chosen
from agent.clock import Clock
from agent.errors import UsageError
from agent.jobs.submission import check_executor
from agent.memory.names import user_name
from agent.memory.reranking import Reranker
from agent.plan.changes import revise
from agent.plan.plan_file import Plan, can_reread, is_a_stream, read_plan
from agent.runtime.setup import Setup
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner, one_line
from agent.state.context_files import ContextFiles
from agent.state.model import AgentState, Identity
from agent.state.next_run import BY_A_WORKER
from agent.state.options import Options
from agent.state.queries import is_planning, live_jobs
from agent.state.task import Definition, Task
from agent.state.tasks import Tasks
from agent.state.words import some_of
from agent.store.catalog import check_no_undo_is_open, check_user
from agent.tools.mcp.config import read_servers

MOST_GOAL_CHARACTERS = 100_000


def prepare(
    given: Config,
    clock: Clock,
    earlier: AgentState | None,
    inbox: Sequence[ev.Event],
    cleaner: Cleaner,
) -> Setup:
    settings = given.settings
    if earlier and given.user is not None:
        check_user(earlier, user_name(given.user))
    if earlier:
        check_no_undo_is_open(earlier)
    elif given.role in BY_A_WORKER:
        raise not_found(given.dir)
    given = _with_functions_noted(given, earlier)
    if output_type := output_type_of(given, earlier):
        given = replace(given, options=given.options | {"output_schema": output_type.schema})
    options = options_of(given, earlier, cleaner)
    settings.check_trust(options.root)
    remarks = [
        f"{name} is not hidden: its value is in this agent's path, options or plan."
        for name in cleaner.exempt
    ]

    if options.notify and "notify" not in given.options and given.role != "submit":
        remarks.append(
            "Notifications are off: their URL is a secret, and was not stored. "
            "Give --notify again, or put STAYER_NOTIFY in .env."
        )

    def is_present(option: str, name: str) -> bool:
        """A file that is only remembered may be gone; one that was just named may not."""
        path = options.root / name
        if not (is_there := option in given.options or can_reread(path)):
            fate = "was a pipe or a device" if is_a_stream(path) else "is gone"
            remarks.append(f"{path} {fate}; going on without rereading it.")
        return is_there

    plan, instructions, servers = None, earlier.instructions if earlier else "", {}
    # A worker runs what was queued: by now these files may have been rewritten for another agent.
    if given.role not in BY_A_WORKER:
        if options.plan and is_present("plan", options.plan):
            plan = read_plan(options.root / options.plan, cleaner)
        if options.instructions and is_present("instructions", options.instructions):
            instructions = cleaner.text(read_instructions(options.root / options.instructions))
    tool_files = [options.root / name for name in options.tools if is_present("tools", name)]
    if options.mcp and is_present("mcp", options.mcp):
        servers = read_servers(options.root / options.mcp, settings.variables, cleaner)

    goal = given.goal and cleaner.text(given.goal).strip()
    if not earlier and (secret := cleaner.secret_in(given.goal or "", by_shape=True)):
        remarks.append(f"The goal holds {secret}, which is redacted. The model cannot see it.")
    state = earlier or _initial_state(given, goal, plan, options, clock.now())
    if goal and goal != state.goals[0]:
        raise UsageError(
            f"Agent {state.identity.id} has another goal: {one_line(state.goals[0], 200)!r}. "
            "Choose another --id, or add to its goals with --tell."
        )
    revision = revise(state, plan, options.root)
    replacing = in_place_of_the_mock(given, state, options)
    revision = replace(revision, events=(*replacing, *revision.events))
    ahead = replay(state, [*revision.events, *inbox])
    if options.executor == "local" and (idle := _with_unused_resources(ahead)):
        remarks.append(f"With no executor, `resources` has no effect on {some_of(idle)}.")
    choice = model_for_a_run(given, ahead, options)
    remarks += choice.remarks if choice else ()
    context_files = ContextFiles()
    if options.context_files:
        context_files = cleaner.model(read_context_files(options.root, remarks.append))
    setup = Setup(
        given=given,
        state=state,
        options=options,
        choice=choice,
        instructions=instructions,
        context_files=context_files,
        revision=revision,
        remarks=remarks,
        tool_files=tool_files,
        servers=servers,
        reranker=Reranker(settings.stayer_reranker) if options.semantic and choice else None,
        output_type=output_type,
    )
    if given.role != "submit":  # a worker may have what this process lacks
        _check_executors(ahead, options)
        if choice and (tool_files or given.functions) and options.deps and given.deps is None:
            id = state.identity.id
            raise UsageError(f"Agent {id} was given `deps` for its tools. Pass it again.")
    return with_sandbox_chosen(setup, ahead)


def not_found(dir: Path) -> UsageError:
    return UsageError(f"It is neither in {dir} nor in a --mirror of this worker.")


def _with_functions_noted(given: Config, earlier: AgentState | None) -> Config:
    """A person who resumes without them is told so. A worker has nobody to tell."""
    had_some = bool(earlier and earlier.options.functions)
    if given.role in BY_A_WORKER:
        if had_some and not given.functions:
            raise UsageError("Its tools are Python functions. Run it with Worker(tools=...).")
        return given  # a worker's own functions go to every agent, needed or not
    has_some = bool(given.functions) or (had_some and given.role == "submit")
    return replace(given, options=given.options | {"functions": has_some})


def _check_executors(state: AgentState, options: Options) -> None:
    left = [task for task in state.tasks.values() if not task.done or options.every]
    named = {task.definition.executor or options.executor for task in left}
    named |= {job.executor for job in live_jobs(state)}
    named |= {options.executor} if is_planning(state) else set()
    for name in sorted(named - {"local"}):
        check_executor(name)


def _with_unused_resources(state: AgentState) -> list[str]:
    left = (task.definition for task in state.tasks.values() if not (task.done or task.parent))
    return [task.id for task in left if task.resources and not task.executor]


def _initial_state(
    given: Config, goal: str | None, plan: Plan | None, options: Options, now: datetime
) -> AgentState:
    if not (goal := goal or (plan.source.goal if plan else None)):
        raise UsageError("A new agent needs a goal or a plan.")
    if len(goal) > MOST_GOAL_CHARACTERS:
        raise UsageError("The goal is over the limit of 100,000 characters.")
    user, nonce = user_name(given.user), os.urandom(8).hex()
    identity = Identity(id="", user=user, created_at=now, nonce=nonce)
    fields = {"tasks": [], "findings": {}, "transcript": (), "options": options}
    state = AgentState.model_validate(
        {"identity": identity, "updated_at": now, "goals": [goal], **fields}
    )
    if not given.chat:
        return state
    turn = Task(Definition(id="turn", description="Reply to the user", role="chat"))
    return replace(state, tasks=Tasks([turn]), goals_planned=1, requests_made=given.requests_made)
