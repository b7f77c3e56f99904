"""Work out the options and the model of a run or a chat, from what was given and remembered."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from agent.api.config import Config
from agent.common.errors import UsageError, explain
from agent.common.fs import checkout_of, read_text
from agent.common.redaction import Redactor
from agent.common.settings import workspace_secrets
from agent.llm import mock
from agent.llm.prices import with_prices
from agent.llm.providers import MOCK, SCRIPTED, Choice, choose
from agent.state import events as ev
from agent.state import queries
from agent.state.model import AgentState
from agent.state.options import NOT_STORED, STORED, Branch, Options, Provider
from agent.state.readiness import BY_A_WORKER
from agent.tools.context import exempt_what_is_stored
from agent.workspace.authors import check_not_a_copy
from agent.workspace.walk import as_pattern

MOST_INSTRUCTION_BYTES = 100_000
_OF_A_NEW_AGENT: dict[str, Any] = {"workspace": ".", "sandbox": None}
_PER_PROVIDER = {name for name, one in STORED.items() if one.per_provider}
_FROM_A_MODEL = {"base_url", "key_checksum", "fallback_models"}  # stored, and not declared
_KEYS = "OPENAI_API_KEY, FIRST_API_KEY or OLLAMA_MODEL"
_NOT_FOR_THE_MOCK = {
    "model": "--model",
    "model_settings": "--model-settings",
    "fallback_models": "--fallback-model",
    "summary_model": "--summary-model",
}
_OPTIONS = STORED | NOT_STORED
_NOT_FOR_A_CHAT = [
    name for name, one in _OPTIONS.items() if not ("chat" in one.actions or one.needs_tools)
]
_OF_EVERY_TURN = {"history": False, "context_files": False, "keep": 1, "only_approved": False}


def options_of(given: Config, earlier: AgentState | None, redactor: Redactor) -> Options:
    remembered = earlier.options.model_dump() if earlier else _OF_A_NEW_AGENT.copy()
    if earlier and earlier.connection and given.provider not in (None, earlier.connection.provider):
        for name in _PER_PROVIDER | _FROM_A_MODEL:
            del remembered[name]
    if remembered.get("mock") is None:
        remembered["mock"] = bool(
            earlier and earlier.connection and not queries.has_a_real_model(earlier)
        )
    if given.options.get("model", remembered.get("model")) != remembered.get("model"):
        remembered["price"] = None
    if given.provider:  # so the environment has the server and the key, unless a Model does
        remembered |= {"base_url": None, "key_checksum": None}
    options = remembered | given.options
    options |= {name: None for name in STORED if STORED[name].off and options.get(name) == "off"}
    # With a worktree, `root` is still the person's folder, where the paths that they give start.
    branch = Branch.model_validate(options["branch"]) if options.get("branch") else None
    root = branch.origin if branch else Path(options["workspace"]).resolve()
    if earlier:
        _check_worktree_stays(given, earlier)
    if not root.is_dir():
        moved = " If it has moved, say where with --workspace." if earlier else ""
        if earlier and earlier.history.head:
            moved += " If the agent deleted it, make the folder, and --undo restores its files."
        raise UsageError(f"The workspace {root} is not there.{moved}")

    if earlier and "workspace" not in given.options:
        check_not_a_copy(given.dir, earlier)

    redactor.learn_all(workspace_secrets(root))
    for part in set(root.parts).intersection(redactor.secrets):  # as a test database's may be
        redactor.exempt_those_in(part)
    if earlier:  # it was stored before it was known as a secret, and must still resume
        planned = (t.definition for t in earlier.tasks.named(earlier.tasks.graph.top_level))
        texts = (
            str((t.description, t.run, t.check, t.foreach, t.inputs))
            for t in planned
            if t.source == "plan"
        )
        redactor.exempt_those_in("".join((earlier.options.model_dump_json(), *texts)))
        exempt_what_is_stored(earlier, redactor)
    options["workspace"] = str(branch.root if branch else root)
    options["workspace_from_dir"] = os.path.relpath(root, given.dir.resolve())
    for name in STORED.keys() & given.options.keys():
        if not (branch and STORED[name].path == "file"):  # the worktree may lack it
            options[name] = _relative(name, options[name], root)
    if earlier and tuple(options["hide"] or ()) != earlier.options.hide:
        options["hidden_targets"] = ()
    if given.provider not in (None, *get_args(Provider)):
        raise UsageError(f"The provider is one of {', '.join(get_args(Provider))}.")
    try:
        valid = Options.model_validate(options)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        flag = f" (--{name.replace('_', '-')})" if "_" in name else ""
        raise UsageError(f"Bad option {explain(error)}{flag}.") from None
    if redactor.model(valid) != valid:
        secret = redactor.secret_in(str(valid.model_dump()), by_shape=True)
        what = secret or "bytes that are not UTF-8"
        clean = redactor.model(valid).model_dump()
        name = next(name for name, value in valid.model_dump().items() if value != clean[name])
        raise UsageError(
            f"An option or the workspace's path holds {what}, which cannot be stored: {name}."
        )
    _check_safety_options(given, valid)
    return valid


def _relative(name: str, value: Any, root: Path) -> object:
    """Name a file or pattern inside the workspace relative to it, so that both can move."""

    def file(name: str) -> str:
        return str(Path(name).relative_to(root)) if Path(name).is_relative_to(root) else name

    if (option := STORED[name]).path == "pattern":
        return list(dict.fromkeys(as_pattern(one, root, f"--{name}") for one in value))
    if option.path == "file":
        return list(map(file, value)) if option.is_list else file(value)
    return value


def _check_worktree_stays(given: Config, earlier: AgentState) -> None:
    name, branch = earlier.identity.id, earlier.options.branch
    if given.options.get("worktree", bool(branch)) != bool(branch):
        how = "with" if branch else "without"
        raise UsageError(f"Agent {name} began {how} --worktree, and that cannot change.")
    if not branch:
        return
    where = Path(given.options.get("workspace", branch.origin))
    if where not in (branch.origin, branch.root) or not branch.origin.is_dir():
        raise UsageError(f"Agent {name} has a worktree of {branch.origin}, which cannot move.")
    if not branch.root.is_dir():
        raise UsageError(f"{branch.root} is gone. --resume checks out {branch.name} again.")


def _check_safety_options(given: Config, options: Options) -> None:
    if options.worktree and (options.mirror_files or options.moves_between_machines):
        raise UsageError(
            "--worktree keeps the agent on this machine, so it does not go with --mirror-files, "
            "or with both --temporal and --mirror."
        )
    for path in given.options.get("writable", ()):
        is_git = path.endswith("/.git") and checkout_of(Path(path).parent)  # it may be above
        if not (is_git or os.path.exists(path)):  # noqa: PTH110
            raise UsageError(f"--writable {path}: there is no such folder. Create it first.")
    if given.options.get("mirror_files") and not options.mirror:
        raise UsageError("--mirror-files needs a --mirror.")
    if options.mirror and options.mirror_files and not options.history:
        raise UsageError(
            "--mirror-files carries the file history, and --no-history turns that off."
        )


def read_instructions(path: Path) -> str:
    return read_text(path, MOST_INSTRUCTION_BYTES).strip()


def chosen_model(given: Config, options: Options, state: AgentState | None) -> Choice:
    if given.scripted:
        return Choice(SCRIPTED, "given as a ScriptedModel", model=given.scripted)
    if options.api_key_command and "model" in given.settings.model_keys:
        raise UsageError("api_key_command does not go with a Model that has an api_key.")
    earlier = state.connection if state else None
    if earlier == MOCK and not options.mock:  # it only stood in for a missing key
        earlier = None
    choice = choose(given.settings, options, given.provider, earlier)
    if earlier and "model" in given.settings.model_keys and not options.base_url:
        usual = choose(given.settings, options, given.provider, None).connection
        if usual.provider == earlier.provider and usual.base_url != earlier.base_url:
            raise UsageError(
                f"The agent has used {earlier.base_url}, and this Model's api_key may be for that "
                f"or for {usual.base_url}. Give it a base_url."
            )
    if choice.connection != MOCK:
        return choice
    unused = (flag for name, flag in _NOT_FOR_THE_MOCK.items() if given.options.get(name))
    advice = "has no effect on the mock. Choose a provider with --provider."
    return replace(choice, remarks=tuple(f"{flag} {advice}" for flag in unused))


def in_place_of_the_mock(given: Config, state: AgentState, options: Options) -> list[ev.Event]:
    """Return an event that drops the mock's work, once a real model can do it instead."""
    if state.connection != MOCK or state.usage.tokens or given.role == "submit":
        return []  # only a real model uses tokens, and its work must stay
    if state.options.mock is not False and not queries.is_finished(state):
        return []  # a person who asked for the mock has its tasks finished
    dropped = tuple(task.id for task in state.tasks.values() if task.definition.source == "model")
    if not dropped or chosen_model(given, options, state).connection == MOCK:
        return []
    withdrawn = dict.fromkeys(key for key, one in state.findings.items() if one.task_id in dropped)
    return [ev.Redone(reset=(), dropped=dropped, withdrawn=withdrawn, replan=True)]


