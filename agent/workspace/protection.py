"""Find what is kept from a model or watched for its changes.

Those are hidden and read-only paths, protected files, the scripts that a check runs, and code.
"""

import glob
import hashlib
import os
import re
import shlex
import site
import sys
import sysconfig
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import dropwhile, pairwise
from pathlib import Path

import platformdirs

from agent.common.errors import UsageError
from agent.common.fs import read_text, start_of
from agent.common.settings import config_file, env_files, is_env_file
from agent.state.options import Options
from agent.store.layout import CACHES, CREDENTIALS
from agent.workspace.walk import Folder, Memos, Patterns, digests_of, expand_glob, leads_back, walk

MOST_ENTRIES = 200_000
LARGEST_FOLLOWED = 100_000  # bytes of a shell script that is read for what it runs
MOST_FOLLOWED = 100  # such scripts
_CLOCK_TICK = 0.02  # seconds by which a file's time can lag behind the clock
PARTLY_SEARCHED = (
    f"The workspace has over {MOST_ENTRIES:,} entries. Protected files, .git folders and .env "
    "files are looked for in the shallowest of them. A --protect pattern that starts with its "
    "folder is always found."
)
_SCRIPTS_AND_SETTINGS = tuple(
    ".py .ipynb .sh .jl .R .js .ts .yaml .yml .toml .json .cfg Makefile".split()
)
_INSTALLED = frozenset("bin lib lib64 include share pkgs envs".split())  # in an environment
_SHELL = r"(ba|da|z|k)?sh|source|\."
_INTERPRETER = re.compile(
    rf"{_SHELL}|(python|pypy)[\d.]*|perl|ruby|node|deno|bun|Rscript|julia|octave|lua|php|tclsh"
)
# These only say how another command is to run.
_PREFIX = re.compile(
    r"\w+=.*|-.*|[\d.]+[smhd]?|!|\{|if|then|else|elif|while|until|do|exec|command|time|env|nice"
    r"|nohup|timeout|xargs|srun|mpirun|mpiexec|uv|poetry|pipenv|pixi|conda|npx|run"
)
_READS_ONLY = re.compile(
    r"test|\[\[?|e?grep|cat|ls|wc|diff|cmp|head|tail|stat|echo|printf|rm|cp|mv"
)
_SCRIPT = re.compile(r".+\.(sh|bash|py|pl|rb|js|mjs|ts|R|jl|awk|bats)")
_TESTS = Patterns(["test_*.py", "*_test.py", "conftest.py"])
_SHARED_SETTINGS = ("pyproject.toml", "setup.cfg")  # only pytest's sections of these count
_PYTEST_SECTION = re.compile(r"^\[(?:tool[.:])?pytest\b.*(?:\n(?!\[).*)*", re.MULTILINE)
_FILES_OF = {
    "make": ("GNUmakefile", "makefile", "Makefile"),
    "just": ("justfile", "Justfile"),
    "tox": ("tox.ini",),
    "nox": ("noxfile.py",),
    **dict.fromkeys(("npm", "yarn", "pnpm"), ("package.json",)),
    "pytest": ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", *_SHARED_SETTINGS),
    "unittest": (),
}
_CODE_SUFFIXES = frozenset(
    "py pyw pyx pth ipynb sh bash zsh ksh csh fish bats awk pl pm rb php lua tcl js mjs cjs jsx ts "
    "tsx r rmd jl m c h cc cpp cxx hpp cu f for f77 f90 f95 f03 f08 rs go java kt scala groovy "
    "gradle swift cs hs ml ex exs erl zig so dylib jar mk make cmake smk nf wdl cwl sbatch slurm "
    "pbs lsf".split()
)
# These tell a build tool, or an interpreter as it starts, what to run.
_CODE_NAMES = frozenset(
    "makefile gnumakefile cmakelists.txt meson.build justfile snakefile rakefile gemfile tox.ini "
    "pyproject.toml setup.cfg pytest.ini requirements.txt pyvenv.cfg pixi.toml cargo.toml "
    "package.json pom.xml dvc.yaml .pre-commit-config.yaml .rprofile matplotlibrc".split()
)


