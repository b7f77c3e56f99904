"""Check all that a run was given, against what the agent remembers, before anything is written."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from agent.api.config import Config
from agent.api.context_files import read_context_files
from agent.clock import Clock
from agent.errors import UsageError, explain
from agent.fs import read_text
from agent.jobs.submission import check_executor
from agent.llm import mock
from agent.llm.prices import priced
from agent.llm.providers import MOCK, Choice, choose
from agent.memory.names import user_name
from agent.plan.changes import revise
from agent.plan.plan_file import Plan, can_reread, is_a_stream, read_plan
from agent.protection.patterns import as_pattern
from agent.runtime import Setup, sandbox_of
from agent.settings import Settings, workspace_secrets
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner, one_line
from agent.state.context_files import ContextFiles
from agent.state.model import AgentState, Identity
from agent.state.options import Options, Provider
from agent.state.queries import is_planning, live_jobs, tasks_for_a_model
from agent.state.words import some_of
from agent.store.catalog import check_no_undo_is_open, check_user
from agent.tools.mcp.config import read_servers
from agent.tools.mcp.entry import Entry

MOST_INSTRUCTION_BYTES = MOST_GOAL_CHARACTERS = 100_000
_OF_A_PROVIDER = ("model", "api", "context_tokens", "price", "api_key_command")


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
    options = options_of(given, earlier, cleaner)
    remarks = [
        f"{name} is not hidden: its value is in this agent's path, options or plan."
        for name in cleaner.exempt
    ]

    if options.notify and "notify" not in given.options:
        remarks.append(
            "Notifications are off: their URL is a secret, and was not stored. "
            "Give --notify again, or put STAYER_NOTIFY in .env."
        )

    def present(option: str, name: str | None) -> Iterator[Path]:
        """A file that is only remembered may be gone; one that was just named may not."""
        if name is None:
            return
        path = Path(options.workspace, name)
        if option in given.options or can_reread(path):
            yield path
        else:
            fate = "was a pipe or a device" if is_a_stream(path) else "is gone"
            remarks.append(f"{path} {fate}; going on without rereading it.")

    plan = next((read_plan(path, cleaner) for path in present("plan", options.plan)), None)
    instructions = earlier.instructions if earlier else ""
    for path in present("instructions", options.instructions):
        instructions = cleaner.text(_read_instructions(path))
    tool_files = [path for name in options.tools for path in present("tools", name)]
    listed = (
        read_servers(path, settings.variables, cleaner) for path in present("mcp", options.mcp)
    )
    servers: dict[str, Entry] = next(listed, {})

    goal = given.goal and cleaner.text(given.goal).strip()
    state = earlier or _initial_state(goal, given.user, plan, options, clock.now())
    if goal and goal != state.goals[0]:
        raise UsageError(
            f"Agent {state.identity.id} has another goal: {one_line(state.goals[0], 200)!r}. "
            "Choose another --id, or add to its goals with --tell."
        )
    revision = revise(state, plan, Path(options.workspace))
    ahead = replay(state, [*revision.events, *inbox])
    _check_executors(ahead, options)
    if options.executor == "local" and (idle := _with_unused_resources(ahead)):
        remarks.append(f"With no executor, `resources` has no effect on {some_of(idle)}.")
    choice = _choose_model(given, ahead, settings, options)
    if choice and choice.connection == MOCK and "model" in given.options:
        remarks.append("--model has no effect on the mock. Choose a provider with --provider.")
    if options.review and not (choice and choice.connection != MOCK):
        raise UsageError("--review needs a language model. Set one up, or give --review 0.")
    context_files = ContextFiles()
    if options.context_files:
        context_files = cleaner.model(read_context_files(options.root, remarks.append))
    setup = Setup(
        state=state,
        options=options,
        choice=choice,
        instructions=instructions,
        context_files=context_files,
        revision=revision,
        remarks=remarks,
        tool_files=tool_files,
        functions=given.functions,
        servers=servers,
        newly_left_out=_newly_left_out(given, earlier),
        no_wait=given.no_wait,
        accept_changes=given.accept_changes,
    )
    if options.sandbox:
        sandbox_of(setup, given.dir).probe()
    return setup


def _newly_left_out(given: Config, state: AgentState | None) -> list[str]:
    """The tools just named in --without, but for any that was called and may have gone."""
    called = {call.name for one in state.transcript for call in one.calls} if state else set()
    return [name for name in given.options.get("without", ()) if name not in called]


def options_of(given: Config, earlier: AgentState | None, cleaner: Cleaner) -> Options:
    remembered: dict[str, Any] = earlier.options.model_dump() if earlier else {"workspace": "."}
    if earlier and earlier.connection and given.provider not in (None, earlier.connection.provider):
        remembered |= {"tool_calls": "auto", **dict.fromkeys(_OF_A_PROVIDER)}
    if given.options.get("model", remembered.get("model")) != remembered.get("model"):
        remembered["price"] = None
    options = remembered | given.options
    options |= {name: None for name in ("every", "mirror") if options.get(name) == "off"}
    root = Path(options["workspace"]).resolve()
    if not root.is_dir():
        moved = " If it has moved, say where with --workspace." if earlier else ""
        if earlier and earlier.history.head:
            moved += " If the agent deleted it, make the folder, and --undo restores its files."
        raise UsageError(f"The workspace {root} is not there.{moved}")

    def pinned(name: str) -> str:
        path = Path(name)
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    cleaner.learn_all(workspace_secrets(root))
    for part in set(root.parts).intersection(cleaner.secrets):  # as a test database's may be
        cleaner.exempt_those_in(part)
    if earlier:  # it was stored before it was known as a secret, and must still resume
        planned = (t.definition for t in earlier.tasks.named(earlier.tasks.graph.top_level))
        texts = (
            str((t.description, t.run, t.check, t.foreach, t.inputs))
            for t in planned
            if t.source == "plan"
        )
        cleaner.exempt_those_in("".join((earlier.options.model_dump_json(), *texts)))
    options["workspace"] = str(root)
    for name in {"plan", "instructions", "mcp"} & given.options.keys():
        options[name] = pinned(options[name])
    if "tools" in given.options:
        options["tools"] = [pinned(name) for name in options["tools"]]
    if "protect" in given.options:
        options["protect"] = list(
            dict.fromkeys(as_pattern(one, root) for one in options["protect"])
        )
    if given.provider not in (None, *get_args(Provider)):
        raise UsageError(f"The provider is one of {', '.join(get_args(Provider))}.")
    try:
        valid = Options.model_validate(options)
    except ValidationError as error:
        raise UsageError(f"Bad option {explain(error)}.") from None
    if cleaner.model(valid) != valid:
        what = cleaner.secret_in(str(valid.model_dump())) or "bytes that are not UTF-8"
        raise UsageError(f"An option or the workspace's path holds {what}, which cannot be stored.")
    _check_safety_options(given, valid)
    return valid


def _check_safety_options(given: Config, options: Options) -> None:
    for name in ("network", "writable"):
        if given.options.get(name) and not options.sandbox:
            raise UsageError(f"--{name} widens the sandbox, and there is none. Add --sandbox.")
    for path in given.options.get("writable", ()):
        if not os.path.exists(path):  # noqa: PTH110
            raise UsageError(f"--writable {path}: there is no such folder. Create it first.")
    if given.options.get("mirror_files") and not options.mirror:
        raise UsageError("--mirror-files needs a --mirror.")
    if options.mirror and options.mirror_files and not options.history:
        raise UsageError(
            "--mirror-files carries the file history, and --no-history turns that off."
        )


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


def _read_instructions(path: Path) -> str:
    try:
        return read_text(path, MOST_INSTRUCTION_BYTES).strip()
    except OverflowError:
        raise UsageError(f"{path} is over the limit of 100 kB for instructions.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _initial_state(
    goal: str | None, user: str | None, plan: Plan | None, options: Options, now: datetime
) -> AgentState:
    if not (goal := goal or (plan.source.goal if plan else None)):
        raise UsageError("A new agent needs a goal or a plan.")
    if len(goal) > MOST_GOAL_CHARACTERS:
        raise UsageError("The goal is over the limit of 100,000 characters.")
    identity = Identity(id="", user=user_name(user), created_at=now, nonce=os.urandom(8).hex())
    fields = {"tasks": [], "findings": {}, "transcript": (), "options": options}
    return AgentState.model_validate(
        {"identity": identity, "updated_at": now, "goals": [goal], **fields}
    )


def _needs_a_model_later(state: AgentState, options: Options) -> bool:
    for_a_goal = state.connection if options.every else state.unheard
    for_a_review = options.review or (state.recovery.tasks > 1 and state.recovery.unreviewed)
    for_a_repair = any(t.definition.source == "model" and not t.done for t in state.tasks.values())
    return bool(for_a_goal or for_a_review or for_a_repair)


def _choose_model(
    given: Config, state: AgentState, settings: Settings, options: Options
) -> Choice | None:
    tasks = tasks_for_a_model(state)
    if options.every:  # what is done will be to do again
        tasks = [task for task in state.tasks.values() if not task.definition.command]
    if not (tasks or is_planning(state) or _needs_a_model_later(state, options)):
        return None
    choice = choose(settings, options, given.provider, state.connection)
    is_a_fallback = choice.connection.provider == "mock" and not (
        given.provider or state.connection
    )
    if is_a_fallback and not (tasks or is_planning(state)):  # the mock would only seem to do it
        return None
    beyond_mock = [task for task in tasks if task.description not in mock.TASKS]
    if choice.connection.provider == "mock" and beyond_mock:
        raise UsageError(
            f"The task {beyond_mock[0].id!r} needs a language model, and the provider is mock "
            f"({choice.why}). Set OPENAI_API_KEY, FIRST_API_KEY or OLLAMA_MODEL"
            f"{', and name it with --provider' if state.connection else ''}."
        )
    connection = priced(choice.connection, options, state.connection, charged=state.quirks.charged)
    return replace(choice, connection=connection)
