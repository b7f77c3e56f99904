"""Make a failure anywhere in a pipeline count, but for a writer that its reader has cut off.

bash's `pipefail` would fail `yes | head -1`, and pass `! pytest | grep -q FAILED` when the tests
fail. So each pipeline is followed by a function that works out its status.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator

from agent.state.attempt import Job
from agent.state.shell_syntax import Pipeline, pipelines_of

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
_PROGRAM = re.compile(r"[({\s]*(?:\w+=\S*\s+)*(?:[\w./-]*/)?([\w.-]*)")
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


def strict_script(job: Job) -> str | None:
    """Return what bash is to run in place of the job's command, if that has pipelines to guard."""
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


class _Script:
    def __init__(self, text: str) -> None:
        self._text, self._pipelines = text, pipelines_of(text)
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
        """Whether the script could take the pipeline's failure for good news.

        In `if pytest | grep -q FAILED; then exit 1; fi`, only grep's answer may count.
        """
        can_answer = self._programs(pipeline)[-1] not in _ANSWER_NOTHING
        if can_answer and pipeline.outer and self._asks_a_function:  # it may be in that function
            return True
        return any(one.is_negated or (can_answer and self._is_asked(one)) for one in pipeline.nest)

    def _is_asked(self, pipeline: Pipeline) -> bool:
        """Whether the script branches on its status, other than to fail at once."""
        if pipeline.is_condition or pipeline.is_negated:
            return True
        last = pipeline
        while following := self._after(last):
            operator = _OPERATOR.match(self._text, last.end)
            place = self._text, following.start, following.end
            if operator and operator[1] == "||":
                return not _GIVES_UP.match(*place)
            if not (operator and operator[1]):  # the script goes on, whether or not a && was taken
                return last is not pipeline or bool(_READS_THE_STATUS.match(*place))
            last = following
        return False

    def _after(self, pipeline: Pipeline) -> Pipeline | None:
        at = bisect_left(self._pipelines, pipeline.end, key=lambda one: one.start)
        return self._pipelines[at] if at < len(self._pipelines) else None

    def _programs(self, pipeline: Pipeline) -> list[str]:
        found = (_PROGRAM.match(self._text, *stage) for stage in pipeline.stages)
        return [(one and one[1]) or "a command" for one in found]
