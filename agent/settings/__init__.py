"""Settings from the environment, then `./.env`, then `.env` in the user's config folder."""

import os
import re
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    PositiveFloat,
    ValidationError,
)

from agent.errors import UntrustedError, UsageError, explain
from agent.fs import PathLike
from agent.settings import env_file
from agent.settings.env_file import Line, read_env_file
from agent.settings.env_file import config_file as config_file
from agent.state.clean import REDACTED, Cleaner, one_line

PROVIDER_SECRETS = (
    "OPENAI_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_WEBHOOK_SECRET",
    "OPENAI_CUSTOM_HEADERS",
    "FIRST_API_KEY",
    "STAYER_NOTIFY",
)
SHORTEST_KEY = 8
_NOT_FROM_A_FILE = ("STAYER_SANDBOX", "STAYER_TRUST")
_URL = re.compile(r"://(?:[^/?#\\\s]*@)?([^/?#\\\s]*)\S*")
_PASSWORD_NAME = re.compile(r"(PASS(WORD|WD|PHRASE)|(^|_|SSH)PASS|_PWD)(_?\d+)?$")
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|(^|_|API|ACCESS|SECRET)KEY|SECRET_KEY_BASE)(_?\d+)?$")
_PASSWORD_IN_URL = re.compile(r"://([^/\s:]*):([^/\s]+)@")
_PASSWORD_PARAMETER = re.compile(r"[?&; ](?:password|pwd)=([^&; ]+)", re.IGNORECASE)
_OTHER_PASS = re.compile(
    r"(^|_)(FIRST|SECOND|THIRD|LAST|ONE|TWO|LOW|HIGH|BAND|QC|FILTER)_PASS(?![WP])"
)


def check_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key cannot hold spaces, line breaks or characters outside ASCII")
    return key


ApiKey = Annotated[str, AfterValidator(check_key)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=str.upper)

    openai_api_key: ApiKey | None = Field(None, repr=False)
    openai_base_url: str | None = None
    openai_model: str | None = None
    first_api_key: ApiKey | None = Field(None, repr=False)
    first_api_base: str | None = None
    first_model: str | None = None
    ollama_model: str | None = None
    ollama_host: str | None = None
    anthropic_api_key: str | None = Field(None, repr=False)  # checked only where it is used
    anthropic_base_url: str | None = None
    anthropic_model: str | None = None
    stayer_dir: str = "checkpoints"
    stayer_lease_seconds: PositiveFloat = 30
    stayer_request_seconds: PositiveFloat = 900
    stayer_retry_seconds: float = Field(4500, ge=0)
    stayer_stall_seconds: PositiveFloat = 7200
    stayer_sandbox: Literal["on", "off"] = "on"
    stayer_notify: str | None = Field(None, repr=False)
    stayer_temporal_queue: str = "stayer"
    stayer_reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model_keys: dict[str, str] = Field({}, repr=False)  # of an agent's `Model`s, by their roles
    secrets: dict[str, str] = Field({}, repr=False)  # each with the name of its variable
    trusted: dict[str, str] = Field({}, repr=False)  # every variable that counts
    untrusted: list[InstanceOf[Line]] = []  # the lines of `./.env` that do not
    gives_trust: bool = False

    @property
    def variables(self) -> dict[str, str]:
        """All variables, for using the network. Leaving one out could reach the wrong server."""
        self.check_trust()
        return self.trusted

    def check_trust(self, workspace: Path | None = None, *, only: str | None = None) -> None:
        """Refuse to go on if `./.env` or the workspace's has an untrusted line, or has `only`."""
        lines = [line for line in self.untrusted if only in (None, line.name.upper())]
        if workspace:
            lines += _untrusted(workspace_lines(workspace / ".env"), gives_trust=self.gives_trust)
        if lines:
            raise refusal_of(lines)

    def folder(self, given: PathLike | None, *, must_exist: bool = False) -> Path:
        """Return the folder in which agents are kept. `must_exist` applies only to a given one."""
        if not isinstance(given, str | os.PathLike | None):
            raise UsageError(f"dir must be a path, and {given!r} is not.")
        if given is None:
            self.check_trust(only="STAYER_DIR")
        folder = Path(self.stayer_dir if given is None else given).expanduser().resolve()
        if given is not None and must_exist and not folder.is_dir():
            raise UsageError(f"There is no folder {folder}.")
        return folder

    def with_secrets(self, secrets: dict[str, str]) -> "Settings":
        return self.model_copy(update={"secrets": self.secrets | secrets})


def command_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in PROVIDER_SECRETS}


def load_settings(*, trust: bool = False) -> Settings:
    """Read the settings. With `trust`, the present lines of `./.env` are trusted from now on."""
    files = [read_env_file(config_file()), read_env_file(Path(".env"))]
    # Skipping a bad line could lose a key, and the run would go to the wrong model.
    if fault := files[0].fault or files[1].fault:
        raise UsageError(fault)
    lines = files[0].lines + files[1].lines
    untrusted = _untrusted(lines, gives_trust=trust)
    variables = _variables(lines)
    own = {"TRUSTED": variables, "SECRETS": _secrets(lines), "MODEL_KEYS": {}}
    try:
        return Settings.model_validate(
            variables | own | {"UNTRUSTED": untrusted, "GIVES_TRUST": trust}
        )
    except ValidationError as error:
        raise UsageError(f"Bad setting {explain(error)}") from None


