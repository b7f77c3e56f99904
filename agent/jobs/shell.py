"""Rewrite and judge the text of a command: its items, its pipelines, and what `--allow` covers.

A `shell` of None stands for the default, bash.
"""

import re
import shlex
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import dropwhile
from pathlib import PurePath

from pydantic import JsonValue

from agent.common.text import one_line
from agent.jobs.shell_syntax import SLOT, Pipeline, Quoting, Slot, pipelines_of, slots_of
from agent.state.attempt import Job
from agent.state.revision import PLACEHOLDER, item_text, value_at

LARGEST_ITEM = 20_000
_REFERENCES: dict[Quoting, str] = {
    "none": '"${NAME}"',
    "operand": '"${NAME}"',
    "double": "${NAME}",
    "single": "'\"${NAME}\"'",
    "ansi": "'\"${NAME}\"$'",
}
_ASSIGNMENT = re.compile(r"""\s*\w+\+?=(?:[^\s'"]|'[^']*'|"[^"]*")*""")
# Outside quotes, nothing that the shell acts on; inside double quotes, nothing that it expands.
_SIMPLE = re.compile(r"""(?:[^;&|<>()`$\\'"]|'[^']*'|"[^"`$\\]*")+""")
_PROGRAM = re.compile(r"[\w./+-]+(?= |$)")
_PREFIX = re.compile(r"\w+\+?=.*|!|time|command|builtin|-p")
_EVALUATING = "[[ read unset wait let declare typeset local export readonly".split()
_SCANNED = {"sh", "dash", "ash", "bash"}  # `shell_syntax` knows where these evaluate a value
_OTHERS = {"zsh", "ksh", "ksh93", "mksh"}  # these evaluate more, such as the numbers of `test`
# Both functions are on one line, so that bash's line numbers stay those of the command.
# This takes the last stage's status and then, for each earlier one, its name, its status and its
# reader's status. 141 is SIGPIPE.
_STATUS = (
    "_pipeline() { "
    '[ "$1" = 0 ] || return "$1"; shift; '
    "while (($#)); do "
    "(($2 == 0 || $2 == 141 || $3 == 240)) || "
    '{ echo "[Pipeline stage $1 exited with code $2.]" >&2; return "$2"; }; '
    "shift 3; "
    "done; "
    "}; "
)
# Python and others do not die of SIGPIPE: they exit 1, as after a crash. So this keeps the pipe
# open once a reader has succeeded. If the writer writes again, and has not finished a second or a
# megabyte later, it is cut off, and the reader's status becomes 240 to say so.
_DRAIN = (
    "_drain() { "
    '(($1 == 0 || $1 == 141)) || return "$1"; local byte; '
    "read -rt 10 -n 1 -d '' byte || return 0; "
    "timeout 1 head -c 1000000 &> /dev/null && ! read -rt 1 -n 1 -d '' byte || return 240; "
    "}; "
)
_STAGE_PROGRAM = re.compile(r"[({\s]*(?:\w+=\S*\s+)*(?:[\w./-]*/)?([\w.-]*)")
_FILTERS = frozenset("head grep egrep fgrep rg sed awk cat cut tr tee uniq nl jq".split())
_FOLLOWERS = ("tail", "journalctl")  # with -f, these end when they see that the pipe has closed
_ANSWER_NOTHING = frozenset("tee cat head tail sort wc".split())  # by their status
_FUNCTION = re.compile(r"[\w:.-]+(?= *\(\))|(?<=function )[\w:.-]+")
# In a substitution that has one, bash 5.2 loses a `;` that stands between two commands.
_HERE_DOCUMENT = re.compile(r"[$<>]\(.*<<", re.DOTALL)
# These are matched where a pipeline ends or starts.
_OPERATOR = re.compile(r"(?:[ \t]|\\\n)*(&&|\|\||)")
_IGNORES_IT = re.compile(r"[ \t]*\|\|\s*(true|:)(?![^\s;)`])")
_GIVES_UP = re.compile(r"(\{[^}]*[;\n]\s*)?((exit|return)\b(?!\s+0)|false\b)")
_READS_THE_STATUS = re.compile(r"(?!(exit|return) \"?\$\?)[^;\n]*\$\?")


def with_item(template: str, item: JsonValue, shell: str | None = None) -> str:
    """Put an item into a command as data, or raise LookupError or ValueError with the cause.

    Each value is assigned to a shell variable, and its placeholder becomes a reference to that,
    quoted to suit its place. Where the shell evaluates even a quoted value, as in arithmetic, only
    values that are inert there are accepted.
    """
    names: dict[str, str] = {}
    references = []
    for slot, value in _values(template, item, shell):
        name = names.setdefault(value, f"ITEM_{len(names) + 1}")
        references.append(_REFERENCES[slot.quoting].replace("NAME", name))
    assignments = "".join(f"{name}={shlex.quote(value)}; " for value, name in names.items())
    return assignments + _replaced(template, references)


