"""Which of an agent's options a chat uses. None of the others is passed over in silence."""

from collections.abc import Iterator
from dataclasses import replace

from agent.api.config import Config
from agent.errors import UsageError

# Release 0.1.0 let a chat have these, so they only get a notice.
_TOLERATED = ("plan", "keep", "check", "parallel", "mirror", "every", "notify", "no_wait")
_REFUSED = (
    *("output_type", "output_schema", "repairs", "review", "context_files", "mirror_files"),
    *("history", "history_file_mb", "history_files", "history_mb", "temporal"),
)
_FOR_TOOLS = (
    *("without", "allow", "yes", "deps", "executor", "max_jobs"),
    *("sandbox", "network", "writable", "protect", "accept_changes"),
)
_OF_EVERY_TURN = {"history": False, "context_files": False, "keep": 1, "only_approved": False}


def for_a_chat(config: Config, *, also_runs: bool) -> tuple[Config, list[str]]:
    """With notices. If the agent `also_runs` a goal, what a chat cannot use is for that run."""
    notices = [] if also_runs else list(_unused(config))
    options = {k: v for k, v in config.options.items() if k not in (*_TOLERATED, *_REFUSED)}
    if named := options.get("builtins"):
        from agent.tools.roles import FOR_A_CHAT
        from agent.tools.toolbox import check_builtins

        check_builtins(named)
        if (others := [name for name in named if name not in FOR_A_CHAT]) and not also_runs:
            raise UsageError(f"builtins: a chat cannot call {', '.join(others)}.")
        options["builtins"] = [name for name in named if name in FOR_A_CHAT]
    # An unfinished turn is not to remember a limit that has been lifted.
    limits = dict.fromkeys(("max_steps", "max_tokens", "max_cost", "max_jobs"))
    options = {"mock_delay": 0, "builtins": [], **limits, **options, **_OF_EVERY_TURN}
    config = replace(config, notify=None, no_wait=False, output_type=None, output_schema=None)
    return replace(config, options=options), notices


def has_tools(config: Config) -> bool:
    return bool(config.functions or any(map(config.options.get, ("tools", "mcp", "builtins"))))


def _unused(config: Config) -> Iterator[str]:
    given = config.options | {
        "output_type": config.output_type is not None,
        "output_schema": config.output_schema is not None,
        "no_wait": config.no_wait,
        "accept_changes": config.accept_changes,
        "notify": config.notify != config.settings.stayer_notify,
    }
    if refused := [name for name in _REFUSED if given.get(name)]:
        raise UsageError(f"A chat has no use for {', '.join(refused)}.")
    if unused := [name for name in _TOLERATED if given.get(name)]:
        yield f"These have no effect on a chat: {', '.join(unused)}."
    if not has_tools(config) and (unused := [name for name in _FOR_TOOLS if given.get(name)]):
        yield f"These have no effect on a chat without tools: {', '.join(unused)}."
