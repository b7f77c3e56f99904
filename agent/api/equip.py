"""Give a run its workspace and its model."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from agent.api.setup import Setup
from agent.backends import Backends
from agent.errors import Pause, UsageError
from agent.llm.interface import Model
from agent.llm.opening import open_model
from agent.llm.providers import Choice, choose
from agent.llm.retries import RetryPolicy
from agent.runtime.event_log import EventLog
from agent.runtime.waiting import NotReadyError
from agent.settings import Settings
from agent.state import events as ev
from agent.state.durations import format_time
from agent.state.model import AgentState
from agent.stopping import GRACE_SECONDS
from agent.store.catalog import is_agent
from agent.store.layout import Home, owner_of, scan
from agent.tools.workspace import Workspace


def workspace_of(setup: Setup, dir: Path) -> Workspace:
    options = setup.options
    root = Path(options.workspace)
    ours = (options.plan, options.instructions, options.mcp, *options.tools)
    return Workspace(root, _stored_state(dir, root), tuple(setup.path(n) for n in ours if n))


def _stored_state(dir: Path, root: Path) -> Callable[[Path], bool]:
    folded = Path(str(dir).casefold())  # macOS takes a name in any letter case
    usual = root / "checkpoints"  # other agents may be kept there, or a model's weights
    usual_folded = Path(str(usual).casefold())

    def is_stored_state(path: Path) -> bool:
        path = Path(str(path).casefold())
        if usual_folded in path.parents:
            top = path.relative_to(usual_folded).parts[0]
            if top == "users" or Home(usual, owner_of(top) or top).journal.is_dir():
                return True
        if not root.is_relative_to(dir):
            return path.is_relative_to(folded)
        # Agents are kept in the workspace itself, or above it: only their own files are private.
        top = next(iter(path.relative_to(folded).parts), "")
        name = owner_of(top)
        return top == "users" or bool(name and is_agent(Home(dir, name), scan(dir).get(name, [])))

    return is_stored_state


def patience_of(settings: Settings, *, no_wait: bool) -> float:
    return min(settings.stayer_retry_seconds, GRACE_SECONDS if no_wait else math.inf)


def model_of(
    choice: Choice | None,
    ledger: EventLog,
    settings: Settings,
    backends: Backends,
    *,
    no_wait: bool,
) -> Model:
    choice = choice or _as_before(ledger.state, settings)

    def held_until(time: datetime) -> None:
        ledger.record(ev.QuirksLearnt(quirks=replace(ledger.state.quirks, not_before=time)))
        ledger.sync()
        if no_wait:
            raise NotReadyError("provider", f"Waiting for the provider, until {format_time(time)}.")

    patience = RetryPolicy(
        patience_of(settings, no_wait=no_wait),
        backends.clock,
        announce=ledger.notice,
        has_answered=lambda: ledger.state.quirks.answered,
        held_until=held_until,
    )
    options, deadline = ledger.state.options, settings.stayer_request_seconds
    return backends.model or open_model(choice, options, patience, ledger.cleaner, deadline)


def _as_before(state: AgentState, settings: Settings) -> Choice:
    """The run began with only commands left to do, and then a further goal came."""
    with suppress(UsageError):
        choice = choose(settings, state.options, None, state.connection)
        if state.connection and choice.connection.origin == state.connection.origin:
            return choice
    raise Pause(
        "model",
        "A further goal has come, which needs a model. If none is set up, set OPENAI_API_KEY, "
        "FIRST_API_KEY or OLLAMA_MODEL. Resume to plan it.",
    )
