"""Settings from the environment, then `./.env`, then `.env` in the user's config folder."""

import io
import os
import re
from collections import ChainMap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from dotenv.parser import parse_stream
from dotenv.variables import parse_variables
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from agent.errors import UsageError, explain
from agent.fs import PathLike, read_text

PROVIDER_SECRETS = (
    "OPENAI_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_WEBHOOK_SECRET",
    "OPENAI_CUSTOM_HEADERS",
    "FIRST_API_KEY",
    "STAYER_NOTIFY",
)
SHORTEST_KEY = 8
LARGEST_ENV_FILE = 1_000_000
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


Key = Annotated[str, AfterValidator(check_key)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=str.upper)

    openai_api_key: Key | None = Field(None, repr=False)
    openai_base_url: str | None = None
    openai_model: str | None = None
    first_api_key: Key | None = Field(None, repr=False)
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
    variables: dict[str, str] = Field({}, repr=False)  # all of them, for an MCP file
    secrets: dict[str, str] = Field({}, repr=False)  # each with the name of its variable

    def folder(self, given: PathLike | None, *, must_exist: bool = False) -> Path:
        """Where agents are kept. Only a folder that was named can be unknown."""
        if not isinstance(given, str | os.PathLike | None):
            raise UsageError(f"dir must be a path, and {given!r} is not.")
        folder = Path(self.stayer_dir if given is None else given).expanduser().resolve()
        if given is not None and must_exist and not folder.is_dir():
            raise UsageError(f"There is no folder {folder}.")
        return folder

    def with_secrets(self, secrets: dict[str, str]) -> "Settings":
        return self.model_copy(update={"secrets": self.secrets | secrets})


def command_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in PROVIDER_SECRETS}


def config_file() -> Path:
    return platformdirs.user_config_path("stayer") / ".env"


def load_settings() -> Settings:
    layers = (_read(config_file()), _read(Path(".env")), dict(os.environ))
    pairs = [(name, value.strip()) for layer in layers for name, value in layer.items()]
    given = {name: value for name, value in pairs if value}
    own = {"VARIABLES": given, "SECRETS": secrets_among(pairs), "MODEL_KEYS": {}}
    try:
        return Settings.model_validate(given | own)
    except ValidationError as error:
        raise UsageError(f"Bad setting {explain(error)}") from None


def readable_settings() -> Settings:
    """What a notification needs, even where there is a bad setting or a bad line in `.env`."""
    with suppress(UsageError):
        return load_settings()
    paths = (config_file(), Path(".env"))
    pairs = [(name.upper(), value) for path in paths for name, value in _readable_pairs(path)]
    pairs = [(name, value.strip()) for name, value in (*pairs, *os.environ.items()) if value]
    given = dict(pairs)
    return Settings.model_construct(
        stayer_notify=given.get("STAYER_NOTIFY"), variables=given, secrets=secrets_among(pairs)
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
    """One that is kept from the model."""
    name = name.lower()
    return name == ".env" or (name.startswith(".env.") and name != ".env.example")


def env_files(folder: Path) -> list[Path]:
    """`.env` and its variants, such as `.env.local`."""
    found = (folder / ".env", *sorted(folder.glob(".env.*")))
    examples = (".example", ".sample", ".template")
    return [path for path in found if path.suffix not in examples and os.path.isfile(path)]  # noqa: PTH113


def env_values(text: str) -> dict[str, str]:
    """As python-dotenv gives them, except that `${NAME}` in single quotes stays, as in a shell."""
    values: dict[str, str] = {}
    known = ChainMap(values, os.environ)
    for entry in parse_stream(io.StringIO(text)):
        if entry.key and entry.value is not None:
            is_literal = entry.original.string.partition("=")[2].lstrip().startswith("'")
            expanded = (part.resolve(known) for part in parse_variables(entry.value))
            values[entry.key] = entry.value if is_literal else "".join(expanded)
    return values


def workspace_secrets(root: Path) -> dict[str, str]:
    """Its commands can print these files. They may be another program's, so a fault is no error."""
    secrets: dict[str, str] = {}
    for path in env_files(root):
        secrets |= secrets_among((name, value.strip()) for name, value in _readable_pairs(path))
    return secrets


def secrets_among(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    secrets = {}
    for name, value in pairs:
        if is_secret(name, value):
            secrets[value] = name
        for user, password in _PASSWORD_IN_URL.findall(value):
            if password != user and is_secret("PASSWORD", password):
                secrets[password] = name
        for password in _PASSWORD_PARAMETER.findall(value):
            if is_secret("PASSWORD", password):
                secrets[password] = name
    return secrets


def _is_a_path(value: str) -> bool:
    """Such as that of a key file. A key in base64 can start with / too, but with no real folder."""
    parts = Path(os.path.expanduser(value)).parts  # noqa: PTH111
    return len(parts) > 1 and parts[0] == "/" and os.access(Path(*parts[:2]), os.F_OK)


def _readable_pairs(path: Path) -> list[tuple[str, str]]:
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        entries = parse_stream(io.StringIO(file.read(LARGEST_ENV_FILE)))
        return [(entry.key, entry.value) for entry in entries if entry.key and entry.value]
    return []


def _read(path: Path) -> dict[str, str]:
    try:
        text = read_text(path, LARGEST_ENV_FILE)
    except OverflowError:
        raise UsageError(f"{path} is over the limit of 1 MB.") from None
    except (FileNotFoundError, IsADirectoryError):  # some people keep a virtualenv in `.env/`
        return {}
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    for entry in parse_stream(io.StringIO(text)):
        if entry.error:  # skipping it could lose a key, and the run would go to the wrong model
            written = entry.original.string
            line = entry.original.line + written[: -len(written.lstrip())].count("\n")
            raise UsageError(f"{path}, line {line}: expected NAME=value.")
    return {name.upper(): value for name, value in env_values(text).items() if value}