def model_for_a_run(given: Config, state: AgentState, options: Options) -> Choice | None:
    """Choose the model for a run, or return None if nothing that is left needs one."""
    if given.role == "submit" and _is_left_to_the_worker(given, state, options):
        return None
    choice = _if_needed(given, state, options)
    is_real = choice and choice.connection != MOCK
    if options.review and not is_real:
        raise UsageError("--review needs a language model. Set one up, or give --review 0.")
    if options.review and not options.offers(*queries.INSPECTING):
        raise UsageError(
            "review needs a tool to look with, and `builtins` has none. Add read_file."
        )
    if _owes_an_output(state, options) and not is_real:
        raise UsageError("--output-schema and output_type need a language model. Set one up.")
    return choice


def _is_left_to_the_worker(given: Config, state: AgentState, options: Options) -> bool:
    """Return whether the worker is to choose the model, so that queueing needs no key."""
    if given.provider or given.scripted:
        return bool(given.scripted)
    return bool(state.connection) or chosen_model(given, options, state).connection == MOCK


def _if_needed(given: Config, state: AgentState, options: Options) -> Choice | None:
    tasks = queries.tasks_for_a_model(state)
    if options.every:  # what is done will be to do again
        tasks = [task for task in state.tasks.values() if not task.definition.run]
    if not (tasks or queries.is_planning(state) or _needs_a_model_later(state, options)):
        return None
    choice = chosen_model(given, options, state)
    is_a_stand_in = choice.connection == MOCK and not options.mock
    if is_a_stand_in and not (state.connection or tasks or queries.is_planning(state)):
        return None  # the mock would only seem to do it
    if is_a_stand_in and given.role in BY_A_WORKER:
        raise UsageError(
            f"It needs a language model, and this worker has none. Give the worker {_KEYS}. "
            "To try the mock, queue it with --provider mock."
        )
    beyond_mock = [task for task in tasks if task.description not in mock.TASKS]
    if choice.connection == MOCK and beyond_mock:
        raise UsageError(
            f"The task {beyond_mock[0].id!r} needs a language model, and the provider is mock "
            f"({choice.why}). Set {_KEYS}"
            f"{', and name it with --provider' if state.connection and options.mock else ''}."
        )
    return with_prices(choice, options, state.connection, charged=state.quirks.charged)