@lru_cache(maxsize=64)
def check_template(template: str, shell: str | None = None) -> list[Slot]:
    """List the slots of the placeholders. Raise ValueError if one stands where no item can."""
    if not (count := len(PLACEHOLDER.findall(template))):
        return []
    if not is_like_sh(shell):
        raise ValueError(
            f"{{item}} cannot be quoted for the shell `{shell}`; leave `shell` out, "
            "and pass it as an argument to a script"
        )
    try:
        command = PLACEHOLDER.sub(SLOT, template.replace(SLOT, " "))
        slots = slots_of(command, may_evaluate=_program(shell) in _OTHERS)
        if len(slots) != count:
            raise ValueError("after a `)` that closes nothing")
    except ValueError as place:
        raise ValueError(f"{{item}} cannot stand {place}; pass it as an argument") from None
    return slots


def check_items(
    items: Iterable[JsonValue], commands: Iterable[str | None], shell: str | None = None
) -> None:
    """Raise ValueError, with the item and the cause, unless a sweep can run each of them."""
    templates = list(filter(None, commands))
    for number, item in enumerate(items, 1):
        try:
            if item is None:
                raise ValueError("it is empty; if `null` or `~` is meant as text, put it in quotes")
            if len(item_text(item)) > LARGEST_ITEM:
                raise ValueError(f"it is over the limit of {LARGEST_ITEM:,} characters")
            for template in templates:
                with_item(template, item, shell)
        except (LookupError, ValueError) as error:
            raise ValueError(f"item {number}, {one_line(item_text(item), 60)}: {error}") from None


def as_typed(template: str, item: JsonValue) -> str | None:
    """Return the simple command, if any, that does what `with_item`'s does, for approvals to judge.

    A command without placeholders is returned as it is.
    """
    if not PLACEHOLDER.search(template):
        return template
    template = template.strip(" \t\n")
    if not _is_simple(template):
        return None
    try:
        words = [_typed(slot, value) for slot, value in _values(template, item)]
    except (LookupError, ValueError):
        return None
    typed = _replaced(template, words)
    # A typed `A=b` before the program sets a variable, but as an item it is the program.
    is_alike = _leading_assignments(typed) == _leading_assignments(template)
    return typed if is_alike and _is_simple(typed) else None


def is_allowed(command: str, patterns: Iterable[str]) -> bool:
    """Return whether the command is a simple one that one of the patterns allows."""
    command = command.strip(" \t\n")  # to the shell, any other space is part of a word
    return _is_simple(command) and any(
        fnmatchcase(command, pattern) or pattern == f"{command} *" for pattern in patterns
    )


def scope_of(command: str) -> str:
    """Say what "always" allows: a simple command's program, or else just that command."""
    program = _PROGRAM.match(command) if _is_simple(command) else None
    return f"`{program[0]}` with any arguments" if program else f"exactly `{command}`"


def is_like_sh(shell: str | None) -> bool:
    """Return whether a shell treats quotes and variables as sh does."""
    return _program(shell) in _SCANNED | _OTHERS


def strict_script(job: Job) -> str | None:
    """Return what bash is to run in place of the job's command, if that has pipelines to guard.

    A failure anywhere in a pipeline is to count, except in a writer that its reader has cut off.
    bash's `pipefail` would fail `yes | head -1`, and pass `! pytest | grep -q FAILED` when the
    tests fail. So each pipeline is followed by a function that works out its status.
    """
    command = job.command
    is_copied = re.search(r"(declare|typeset) -f", command)  # a function, for a shell elsewhere
    if job.shell or is_copied or "|" not in command:
        return None
    insertions = sorted(_Script(command).insertions(), key=lambda insertion: insertion[0])
    for at, text in reversed(insertions):
        command = command[:at] + text + command[at:]
    # A function that is passed to another bash may have a pipeline.
    if re.search(r"export -f|set -\w*a", command):
        command = f"export -f _pipeline _drain; {command}"
    return _STATUS + _DRAIN + command if insertions else None


def _typed(slot: Slot, value: str) -> str:
    if slot.quoting == "none":
        return shlex.quote(value)
    quote, special = ("'", "'") if slot.quoting == "single" else ('"', '"`$\\')
    return f"{quote}{shlex.quote(value)}{quote}" if set(special) & set(value) else value


def _leading_assignments(command: str) -> int:
    count = place = 0
    while found := _ASSIGNMENT.match(command, place):
        count, place = count + 1, found.end()
    return count


def _values(template: str, item: JsonValue, shell: str | None = None) -> Iterator[tuple[Slot, str]]:
    slots = check_template(template, shell)
    for placeholder, slot in zip(PLACEHOLDER.finditer(template), slots, strict=True):
        value = value_at(placeholder, item)
        if "\0" in value:
            raise ValueError("a command cannot hold its NUL character")
        if slot.rule and not re.fullmatch(slot.rule.pattern, value):
            raise ValueError(f"{placeholder[0]} stands {slot.rule.reason}")
        yield slot, value


