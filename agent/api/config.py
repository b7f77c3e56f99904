"""What an `Agent` was made with. Importing this does not load the runtime."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.api.answer import OnRequest
from agent.api.observer import Observer
from agent.errors import UsageError
from agent.fs import PathLike
from agent.llm.interface import LanguageModel
from agent.settings import Settings
from agent.state.next_run import Role
from agent.state.options import Provider, check_address
from agent.temporal.client import check_installed

if TYPE_CHECKING:
    from agent.prompt.chat import ChatOpening


@dataclass(frozen=True, kw_only=True, repr=False)  # it holds secrets
class Config:
    dir: Path
    settings: Settings
    goal: str | None
    user: str | None
    provider: Provider | None
    options: dict[str, Any]  # those that an agent remembers, and that were given
    functions: Sequence[Callable[..., Any]]
    no_wait: bool
    accept_changes: bool
    ask_ahead: bool
    notify: str | None
    on_event: Observer | None
    on_request: OnRequest | None
    scripted: LanguageModel | None
    deps: object
    output_type: object
    output_schema: object  # a file's path, or the schema
    role: Role = "run"
    chat: "ChatOpening | None" = None  # if the run is a turn of a chat
    requests_made: int = 0  # by earlier turns, so that no number is used twice


def absolute(path: PathLike | None) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"An option that takes a path was given {path!r}.")
    given = Path(path).expanduser()
    typed = Path(os.path.abspath(given))  # noqa: PTH100
    # Resolved, a descriptor's path would name something that the user never typed.
    is_descriptor = typed.is_relative_to("/dev/fd") or typed == Path("/dev/stdin")
    is_special = os.path.exists(given) and not (given.is_file() or given.is_dir())  # noqa: PTH110
    return str(typed if is_descriptor or is_special else given.resolve())


def checked_address(temporal: object) -> str | None:
    if temporal in (None, "off"):
        return "off" if temporal else None
    try:
        address = check_address(str(temporal))
    except ValueError as error:
        raise UsageError(f"Bad option temporal: {error}.") from None
    check_installed()
    return address


def as_list(given: object) -> list[Any] | None:
    if given is None:
        return None
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def each(
    convert: Callable[[Any], object], given: Iterable[PathLike] | PathLike | None
) -> list[object] | None:
    """For an option that takes several paths. `off` clears those that are remembered."""
    if (paths := as_list(given)) is None:
        return None
    if "off" in paths and len(paths) > 1:
        raise UsageError("`off` clears the list, so it stands alone. For a file, write ./off.")
    return [] if paths == ["off"] else list(map(convert, paths))
