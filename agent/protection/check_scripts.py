"""The scripts that a check runs, as far as its text and theirs show."""

import glob
import hashlib
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, pairwise
from pathlib import Path

from agent.errors import UsageError
from agent.fs import read_text
from agent.protection.digests import digests_of
from agent.protection.patterns import Patterns
from agent.protection.search import search

LARGEST_FOLLOWED, MOST_FOLLOWED = 100_000, 100  # bytes of a shell script, and scripts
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


def scripts_of(checks: Iterable[str], root: Path) -> dict[str, str]:
    """Find each script, with a check that runs it. It need not exist yet."""
    found: dict[str, str] = {}
    waiting, room = [(check, check, root) for check in checks], MOST_FOLLOWED
    while waiting:
        check, text, folder = waiting.pop()
        for path, working_folder in _run_by(text, folder):
            name = os.path.normpath(path)
            name = os.path.relpath(name, root) if Path(name).is_relative_to(root) else name
            if name not in found and not os.path.isdir(path):
                found[name] = check
                if room and (script := _as_shell_script(path)):
                    waiting.append((check, script, working_folder))
                    room -= 1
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
    pattern = re.sub(r"\$?\{[^}]*\}|\$\w+", "*", word)
    if not pattern.strip("*/") or "\0" in pattern:
        return []
    return glob.glob(pattern, root_dir=folder) if glob.has_magic(pattern) else [word]


def _as_shell_script(path: Path) -> str:
    with suppress(OSError, UsageError, ValueError):
        text = read_text(path, LARGEST_FOLLOWED) if path.is_file() else ""
        is_shell = re.match(r"#!.*sh\b", text) or (path.suffix == "" and not text.startswith("#!"))
        return text if is_shell or path.suffix in (".sh", ".bash") else ""
    return ""
