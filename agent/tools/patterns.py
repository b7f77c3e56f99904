"""What a pattern lets through: one simple command, never a chain, pipe or substitution."""

import re
import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import dropwhile

# Outside quotes, nothing that the shell acts on; inside double quotes, nothing that it expands.
_SIMPLE = re.compile(r"""(?:[^;&|<>()`$\\'"]|'[^']*'|"[^"`$\\]*")+""")
_PROGRAM = re.compile(r"[\w./+-]+(?= |$)")
_PREFIX = re.compile(r"\w+\+?=.*|!|time|command|builtin|-p")
_EVALUATING = "[[ read unset wait let declare typeset local export readonly".split()


def is_simple(command: str) -> bool:
    is_plain = command.isprintable() and bool(_SIMPLE.fullmatch(command))
    return is_plain and not _is_evaluated(command)


def _is_evaluated(command: str) -> bool:
    """These builtins of bash run the $(...) in `a[$(...)]`, even in quotes, as they read a name."""
    if not {"$", "`"} & set(command):
        return False
    program, *words = list(dropwhile(_PREFIX.fullmatch, shlex.split(command))) or [""]
    takes_a_name = any(word.startswith(("-v", "{")) for word in words)
    return program in _EVALUATING or (program in ("printf", "test", "[") and takes_a_name)


def is_allowed(command: str, patterns: Iterable[str]) -> bool:
    command = command.strip(" \t\n")  # to the shell, any other space is part of a word
    return is_simple(command) and any(
        fnmatchcase(command, pattern) or pattern == f"{command} *" for pattern in patterns
    )


def scope_of(command: str) -> str:
    """Say what "always" allows: a simple command's program, or else just that command."""
    program = _PROGRAM.match(command) if is_simple(command) else None
    return f"`{program[0]}` with any arguments" if program else f"exactly `{command}`"
