"""Read settings from the environment, then `./.env`, then `.env` in the user's config folder.

A workspace may be someone else's repository. Its `.env` can give keys, model names and ordinary
variables. Any other line counts only once it is trusted, which an empty file in the user's config
folder records. That file's name is a digest of the line and its place, so it holds no secret.
"""

import hashlib
import io
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from dotenv.parser import parse_stream
from dotenv.variables import Atom, Variable, parse_variables
from dotenv.variables import Literal as Verbatim
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    PositiveFloat,
    ValidationError,
)

from agent.common.errors import UntrustedError, UsageError, cannot_read, explain, not_utf8
from agent.common.fs import PathLike, naming
from agent.common.redaction import REDACTED, Redactor
from agent.common.text import one_line

PROVIDER_SECRETS = (
    "OPENAI_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_WEBHOOK_SECRET",
    "OPENAI_CUSTOM_HEADERS",
    "FIRST_API_KEY",
    "STAYER_NOTIFY",
)
SHORTEST_KEY = 8
LARGEST_FILE = 1_000_000
_ENV_NAMES = (".env", ".envrc")
_NOT_FROM_A_FILE = ("STAYER_SANDBOX", "STAYER_TRUST")
_URL = re.compile(r"://(?:[^/?#\\\s]*@)?([^/?#\\\s]*)\S*")
_PASSWORD_NAME = re.compile(r"(PASS(WORD|WD|PHRASE)|(^|_|SSH)PASS|_PWD)(_?\d+)?$")
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|(^|_|API|ACCESS|SECRET)KEY|SECRET_KEY_BASE)(_?\d+)?$")
_PASSWORD_IN_URL = re.compile(r"://([^/\s:]*):([^/\s]+)@")
_PASSWORD_PARAMETER = re.compile(r"[?&; ](?:password|pwd)=([^&; ]+)", re.IGNORECASE)
_OTHER_PASS = re.compile(
    r"(^|_)(FIRST|SECOND|THIRD|LAST|ONE|TWO|LOW|HIGH|BAND|QC|FILTER)_PASS(?![WP])"
)


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns.split()), re.IGNORECASE | re.DOTALL)