def _needs_a_model_later(state: AgentState, options: Options) -> bool:
    for_a_goal = state.connection if options.every else state.unheard
    is_open = not (state.stop and state.stop.status == "completed")
    for_a_review = options.review or (
        is_open and state.recovery.unreviewed and queries.most_reviews(state)
    )
    for_a_repair = any(t.definition.source == "model" and not t.done for t in state.tasks.values())
    return bool(for_a_goal or for_a_review or for_a_repair or _owes_an_output(state, options))


def _owes_an_output(state: AgentState, options: Options) -> bool:
    has_one = state.recovery.output and queries.is_finished(state) and not options.every
    return options.output_schema is not None and not has_one


def for_a_chat(config: Config, *, also_runs: bool) -> tuple[Config, list[str]]:
    """Return the options of a chat, and notices of those that have no effect.

    If the agent `also_runs` a goal, what a chat cannot use is meant for that run, and no fault.
    """
    notices = [] if also_runs else _check_chat_options(config)
    options = {name: value for name, value in config.options.items() if name not in _NOT_FOR_A_CHAT}
    if named := options.get("builtins"):
        from agent.tools.declare import FOR_A_CHAT
        from agent.tools.toolbox import check_builtins

        check_builtins(named)
        if (others := [name for name in named if name not in FOR_A_CHAT]) and not also_runs:
            raise UsageError(f"builtins: a chat cannot call {', '.join(others)}.")
        options["builtins"] = [name for name in named if name in FOR_A_CHAT]
    limits = {name: None for name, one in STORED.items() if one.per_turn}
    options = {"mock_delay": 0, "builtins": [], **limits, **options, **_OF_EVERY_TURN}
    defaults = {name: NOT_STORED[name].default for name in _NOT_FOR_A_CHAT if name in NOT_STORED}
    return replace(config, options=options, **defaults), notices


def has_tools(config: Config) -> bool:
    return bool(config.functions or any(map(config.options.get, ("tools", "mcp", "builtins"))))


def _check_chat_options(config: Config) -> list[str]:
    given = {name for name in STORED if config.options.get(name)}
    given |= {name for name, one in NOT_STORED.items() if getattr(config, name) is not one.default}
    if config.notify == config.settings.stayer_notify:  # the variable is meant for runs
        given.discard("notify")
    if refused := [name for name in _NOT_FOR_A_CHAT if name in given]:
        raise UsageError(f"A chat has no use for {', '.join(refused)}.")
    idle = [name for name, one in _OPTIONS.items() if one.needs_tools and name in given]
    if idle and not has_tools(config):
        return [f"These have no effect on a chat without tools: {', '.join(idle)}."]
    return []