def readable_settings() -> Settings:
    """Read what a notification needs, even if there is a bad setting or a bad line in `.env`."""
    lines = workspace_lines(config_file()) + workspace_lines(Path(".env"))
    variables = _variables(lines)
    return Settings.model_construct(
        stayer_notify=variables.get("STAYER_NOTIFY"), trusted=variables, secrets=_secrets(lines)
    )


def workspace_lines(path: Path) -> list[Line]:
    """Read a `.env` file and ignore its faults, since it may be another program's."""
    return read_env_file(path).lines if os.path.isfile(path) else []  # noqa: PTH113


def refusal_of(lines: list[Line]) -> UsageError:
    """Return the error that names these untrusted lines."""
    for line in lines:
        if line.name.upper() in _NOT_FROM_A_FILE:
            return UsageError(
                f"{line.path}, line {line.number}: {line.name} counts only in the real "
                "environment. Remove the line."
            )
    listed = dict.fromkeys(
        f"\n  {line.path}, line {line.number}: {_shown(line)} ({line.risk})" for line in lines
    )
    text = "A .env file can come with someone else's code, so these lines need your trust:"
    return UntrustedError(text + "".join(listed), partial(env_file.trust, lines))


def _untrusted(lines: list[Line], *, gives_trust: bool) -> list[Line]:
    if gives_trust:
        env_file.trust(lines)
    return [line for line in lines if not _counts(line)]


def _counts(line: Line) -> bool:
    return line.is_trusted and line.name.upper() not in _NOT_FROM_A_FILE


def _shown(line: Line) -> str:
    """Quote a line without its secrets or a URL's path, since the error may be sent on."""
    name = line.name.upper()
    is_hidden = is_secret(name, line.written) or name.endswith(("HEADERS", "_DATA"))
    value = REDACTED if is_hidden else _URL.sub(r"://\1", line.written)
    cleaner = Cleaner(secrets_among([(name, line.written)]))
    return one_line(cleaner.text(f"{line.name}={value}"), 200)


def _variables(lines: list[Line]) -> dict[str, str]:
    """Merge the files with the environment. A file's variable is also known in capitals."""
    pairs: list[tuple[str, str]] = []
    for _, of_one_file in groupby(filter(_counts, lines), lambda line: line.path):
        own = {line.name: line.value for line in of_one_file}
        pairs += ({name.upper(): value for name, value in own.items()} | own).items()
    return {name: value.strip() for name, value in (*pairs, *os.environ.items()) if value.strip()}


def _secrets(lines: list[Line]) -> dict[str, str]:
    return secrets_among(
        [*((line.name.upper(), line.value) for line in lines), *os.environ.items()]
    )


def is_secret(name: str, value: str) -> bool:
    # Hiding a short value, such as the key "ollama", would blank ordinary words out of all text.
    if name in PROVIDER_SECRETS:
        return len(value) >= SHORTEST_KEY
    if _PASSWORD_NAME.search(name := name.upper()) and not _OTHER_PASS.search(name):
        is_long = len(value) >= (12 if value.isalpha() else SHORTEST_KEY)
        return is_long and not _is_a_path(value)
    return len(value) >= 12 and bool(_SECRET_NAME.search(name)) and not _is_a_path(value)


def is_env_file(name: str) -> bool:
    """Say whether a file of this name may hold secrets, and so is kept from the model."""
    name = name.lower()
    return name in (".env", ".envrc") or (name.startswith(".env.") and name != ".env.example")


def env_files(folder: Path) -> list[Path]:
    """List a folder's `.env` and its variants, such as `.env.local`."""
    found = (folder / ".env", folder / ".envrc", *sorted(folder.glob(".env.*")))
    examples = (".example", ".sample", ".template")
    return [path for path in found if path.suffix not in examples and os.path.isfile(path)]  # noqa: PTH113


def workspace_secrets(root: Path) -> dict[str, str]:
    """Find the secrets in the workspace's `.env` files, which its commands can print."""
    lines = (line for path in env_files(root) for line in workspace_lines(path))
    return secrets_among((line.name, line.value) for line in lines)


def secrets_among(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    secrets = {}
    for name, given in pairs:
        if is_secret(name, value := given.strip()):
            secrets[value] = name
        for user, password in _PASSWORD_IN_URL.findall(value):
            if password != user and is_secret("PASSWORD", password):
                secrets[password] = name
        for password in _PASSWORD_PARAMETER.findall(value):
            if is_secret("PASSWORD", password):
                secrets[password] = name
    return secrets


def _is_a_path(value: str) -> bool:
    """Tell a path from a key. A key in base64 can start with / too, but names no real folder."""
    parts = Path(os.path.expanduser(value)).parts  # noqa: PTH111
    return len(parts) > 1 and parts[0] == "/" and os.access(Path(*parts[:2]), os.F_OK)