def _replaced(template: str, texts: list[str]) -> str:
    remaining = iter(texts)
    return PLACEHOLDER.sub(lambda _: next(remaining), template)


def _is_simple(command: str) -> bool:
    """Return whether the text is one simple command, with no chain, pipe or substitution."""
    if not (command.isprintable() and _SIMPLE.fullmatch(command)):
        return False
    if not {"$", "`"} & set(command):
        return True
    # These builtins of bash run the $(...) in `a[$(...)]`, even in quotes, as they read a name.
    program, *words = list(dropwhile(_PREFIX.fullmatch, shlex.split(command))) or [""]
    takes_a_name = any(word.startswith(("-v", "{")) for word in words)
    return not (program in _EVALUATING or (program in ("printf", "test", "[") and takes_a_name))


def _program(shell: str | None) -> str:
    names = (PurePath(word).name for word in shlex.split(shell or "bash"))
    return next((name for name in names if name not in ("env", "busybox")), "")


class _Script:
    def __init__(self, text: str) -> None:
        self._text, self._pipelines = text, pipelines_of(text)
        self._starts = [one.start for one in self._pipelines]
        asked = (text[one.start : one.end] for one in self._pipelines if self._is_asked(one))
        words = {word for one in asked for word in re.findall(r"[\w:.-]+", one)}
        self._asks_a_function = not words.isdisjoint(_FUNCTION.findall(text))

    def insertions(self) -> Iterator[tuple[int, str]]:
        """Yield each position at which text is to be added, with that text."""
        piped = [one for one in self._pipelines if len(one.stages) > 1]
        for pipeline in piped:
            following = (other.start for other in piped if other.start >= pipeline.end)
            after = self._text[pipeline.end : next(following, None)]
            if not ("PIPESTATUS" in after or _IGNORES_IT.match(after) or self._answers(pipeline)):
                yield from self._guard(pipeline)

    def _guard(self, pipeline: Pipeline) -> Iterator[tuple[int, str]]:
        """Yield the insertions that drain a pipeline's filters, and call `_pipeline` after it."""
        programs, earlier = self._programs(pipeline), ""
        status = "PIPESTATUS[0]"  # of the latest stage, as bash's arithmetic
        for at, (start, end) in enumerate(pipeline.stages[1:], 1):
            writer, reader = programs[at - 1], f"PIPESTATUS[{at}]"
            is_simple = self._text[start] not in "({"
            if drains := is_simple and programs[at] in _FILTERS and writer not in _FOLLOWERS:
                yield start, "if "
                yield end, '; then _drain 0; else _drain "$?"; fi'
            cut_off = reader if drains else 0
            earlier = f' "{at} ({writer})" "$(({status}))" "$(({cut_off}))"{earlier}'
            status = f"({reader} == 240 ? 0 : {reader})" if drains else reader
        if drains:  # or else `set -e` would see the 240
            yield pipeline.end, " | cat"
            status = f"{status} ? {status} : PIPESTATUS[{len(programs)}]"
        call = f'_pipeline "$(({status}))"{earlier}'
        if any(_HERE_DOCUMENT.search(self._text, one.start, pipeline.end) for one in pipeline.nest):
            yield pipeline.start, "if "
            yield pipeline.end, f"; then {call}; else {call}; fi"
        else:  # which, unlike `if`, leaves `set -e` on in its stages
            yield pipeline.start, "{ "
            yield pipeline.end, f"; {call}; }}"

    def _answers(self, pipeline: Pipeline) -> bool:
        """Return whether the script could take the pipeline's failure for good news.

        In `if pytest | grep -q FAILED; then exit 1; fi`, only grep's answer may count.
        """
        can_answer = self._programs(pipeline)[-1] not in _ANSWER_NOTHING
        if can_answer and pipeline.outer and self._asks_a_function:  # it may be in that function
            return True
        return any(one.is_negated or (can_answer and self._is_asked(one)) for one in pipeline.nest)

    def _is_asked(self, pipeline: Pipeline) -> bool:
        """Return whether the script branches on a pipeline's status, other than to fail."""
        if pipeline.is_condition or pipeline.is_negated:
            return True
        last = pipeline
        while (at := bisect_left(self._starts, last.end)) < len(self._starts):
            following = self._pipelines[at]
            operator = _OPERATOR.match(self._text, last.end)
            place = self._text, following.start, following.end
            if operator and operator[1] == "||":
                return not _GIVES_UP.match(*place)
            if not (operator and operator[1]):  # the script goes on, whether or not a && was taken
                return last is not pipeline or bool(_READS_THE_STATUS.match(*place))
            last = following
        return False

    def _programs(self, pipeline: Pipeline) -> list[str]:
        found = (_STAGE_PROGRAM.match(self._text, *stage) for stage in pipeline.stages)
        return [(one and one[1]) or "a command" for one in found]
