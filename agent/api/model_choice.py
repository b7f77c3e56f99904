"""Whether a run needs a model, which one, and whether that can do what is asked of it."""

from dataclasses import replace

from agent.api.config import Config
from agent.errors import UsageError
from agent.llm import mock
from agent.llm.prices import with_prices
from agent.llm.providers import MOCK, SCRIPTED, Choice, choose
from agent.state import events as ev
from agent.state.model import AgentState
from agent.state.next_run import BY_A_WORKER
from agent.state.options import Options
from agent.state.queries import (
    INSPECTING,
    is_finished,
    is_planning,
    most_reviews,
    tasks_for_a_model,
)

_KEYS = "OPENAI_API_KEY, FIRST_API_KEY or OLLAMA_MODEL"
_NOT_FOR_THE_MOCK = {
    "model": "--model",
    "model_settings": "--model-settings",
    "fallback_models": "--fallback-model",
    "summary_model": "--summary-model",
}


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
    """Once a real model is set up, it replaces the mock's stand-in work, or its answer."""
    if state.connection != MOCK or state.usage.tokens or given.role == "submit":
        return []  # only a real model uses tokens, and its work must stay
    if state.options.mock is not False and not is_finished(state):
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
    if options.review and not options.offers(*INSPECTING):
        raise UsageError(
            "review needs a tool to look with, and `builtins` has none. Add read_file."
        )
    if _owes_an_output(state, options) and not is_real:
        raise UsageError("--output-schema and output_type need a language model. Set one up.")
    return choice


def _is_left_to_the_worker(given: Config, state: AgentState, options: Options) -> bool:
    """Whoever queues an agent needs no key, unless they name a provider."""
    if given.provider or given.scripted:
        return bool(given.scripted)
    return bool(state.connection) or chosen_model(given, options, state).connection == MOCK


def _if_needed(given: Config, state: AgentState, options: Options) -> Choice | None:
    tasks = tasks_for_a_model(state)
    if options.every:  # what is done will be to do again
        tasks = [task for task in state.tasks.values() if not task.definition.run]
    if not (tasks or is_planning(state) or _needs_a_model_later(state, options)):
        return None
    choice = chosen_model(given, options, state)
    is_a_stand_in = choice.connection == MOCK and not options.mock
    if is_a_stand_in and not (state.connection or tasks or is_planning(state)):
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
    for_a_review = options.review or (is_open and state.recovery.unreviewed and most_reviews(state))
    for_a_repair = any(t.definition.source == "model" and not t.done for t in state.tasks.values())
    return bool(for_a_goal or for_a_review or for_a_repair or _owes_an_output(state, options))


def _owes_an_output(state: AgentState, options: Options) -> bool:
    has_one = state.recovery.output and is_finished(state) and not options.every
    return options.output_schema is not None and not has_one
