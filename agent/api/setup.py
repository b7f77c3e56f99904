"""Check all that a run was given, against what the agent remembers, before anything is written."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from agent.api.config import Config
from agent.api.context_files import read_context_files
from agent.api.options import in_place_of_the_mock, model_for_a_run, options_of, read_instructions
from agent.common.documents import read_json
from agent.common.errors import UsageError
from agent.common.redaction import Redactor
from agent.common.text import one_line, some_of
from agent.common.threads import Clock
from agent.common.times import parse_deadline
from agent.jobs.batch import check_executor
from agent.memory.recall import Reranker
from agent.memory.records import user_name
from agent.runtime.plan_changes import revise
from agent.runtime.plan_file import Plan, can_reread, is_a_stream, read_plan
from agent.runtime.setup import Setup, sandbox_of
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.model import AgentState, ContextFiles, Identity
from agent.state.options import Options
from agent.state.queries import confines_the_run, is_planning, live_jobs, needs_a_model
from agent.state.readiness import BY_A_WORKER
from agent.state.task import Definition, Task, Tasks
from agent.store.catalog import check_no_undo_is_open, check_user
from agent.tools.context import OutputType
from agent.tools.mcp_config import read_servers
from agent.workspace.hiding import Hiding

MOST_GOAL_CHARACTERS = 100_000
LARGEST_SCHEMA = 100_000  # characters


def prepare(
    given: Config,
    clock: Clock,
    earlier: AgentState | None,
    inbox: Sequence[ev.Event],
    redactor: Redactor,
) -> Setup:
    settings = given.settings
    if earlier and given.user is not None:
        check_user(earlier, user_name(given.user))
    if earlier:
        check_no_undo_is_open(earlier)
    elif given.role in BY_A_WORKER:
        raise not_found(given.dir)
    given = _with_the_deadline(_with_functions_noted(given, earlier), clock.now())
    if output_type := _output_type_of(given, earlier):
        given = replace(given, options=given.options | {"output_schema": output_type.schema})
    options = options_of(given, earlier, redactor)
    settings.check_trust(options.origin)
    remarks = [
        f"{name} is not hidden: its value is in this agent's path, options or plan."
        for name in redactor.exempt
    ]

    if options.notify and "notify" not in given.options and given.role != "submit":
        remarks.append(
            "Notifications are off: their URL is a secret, and was not stored. "
            "Give --notify again, or put STAYER_NOTIFY in .env."
        )

    def is_present(option: str, name: str) -> bool:
        """Return whether to read an option's file. One that is only remembered may be gone."""
        path = options.root / name
        if not (is_there := option in given.options or can_reread(path)):
            fate = "was a pipe or a device" if is_a_stream(path) else "is gone"
            remarks.append(f"{path} {fate}; going on without rereading it.")
        return is_there

    plan, instructions, servers = None, earlier.instructions if earlier else "", {}
    # A worker runs what was queued: by now these files may have been rewritten for another agent.
    if given.role not in BY_A_WORKER:
        if options.plan and is_present("plan", options.plan):
            plan = read_plan(options.root / options.plan, redactor)
        if options.instructions and is_present("instructions", options.instructions):
            instructions = redactor.text(read_instructions(options.root / options.instructions))
    tool_files = [options.root / name for name in options.tools if is_present("tools", name)]
    if options.mcp and is_present("mcp", options.mcp):
        root = options.root
        servers = read_servers(root / options.mcp, root, settings, redactor, remarks.append)

    goal = given.goal and redactor.text(given.goal).strip()
    if not earlier and (secret := redactor.secret_in(given.goal or "", by_shape=True)):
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
    hiding = Hiding(options)
    remarks += hiding.remarks()
    options = replace(options, hidden_targets=tuple(sorted(map(redactor.text, hiding.targets))))
    context_files = ContextFiles()
    if options.context_files:
        # Once a model has worked here, a new AGENTS.md may be its own, or one that it has fetched.
        may_search = choice and (not state.usage.steps or "context_files" in given.options)
        nested = None if may_search else state.context_files.nested
        found = read_context_files(options.root, nested, hiding, remarks.append)
        context_files = redactor.model(found)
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
        hiding=hiding,
    )
    if given.role != "submit":  # a worker may have what this process lacks
        _check_executors(ahead, options)
        if choice and (tool_files or given.functions) and options.deps and given.deps is None:
            id = state.identity.id
            raise UsageError(f"Agent {id} was given `deps` for its tools. Pass it again.")
    return _with_sandbox_chosen(setup, ahead)


def not_found(dir: Path) -> UsageError:
    return UsageError(f"It is neither in {dir} nor in a --mirror of this worker.")


def _with_functions_noted(given: Config, earlier: AgentState | None) -> Config:
    """Note whether the agent has function tools, or refuse a worker that lacks them."""
    had_some = bool(earlier and earlier.options.functions)
    if given.role in BY_A_WORKER:
        if had_some and not given.functions:
            raise UsageError("Its tools are Python functions. Run it with Worker(tools=...).")
        return given  # a worker's own functions go to every agent, needed or not
    has_some = bool(given.functions) or (had_some and given.role == "submit")
    return replace(given, options=given.options | {"functions": has_some})


