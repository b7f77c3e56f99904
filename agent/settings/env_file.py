"""Read a `.env` file, and decide which of its lines need a person's trust.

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
from pathlib import Path

import platformdirs
from dotenv.parser import parse_stream
from dotenv.variables import Atom, Literal, Variable, parse_variables

from agent.errors import cannot_read, not_utf8
from agent.fs import naming

LARGEST_FILE = 1_000_000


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


@dataclass(frozen=True)
class EnvFile:
    lines: list[Line] = field(default_factory=list)  # those that have a value
    fault: str | None = None  # the first, as a sentence; the other lines are still read


def config_file() -> Path:
    return platformdirs.user_config_path("stayer") / ".env"


def read_env_file(path: Path) -> EnvFile:
    path, fault = Path(os.path.realpath(path.parent), path.name), None
    try:
        with naming(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(LARGEST_FILE + 1)  # a device or a pipe may never end
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):  # `.env/` is a virtualenv
        return EnvFile()
    except OSError as error:
        return EnvFile(fault=str(cannot_read(error)))
    if len(text) > LARGEST_FILE:
        fault = f"{path} is over the limit of 1 MB."
    elif re.search("[\udc80-\udcff]", text):
        fault = str(not_utf8(path))
    parsed = _parse(path, text)
    return EnvFile(parsed.lines, fault or parsed.fault)


def trust(lines: Iterable[Line]) -> bool:
    """Trust these lines from now on. Returns whether other processes will know that too."""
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


def _parse(path: Path, text: str) -> EnvFile:
    """Parse as python-dotenv does, except that `${NAME}` in single quotes stays, as in a shell."""
    is_the_users = path == Path(os.path.realpath(config_file().parent), ".env")
    lines: dict[str, Line] = {}
    values: dict[str, str] = {}
    known, faults, budget = ChainMap(values, os.environ), [], 2 * LARGEST_FILE
    for entry in parse_stream(io.StringIO(text)):
        source = entry.original.string
        number = entry.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        if entry.error or "\0" in source:
            faults.append(f"{path}, line {number}: expected NAME=value.")
        elif (name := entry.key) and (written := entry.value) is not None:
            is_literal = source.partition("=")[2].lstrip().startswith("'")
            parts: list[Atom] = [Literal(written)] if is_literal else [*parse_variables(written)]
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
    return EnvFile([line for line in lines.values() if line.value], next(iter(faults), None))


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
