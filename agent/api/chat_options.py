"""Which of an agent's options a chat uses. None of the others is passed over in silence."""

from dataclasses import replace

from agent.api.config import Config
from agent.errors import UsageError
from agent.state.options import NOT_STORED, STORED

_OPTIONS = STORED | NOT_STORED
_UNUSED = [name for name, one in _OPTIONS.items() if not ("chat" in one.actions or one.for_tools)]
_OF_EVERY_TURN = {"history": False, "context_files": False, "keep": 1, "only_approved": False}


def for_a_chat(config: Config, *, also_runs: bool) -> tuple[Config, list[str]]:
    """Return the options of a chat, and notices of those that have no effect.

    If the agent `also_runs` a goal, what a chat cannot use is meant for that run, and no fault.
    """
    notices = [] if also_runs else _check_unused(config)
    options = {name: value for name, value in config.options.items() if name not in _UNUSED}
    if named := options.get("builtins"):
        from agent.tools.roles import FOR_A_CHAT
        from agent.tools.toolbox import check_builtins

        check_builtins(named)
        if (others := [name for name in named if name not in FOR_A_CHAT]) and not also_runs:
            raise UsageError(f"builtins: a chat cannot call {', '.join(others)}.")
        options["builtins"] = [name for name in named if name in FOR_A_CHAT]
    # An unfinished turn is not to remember a limit that has been lifted.
    limits = dict.fromkeys(name for name in STORED if name.startswith("max_"))
    options = {"mock_delay": 0, "builtins": [], **limits, **options, **_OF_EVERY_TURN}
    defaults = {name: NOT_STORED[name].default for name in _UNUSED if name in NOT_STORED}
    return replace(config, options=options, **defaults), notices


def has_tools(config: Config) -> bool:
    return bool(config.functions or any(map(config.options.get, ("tools", "mcp", "builtins"))))


def _check_unused(config: Config) -> list[str]:
    given = {name for name in STORED if config.options.get(name)}
    given |= {name for name, one in NOT_STORED.items() if getattr(config, name) is not one.default}
    if config.notify == config.settings.stayer_notify:  # the variable is meant for runs
        given.discard("notify")
    if refused := [name for name in _UNUSED if name in given]:
        raise UsageError(f"A chat has no use for {', '.join(refused)}.")
    idle = [name for name, one in _OPTIONS.items() if one.for_tools and name in given]
    if idle and not has_tools(config):
        return [f"These have no effect on a chat without tools: {', '.join(idle)}."]
    return []
