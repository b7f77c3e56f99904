"""The options of a run or a chat: those that were given, over those that the agent remembers."""

import os
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from agent.api.config import Config
from agent.errors import UsageError, explain
from agent.file_history.copies import check_not_a_copy
from agent.fs import read_text
from agent.protection.patterns import as_pattern
from agent.settings import workspace_secrets
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.state.options import STORED, Option, Options, Provider
from agent.state.queries import has_a_real_model
from agent.tools.masks import exempt_what_is_stored

MOST_INSTRUCTION_BYTES = 100_000
_OF_A_NEW_AGENT: dict[str, Any] = {"workspace": ".", "sandbox": None}
_OF_A_PROVIDER = (
    *("model", "base_url", "key_checksum", "model_settings", "fallback_models", "summary_model"),
    *("api", "tool_calls", "context_tokens", "price", "api_key_command"),
)


def options_of(given: Config, earlier: AgentState | None, cleaner: Cleaner) -> Options:
    remembered = earlier.options.model_dump() if earlier else _OF_A_NEW_AGENT.copy()
    if earlier and earlier.connection and given.provider not in (None, earlier.connection.provider):
        remembered = {k: value for k, value in remembered.items() if k not in _OF_A_PROVIDER}
    if remembered.get("mock") is None:
        remembered["mock"] = bool(earlier and earlier.connection and not has_a_real_model(earlier))
    if given.options.get("model", remembered.get("model")) != remembered.get("model"):
        remembered["price"] = None
    if given.provider:  # so the environment has the server and the key, unless a Model does
        remembered |= {"base_url": None, "key_checksum": None}
    options = remembered | given.options
    options |= {name: None for name in STORED if STORED[name].off and options.get(name) == "off"}
    if "temporal" in given.options:
        options["temporal_queue"] = options["temporal"] and given.settings.stayer_temporal_queue
    root = Path(options["workspace"]).resolve()
    if not root.is_dir():
        moved = " If it has moved, say where with --workspace." if earlier else ""
        if earlier and earlier.history.head:
            moved += " If the agent deleted it, make the folder, and --undo restores its files."
        raise UsageError(f"The workspace {root} is not there.{moved}")

    if earlier and "workspace" not in given.options:
        check_not_a_copy(given.dir, earlier)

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
        exempt_what_is_stored(earlier, cleaner)
    options["workspace"] = str(root)
    options["workspace_from_dir"] = os.path.relpath(root, given.dir.resolve())
    for name in STORED.keys() & given.options.keys():
        options[name] = _relative(STORED[name], options[name], root)
    if given.provider not in (None, *get_args(Provider)):
        raise UsageError(f"The provider is one of {', '.join(get_args(Provider))}.")
    try:
        valid = Options.model_validate(options)
    except ValidationError as error:
        raise UsageError(f"Bad option {explain(error)}.") from None
    if cleaner.model(valid) != valid:
        secret = cleaner.secret_in(str(valid.model_dump()), by_shape=True)
        what = secret or "bytes that are not UTF-8"
        clean = cleaner.model(valid).model_dump()
        name = next(name for name, value in valid.model_dump().items() if value != clean[name])
        raise UsageError(
            f"An option or the workspace's path holds {what}, which cannot be stored: {name}."
        )
    _check_safety_options(given, valid)
    return valid


def _relative(option: Option, value: Any, root: Path) -> object:
    """Name a file or pattern inside the workspace relative to it, so that both can move."""

    def file(name: str) -> str:
        return str(Path(name).relative_to(root)) if Path(name).is_relative_to(root) else name

    if option.path == "pattern":
        return list(dict.fromkeys(as_pattern(one, root) for one in value))
    if option.path == "file":
        return list(map(file, value)) if option.is_list else file(value)
    return value


def _check_safety_options(given: Config, options: Options) -> None:
    for path in given.options.get("writable", ()):
        if not os.path.exists(path):  # noqa: PTH110
            raise UsageError(f"--writable {path}: there is no such folder. Create it first.")
    if given.options.get("mirror_files") and not options.mirror:
        raise UsageError("--mirror-files needs a --mirror.")
    if options.mirror and options.mirror_files and not options.history:
        raise UsageError(
            "--mirror-files carries the file history, and --no-history turns that off."
        )


def read_instructions(path: Path) -> str:
    return read_text(path, MOST_INSTRUCTION_BYTES).strip()