@dataclass
class Found:
    """Holds what a search found, relative to the workspace. A protected folder's path ends in /."""

    root: Path = Path()
    protected: set[str] = field(default_factory=set)
    repositories: list[str] = field(default_factory=list)
    env_files: list[str] = field(default_factory=list)
    stored: list[str] = field(default_factory=list)  # agents' files, or a folder of only those
    links: set[str] = field(default_factory=set)  # inside the protected folders
    scripts: list[str] = field(default_factory=list)  # and settings, in the folders that were read
    is_whole: bool = True

    @cached_property
    def link_targets(self) -> set[str]:
        """Return the absolute paths of what is protected by way of a link."""
        paths = (str(self.root / name) for name in self.protected | self.links)
        linked = (path for path in paths if os.path.realpath(path) != path)
        return {os.path.realpath(path) for path in linked if not leads_back(self.root, path)}

    def note_names(self, folder: Folder) -> bool:
        """Note a folder's agents, repository and .env files, and return whether it has any."""
        path, names = folder.path, [entry.name for entry in folder.files]
        if path and folder.stored and not (names or folder.folders):
            self.stored.append(path)
        else:
            self.stored += (path + name for name in folder.stored)
        if has_git := any(entry.name == ".git" for entry in (*folder.folders, *folder.files)):
            self.repositories.append(f"{path}.git")
        self.env_files += (env_files := [path + name for name in names if is_env_file(name)])
        self.scripts += (path + name for name in names if name.endswith(_SCRIPTS_AND_SETTINGS))
        return bool(folder.stored or has_git or env_files)

    def note_matches(self, folder: Folder, patterns: Patterns) -> bool:
        """Note a folder's matches, or its links if it lies in one. Return whether it has any."""
        has_match, is_inside = False, bool(folder.path) and patterns.covers(folder.path)
        for entries, ending in ((folder.files, ""), (folder.folders, "/")):
            for entry in entries:
                path = folder.path + entry.name + ending
                if is_inside and entry.is_symlink():
                    self.links.add(path)
                    has_match = True
                elif not is_inside and patterns.matches(path):
                    self.protected.add(path)
                    has_match = True
        return has_match


def state_folder() -> Path:
    return platformdirs.user_state_path("stayer")


def hidden_paths(options: Options) -> list[Path]:
    """List what a model may not see: credentials, `.env` files and Stayer's own user folders."""
    credentials = _not_loosened(map(Path.home().joinpath, CREDENTIALS), options)
    settings = [*env_files(options.root), *env_files(Path.cwd()), config_file()]
    if branch := options.branch:
        names = (name for name in branch.untracked if is_env_file(Path(name).name))
        settings += [*env_files(branch.origin), *map(Path(branch.checkout).joinpath, names)]
    own = [config_file().parent, state_folder()]
    return [*credentials, *settings, *_not_around(own, options)]


def read_only_paths(options: Options) -> list[Path]:
    """List what a model may not change: Stayer, and the Python environment that it runs from."""
    package = Path(__file__).parents[1]
    installed = [*map(sysconfig.get_path, ("stdlib", "scripts")), *site.getsitepackages()]
    installed += [site.getusersitepackages(), f"{sys.prefix}/pyvenv.cfg"]
    paths = [*map(Path, (sys.prefix, sys.base_prefix, *installed))]
    paths += [package, package.with_name("main.py")]
    return _not_around(_not_loosened(paths, options), options)


def git_folders(checkout: Path) -> list[Path]:
    """List where git keeps a checkout's records. For a linked worktree, that is elsewhere."""
    folders = [checkout / ".git"]
    with suppress(OSError, ValueError):
        folders[0] = checkout / folders[0].read_text().removeprefix("gitdir:").strip()
        folders.append(folders[0] / (folders[0] / "commondir").read_text().strip())
    return [one.resolve() for one in folders if os.path.isfile(one / "HEAD")]