# These match a whole `NAME=value`, and come before the kinds of name below.
_ORDINARY = _any_of(r"""
    \w*(KEY|KEY_ID|TOKEN|SECRET|PASSWORD|_MODEL)=[^/~.{].*  AWS_SECRET_ACCESS_KEY=.*
    STAYER_(REQUEST|RETRY|STALL)_SECONDS=.*  AWS_(DEFAULT_)?REGION=[\w-]+
    PYTHON(UNBUFFERED|HASHSEED|DONTWRITEBYTECODE|UTF8|IOENCODING|FAULTHANDLER|_VERSION)=.*
    GIT_(AUTHOR|COMMITTER)_\w+=.*  (NODE_)?ENV=(dev(elopment)?|local|test|staging|prod(uction)?)
""")
_SENDS = "chooses where data is sent"
_KINDS = {
    _SENDS: _any_of(r"""
        (\w+_)?(PROXY|ENDPOINT|REGISTRY|HEADERS|BASE_URL|API_(BASE|URL|HOST)|INDEX_URL)(_\w+)?
        (OTEL|TEMPORAL|AWS|AZURE_STORAGE|CLOUDSDK|DOCKER|VAULT|PIP|UV|CONDA|MAMBA|POETRY|PDM)_\w+
        (NPM_CONFIG|YARN|PNPM|BUNDLE|CARGO|RUSTUP|TWINE)_\w+  GO(PROXY|SUMDB|PRIVATE)
        (OLLAMA|GH|GITLAB|DATABRICKS)_HOST  PGHOST(ADDR)?  KUBECONFIG  HOSTALIASES  MLFLOW_\w+_URI
        GOOGLE_(APPLICATION_CREDENTIALS|SERVICE_ACCOUNT\w*)  STAYER_(DIR|NOTIFY|TEMPORAL_QUEUE)
    """),
    "changes a guard": _any_of(r"""
        STAYER_\w+  (OPEN)?SSL\w+  PGSSL\w+  NODE_TLS_\w+  \w+_(CA_BUNDLE|CA_CERTS|CAINFO)
        \w*(INSECURE|NO_?VERIFY|SSL_VERIFY|VERIFY_SSL|TRUST_REMOTE_CODE|WEIGHTS_ONLY_LOAD)\w*
    """),
    "changes how programs start": _any_of(r"""
        ENV  SHELL  SHELLOPTS  PS[0-4]  PROMPT_COMMAND  IFS  GLOBIGNORE  HOME  ZDOTDIR  TMPDIR
        (BASH|LD_|DYLD_|GLIBC_|GCONV_|XDG_|GIT_|SSH_|PYTHON|PYTEST_|PERL|RUBY)\w*
        (GEM|LUA|JULIA|SBATCH|SRUN|SLURM|PBS|LSB|LSF|LMOD|IPYTHON|JUPYTER|CMAKE|CGO)_\w+
        NODE_(OPTIONS|PATH|REPL\w+)  R_(LIBS|PROFILE|ENVIRON|HOME)\w*  \w*(LIBRARY|PLUGIN)_PATH
        (C|CD|CLASS|F|GO|HGRC|LOC|MATLAB|MODULE|NLS|PKG_CONFIG_|\w+_INCLUDE_)?PATH
        (JAVA|CUDA|GRADLE_USER|CURL)_HOME  GNUPGHOME  CONFIG_S(ITE|HELL)  TEXINPUTS
        \w*JAVA_(TOOL_)?OPT(ION)?S  (MAVEN|GRADLE)_OPTS  (TAR|GREP)_OPTIONS  VIRTUAL_ENV  RUSTC\w*
        (GNU)?MAKE(FLAGS|FILES)  (C|CXX|CPP|F|LD|GO|RUST)FLAGS  CC  CXX  FC  GO(ROOT|ENV|TOOLCHAIN)
        \w*(EDITOR|PAGER|ASKPASS)  VISUAL  BROWSER  LESS(OPEN|CLOSE)  RSYNC_RSH  MPLBACKEND
        (WGET|CONDA|NET|MATPLOTLIB)RC  BOTO_CONFIG  COVERAGE_(RCFILE|PROCESS_START)
    """),
}
_WEB_ADDRESS = re.compile(r"\s*(https?|wss?|grpcs?)://", re.IGNORECASE)
_OPEN_TO_ALL = ("HOME", "PWD", "USER")  # any line may take these from the environment

_trusted_here: set[str] = set()  # by this process, in case the config folder cannot be written


@dataclass(frozen=True)
class Line:
    """Holds a line of a `.env` file that sets a variable."""

    path: Path
    number: int
    name: str
    written: str = field(repr=False)
    value: str = field(repr=False)  # with each `${NAME}` replaced
    risk: str | None  # why it needs trust
    digest: str

    @property
    def is_trusted(self) -> bool:
        if self.risk is None or os.environ.get("STAYER_TRUST") == "1":
            return True
        return self.digest in _trusted_here or os.access(_records() / self.digest, os.F_OK)

    @property
    def counts(self) -> bool:
        return self.is_trusted and self.name.upper() not in _NOT_FROM_A_FILE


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
        """Return all variables. Raise if one is untrusted: without it, data could go astray."""
        self.check_trust()
        return self.trusted

    def check_trust(self, workspace: Path | None = None, *, only: str | None = None) -> None:
        """Refuse an untrusted line in `./.env` or the workspace's. `only` names one variable."""
        lines = [line for line in self.untrusted if only in (None, line.name.upper())]
        if workspace:
            lines += _untrusted(workspace_lines(workspace / ".env"), gives_trust=self.gives_trust)
        if lines:
            raise refusal_of(lines)

    def read_env(self, path: Path) -> dict[str, str]:
        """Return the variables of another `.env` file, whose lines need the same trust."""
        lines, faults = _read_env_file(path)
        if faults or not path.is_file():
            raise UsageError(faults[0] if faults else f"There is no file {path}.")
        if untrusted := _untrusted(lines, gives_trust=self.gives_trust):
            raise refusal_of(untrusted)
        return {line.name: line.value for line in lines}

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