def _with_the_deadline(given: Config, now: datetime) -> Config:
    """Turn --until into a date and time, so that a resume does not move it."""
    if given.options.get("until") in (None, "off"):
        return given
    try:
        until = parse_deadline(given.options["until"], now)
    except ValueError as error:
        raise UsageError(f"Bad option until: {error}.") from None
    return replace(given, options=given.options | {"until": until, "until_given_at": now})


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


def _output_type_of(given: Config, earlier: AgentState | None) -> OutputType | None:
    """Return the shape that the result must have: the given one, or else the remembered one."""
    if given.output_type is not None:
        output = OutputType.of_type(given.output_type)
    elif given.output_schema is not None:
        output = OutputType.of_schema(_schema(given.output_schema))
    elif earlier and earlier.options.output_schema is not None:
        return OutputType(earlier.options.output_schema)
    else:
        return None
    if earlier and (stored := earlier.recovery.output) and not earlier.options.every:
        try:
            output.parse(stored)
        except ValueError as error:
            raise UsageError(
                f"The stored result of {earlier.identity.id} does not fit this output_type or "
                f"--output-schema ({error}). Resume without it, or --redo its last task."
            ) from None
    return output


def _schema(given: object) -> dict[str, Any]:
    found = read_json(Path(given)) if isinstance(given, str) else given
    try:
        if not isinstance(found, Mapping):
            raise TypeError('it is no object such as {"type": "number"}')
        if len(text := json.dumps(dict(found), allow_nan=False)) > LARGEST_SCHEMA:
            raise ValueError(f"it is over the limit of {LARGEST_SCHEMA:,} characters")
    except (TypeError, ValueError) as error:
        raise UsageError(f"--output-schema is not a usable JSON Schema: {error}.") from None
    schema: dict[str, Any] = json.loads(text)
    return schema


def _with_sandbox_chosen(setup: Setup, ahead: AgentState) -> Setup:
    """Decide whether the run has the sandbox, given the state as the run will find it."""
    options, remarks = replace(setup.options, default_sandbox="off"), list[str]()
    tasks = [task.latest for task in ahead.tasks.named(ahead.tasks.graph.top_level)]
    is_chosen = options.sandbox or any(task.sandbox for task in tasks)
    if options.sandbox is None and _is_on_by_default(setup, ahead):
        options = replace(options, default_sandbox="on")
    if options.hide and not options.has_sandbox:
        raise UsageError("--hide needs the sandbox, which is off. Add --sandbox, or --hide off.")
    if setup.given.role != "submit":  # a worker finds its own
        if options.hide and (obstacle := sandbox_of(setup).obstacle()):
            raise UsageError(f"--hide needs the sandbox, so nothing was run: {obstacle}")
        if is_chosen:
            sandbox_of(setup).probe()
        elif options.has_sandbox and (obstacle := sandbox_of(setup).obstacle()):
            options = replace(options, default_sandbox="unavailable")
            remarks.append(f"There is no sandbox, so a model's commands need approval: {obstacle}")
    if setup.given.options.get("network") and not is_chosen and options.default_sandbox == "off":
        if not (options.hosts and needs_a_model(ahead)):
            raise UsageError("--network widens the sandbox, and there is none. Add --sandbox.")
        remarks.append("There is no sandbox, so --network limits only fetch_url, and no command.")
    if ahead.granted_hosts:
        remarks.append(f"Hosts that were allowed on request: {some_of(ahead.granted_hosts, 20)}.")
    if options.sandbox and (free := [t.id for t in tasks if t.sandbox is False and not t.added_by]):
        remarks.append(f"The plan puts these outside the sandbox: {some_of(free)}.")
    own = [t.id for t in tasks if t.run and not (t.added_by or confines_the_run(options, t))]
    if options.hide and own:
        remarks.append(
            f"These can read hidden files, and a model sees their output: {some_of(own)}."
        )
    return replace(setup, options=options, remarks=[*remarks, *setup.remarks])


def _is_on_by_default(setup: Setup, ahead: AgentState) -> bool:
    """Return whether the agent uses a real model and may run a command, and so gets a sandbox."""
    if setup.options.hide and not (setup.given.chat and setup.options.offers("run_command")):
        return setup.given.settings.stayer_sandbox != "off"
    if setup.given.chat:  # it keeps no file history, so its commands must go on needing approval
        return False
    if setup.given.settings.stayer_sandbox == "off" or not _may_run_commands(setup.options, ahead):
        return False
    if connection := setup.choice.connection if setup.choice else ahead.connection:
        return connection.provider not in ("mock", "scripted")
    return setup.given.role == "submit" and not setup.given.scripted and needs_a_model(ahead)


def _may_run_commands(options: Options, state: AgentState) -> bool:
    has_own = any(task.latest.run or task.latest.check for task in state.tasks.values())
    return bool(options.offers("run_command") or options.check or has_own)