def search(
    root: Path,
    patterns: Patterns,
    starts: Iterable[str],
    left_out: Container[str] = (),
    memos: Memos | None = None,
) -> Found:
    """Search at and below each of `starts`. `left_out` has absolute paths.

    `memos` gains the folders in which nothing is found, for the next search to skip.
    """
    found, memos = Found(root), {} if memos is None else memos
    for start in starts:
        is_folder = (root / start).is_dir()
        name = f"{start}/" if start and is_folder else start
        if start and patterns.matches(name) and os.path.lexists(root / start):
            found.protected.add(name)
        if not is_folder:
            continue
        below = walk(root, name, follow_links=bool(patterns), max_entries=MOST_ENTRIES, memos=memos)
        for folder in below:
            if folder.is_unchanged:
                continue
            found.is_whole &= folder.is_whole
            has_names = found.note_names(folder)
            if folder.path.endswith("node_modules/") and folder.is_environment:
                folder.folders = []
            elif folder.is_environment:  # as after `python -m venv .`, it may be a project too
                folder.folders = [one for one in folder.folders if one.name not in _INSTALLED]
            _prune(root, folder, left_out)
            has_match = bool(patterns) and found.note_matches(folder, patterns)
            memos[folder.path] = None if has_names or has_match else folder.memo({})
    return found


def files_in(root: Path, paths: Iterable[str], left_out: Container[str]) -> Iterator[str]:
    """Yield each file, and those in each folder, however many. `left_out` has absolute paths."""
    for path in paths:
        if not (root / path).is_dir():
            yield path
        elif not leads_back(root, str(root / path)):
            for folder in walk(root, path, follow_links=True):
                _prune(root, folder, left_out)
                yield from (folder.path + entry.name for entry in folder.files)


def scripts_of(checks: Iterable[str], root: Path) -> dict[str, str]:
    """Find each script that the checks' text runs, with its check. It need not exist yet."""
    found: dict[str, str] = {}
    waiting, left_to_follow = [(check, check, root) for check in checks], MOST_FOLLOWED
    while waiting:
        check, text, folder = waiting.pop()
        for path, working_folder in _run_by(text, folder):
            name = os.path.normpath(path)
            name = os.path.relpath(name, root) if Path(name).is_relative_to(root) else name
            if name not in found and not os.path.isdir(path):
                found[name] = check
                if left_to_follow and (script := _as_shell_script(path)):
                    waiting.append((check, script, working_folder))
                    left_to_follow -= 1
    return found


def digests_of_scripts(root: Path, paths: Collection[str]) -> dict[str, str]:
    """Return each script's digest, which is empty if it does not exist."""
    digests = dict.fromkeys(paths, "") | digests_of(root, paths)
    for path in (path for path in paths if Path(path).name in _SHARED_SETTINGS):
        with suppress(OSError, UsageError, ValueError):
            sections = _PYTEST_SECTION.findall(read_text(root / path, LARGEST_FOLLOWED))
            text = "\n".join(map(str.strip, sections))
            digests[path] = text and hashlib.sha256(text.encode()).hexdigest()[:32]
    return digests


def changed_files(folders: Sequence[str], since: datetime) -> dict[Path, bool]:
    """Find the files that have changed, each with whether it is code by its name or content.

    Installed packages are included, since the file history would not show their changes.
    """
    paths, began = [], since.timestamp()
    for top in map(Path, folders):
        for folder in walk(top):
            _prune(top, folder, ())
            paths += [top / folder.path / one.name for one in folder.files if _is_newer(one, began)]
    return {path: _is_code(path) for path in paths}


def code_among(changed: dict[Path, bool], root: Path, command: str) -> list[str]:
    """Name the changed files that are code. What `command` runs is code, whatever its name."""
    scripts = {root / name for name in scripts_of([command], root)}
    paths = (path for path, is_code in changed.items() if is_code or path in scripts)
    return sorted(str(path).removeprefix(f"{root}/") for path in paths)


def _not_loosened(paths: Iterable[Path], options: Options) -> list[Path]:
    """Leave out the paths that --writable names, and what lies inside them."""
    real = {path: Path(os.path.realpath(path)) for path in paths}
    named = [one for one in real.values() if str(one) in options.writable]
    return [path for path, one in real.items() if not any(map(one.is_relative_to, named))]


def _not_around(paths: Iterable[Path], options: Options) -> list[Path]:
    """Leave out a folder that holds the workspace, as the prefix /usr holds /usr/src/app."""
    return [path for path in paths if not options.root.is_relative_to(os.path.realpath(path))]


def _prune(root: Path, folder: Folder, left_out: Container[str]) -> None:
    folder.folders = [
        entry
        for entry in folder.folders
        if entry.name not in (".git", *CACHES)
        and os.path.join(root, folder.path + entry.name) not in left_out
    ]