def load_settings(*, trust: bool = False) -> Settings:
    """Read the settings. With `trust`, the present lines of `./.env` are trusted from now on."""
    lines: list[Line] = []
    for found, faults in map(_read_env_file, (config_file(), Path(".env"))):
        if faults:  # skipping a bad line could lose a key, and the run would go to the wrong model
            raise UsageError(faults[0])
        lines += found
    untrusted = _untrusted(lines, gives_trust=trust)
    variables, secrets = _merged(lines)
    own = {"TRUSTED": variables, "UNTRUSTED": untrusted, "GIVES_TRUST": trust}
    try:
        return Settings.model_validate(variables | own | {"SECRETS": secrets, "MODEL_KEYS": {}})
    except ValidationError as error:
        raise UsageError(f"Bad setting {explain(error)}") from None


def readable_settings() -> Settings:
    """Read what a notification needs, even if there is a bad setting or a bad line in `.env`."""
    variables, secrets = _merged(workspace_lines(config_file()) + workspace_lines(Path(".env")))
    notify = variables.get("STAYER_NOTIFY")
    return Settings.model_construct(stayer_notify=notify, trusted=variables, secrets=secrets)


def config_file() -> Path:
    return platformdirs.user_config_path("stayer") / ".env"


def command_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in PROVIDER_SECRETS}


def workspace_lines(path: Path) -> list[Line]:
    """Read a `.env` file and ignore its faults, since it may be another program's."""
    return _read_env_file(path)[0] if os.path.isfile(path) else []  # noqa: PTH113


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
    return UntrustedError(text + "".join(listed), partial(_trust, lines))


def is_env_file(name: str) -> bool:
    """Return whether a file of this name is kept from the model, and read for its secrets."""
    name = name.lower()
    return name in _ENV_NAMES or (name.startswith(".env.") and name != ".env.example")


def env_files(folder: Path) -> list[Path]:
    """List a folder's `.env` and its variants, such as `.env.local`."""
    paths = {*map(folder.joinpath, _ENV_NAMES), *folder.glob(".*")}  # it may not be listable
    return sorted(path for path in paths if is_env_file(path.name) and os.path.isfile(path))  # noqa: PTH113


def workspace_secrets(root: Path) -> dict[str, str]:
    """Find the secrets in the workspace's `.env` files, which its commands can print."""
    lines = (line for path in env_files(root) for line in workspace_lines(path))
    return secrets_among((line.name, line.value) for line in lines)