def _run_by(text: str, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each file that the text runs, with the folder that it runs in."""
    for words in _commands(text):
        program, *arguments = words
        name = Path(program).name or program
        if name == "cd" and arguments:
            folder /= arguments[-1]
        elif re.fullmatch(_SHELL, name) and arguments[1:] and re.fullmatch(r"-\w*c", arguments[0]):
            yield from _run_by(arguments[1], folder)
        elif not _READS_ONLY.fullmatch(name):
            inner = folder / dict(pairwise(arguments)).get("-C", ".") if name == "make" else folder
            for word in _named_by(name, program, arguments, folder):
                yield from ((folder / one, inner) for one in _expanded(word, folder))


def _named_by(name: str, program: str, arguments: list[str], folder: Path) -> Iterator[str]:
    values = dict(pairwise(arguments))
    plain = [word for word in arguments if not word.startswith("-")]
    if _INTERPRETER.fullmatch(name) and (module := values.get("-m")):
        name = module
        stem = module.replace(".", "/")
        yield from () if name in _FILES_OF else (f"{stem}.py", f"{stem}/__main__.py")
    elif _INTERPRETER.fullmatch(name):
        is_inline = not re.fullmatch(_SHELL, name) and values.keys() & {"-c", "-e"}
        scripts = [word for word in plain if _SCRIPT.fullmatch(word)]
        yield from () if is_inline else (scripts or plain)[:1]
    elif "/" in program and name not in _FILES_OF:
        yield program
    else:
        named = (word.partition("::")[0] for word in plain)  # as pytest names one test
        yield from filter(_SCRIPT.fullmatch, named)
    if name in ("make", "awk") and "-f" in values:
        yield values["-f"]
    yield from (f"{values.get('-C', '.')}/{file}" for file in _FILES_OF.get(name, ()))
    if name in ("pytest", "unittest"):
        tests = search(folder, _TESTS, [""]).protected
        hooks = {str(one / "conftest.py") for test in tests for one in Path(test).parents}
        yield from map(glob.escape, (*tests, *sorted(hooks)))  # a new conftest.py can skip them all


def _commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each simple command, without those that only say how it runs."""
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands: list[list[str]] = [[]]
        with suppress(ValueError):  # a quotation that goes on in the next line
            for word in lexer:
                if re.fullmatch(r"[<>]+&?|&>+", word):
                    target = next(lexer, "")
                    if word == "<":  # as in `sh < verify.sh`
                        commands[-1].append(target)
                elif re.fullmatch(r"[;&|()]+", word):
                    commands.append([])
                else:
                    commands[-1].append(word)
        yield from filter(None, (list(dropwhile(_PREFIX.fullmatch, one)) for one in commands))


def _expanded(word: str, folder: Path) -> list[str]:
    """List the paths that a word may name. A placeholder or a variable matches anything."""
    word = re.sub(r"^(\$\{?PWD\}?|\$\(.*\))/", "", os.path.expanduser(word))
    pattern = re.sub(r"(\$?\{[^}]*\}|\$\w+|\*)+", "*", word)  # to sh, `**` is the same as `*`
    if not pattern.strip("*/") or "\0" in pattern:
        return []
    return list(expand_glob(folder, pattern)) if glob.has_magic(pattern) else [word]


def _as_shell_script(path: Path) -> str:
    with suppress(OSError, UsageError, ValueError):
        text = read_text(path, LARGEST_FOLLOWED) if path.is_file() else ""
        is_shell = re.match(r"#!.*sh\b", text) or (path.suffix == "" and not text.startswith("#!"))
        return text if is_shell or path.suffix in (".sh", ".bash") else ""
    return ""


def _is_newer(entry: os.DirEntry[str], began: float) -> bool:
    """Return whether a file, or a link's target, has a later ctime, which no command can set."""
    with suppress(OSError):
        for follow in (False, True):
            ctime = entry.stat(follow_symlinks=follow).st_ctime
            if ctime + (1 if ctime.is_integer() else _CLOCK_TICK) >= began:  # Lustre has seconds
                return True
    return False


def _is_code(path: Path) -> bool:
    if path.suffix.lower()[1:] in _CODE_SUFFIXES or path.name.lower() in _CODE_NAMES:
        return True
    # On some filesystems, every file is executable.
    return os.access(path, os.X_OK) and start_of(path, 4).startswith((b"#!", b"\x7fELF"))