def secrets_among(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each secret in these variables to the name of its variable."""
    secrets = {}
    for name, given in pairs:
        if is_secret(name, value := given.strip()):
            secrets[value] = name
        logins = [word for user, word in _PASSWORD_IN_URL.findall(value) if word != user]
        for password in logins + _PASSWORD_PARAMETER.findall(value):
            if is_secret("PASSWORD", password):
                secrets[password] = name
    return secrets


def is_secret(name: str, value: str) -> bool:
    # Hiding a short value, such as the key "ollama", would blank ordinary words out of all text.
    if name in PROVIDER_SECRETS:
        return len(value) >= SHORTEST_KEY
    if _PASSWORD_NAME.search(name := name.upper()) and not _OTHER_PASS.search(name):
        is_long = len(value) >= (12 if value.isalpha() else SHORTEST_KEY)
        return is_long and not _is_a_path(value)
    return len(value) >= 12 and bool(_SECRET_NAME.search(name)) and not _is_a_path(value)


def _is_a_path(value: str) -> bool:
    """Tell a path from a key. A key in base64 can start with / too, but names no real folder."""
    parts = Path(os.path.expanduser(value)).parts  # noqa: PTH111
    return len(parts) > 1 and parts[0] == "/" and os.access(Path(*parts[:2]), os.F_OK)


def _merged(lines: list[Line]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables that count and all the secrets, of the files and the environment."""
    pairs: list[tuple[str, str]] = []
    for _, of_one_file in groupby((line for line in lines if line.counts), lambda line: line.path):
        own = {line.name: line.value for line in of_one_file}
        # A file's variable is also known in capitals.
        pairs += ({name.upper(): value for name, value in own.items()} | own).items()
    pairs += os.environ.items()
    every = [*((line.name.upper(), line.value) for line in lines), *os.environ.items()]
    return {name: value.strip() for name, value in pairs if value.strip()}, secrets_among(every)


def _untrusted(lines: list[Line], *, gives_trust: bool) -> list[Line]:
    if gives_trust:
        _trust(lines)
    return [line for line in lines if not line.counts]


def _trust(lines: Iterable[Line]) -> bool:
    """Trust these lines from now on. Return whether other processes will know that too."""
    digests = {line.digest for line in lines if line.risk}
    _trusted_here.update(digests)
    try:
        for digest in digests:
            _records().mkdir(mode=0o700, parents=True, exist_ok=True)
            (_records() / digest).touch(mode=0o600)
    except OSError:
        return False
    return True


def _records() -> Path:
    return config_file().with_name("trusted")


def _shown(line: Line) -> str:
    """Quote a line without its secrets or a URL's path, since the error may be sent on."""
    name = line.name.upper()
    is_hidden = is_secret(name, line.written) or name.endswith(("HEADERS", "_DATA"))
    value = REDACTED if is_hidden else _URL.sub(r"://\1", line.written)
    redactor = Redactor(secrets_among([(name, line.written)]))
    return one_line(redactor.text(f"{line.name}={value}"), 200)


def _read_env_file(path: Path) -> tuple[list[Line], list[str]]:
    """Return the lines that have a value, and the faults. A fault does not end the reading."""
    path, faults = Path(os.path.realpath(path.parent), path.name), []
    try:
        with naming(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(LARGEST_FILE + 1)  # a device or a pipe may never end
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):  # `.env/` is a virtualenv
        return [], []
    except OSError as error:
        return [], [str(cannot_read(error))]
    if len(text) > LARGEST_FILE:
        faults.append(f"{path} is over the limit of 1 MB.")
    elif re.search("[\udc80-\udcff]", text):
        faults.append(str(not_utf8(path)))
    return _parse(path, text, faults), faults


def _parse(path: Path, text: str, faults: list[str]) -> list[Line]:
    """Parse as python-dotenv does, except that `${NAME}` in single quotes stays, as in a shell."""
    is_the_users = path == Path(os.path.realpath(config_file().parent), ".env")
    lines: dict[str, Line] = {}
    values: dict[str, str] = {}
    known, budget = ChainMap(values, os.environ), 2 * LARGEST_FILE
    for entry in parse_stream(io.StringIO(text)):
        source = entry.original.string
        number = entry.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        if entry.error or "\0" in source:
            faults.append(f"{path}, line {number}: expected NAME=value.")
        elif (name := entry.key) and (written := entry.value) is not None:
            is_literal = source.partition("=")[2].lstrip().startswith("'")
            parts: list[Atom] = [Verbatim(written)] if is_literal else [*parse_variables(written)]
            pieces = [part.resolve(known) for part in parts]
            if (budget := budget - sum(map(len, pieces))) < 0:
                faults.append(f"{path}, line {number}: the values are over the limit of 2 MB.")
                break
            used = {part.name: lines.get(part.name) for part in parts if isinstance(part, Variable)}
            values[name] = value = "".join(pieces)
            risk = None if is_the_users else _risk(name, value, used)
            # A change to a line that this one uses is a change to this one.
            identity = (str(path), name, written, [one and one.digest for one in used.values()])
            digest = hashlib.sha256(ascii(identity).encode()).hexdigest()
            lines[name] = Line(path, number, name, written, value, risk, digest)
    return [line for line in lines.values() if line.value]


def _risk(name: str, value: str, used: Mapping[str, Line | None]) -> str | None:
    for other, line in used.items():
        if line is None and other not in _OPEN_TO_ALL:
            return f"takes {other} from your environment"
        if line and line.risk:
            return f"uses line {line.number}"
    if not _ORDINARY.fullmatch(f"{name}={value}"):
        for kind, names in _KINDS.items():
            if names.fullmatch(name[:200]):
                return kind
    return _SENDS if _WEB_ADDRESS.match(value) else None
