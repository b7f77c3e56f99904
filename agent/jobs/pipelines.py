"""Make a failure anywhere in a pipeline count, but for a writer that its reader has cut off.

bash's `pipefail` would fail `yes | head -1`, and pass `! pytest | grep -q FAILED` when the tests
fail. So each pipeline is followed by a function that works out its status.
"""

import re

from agent.state.attempt import Job
from agent.state.shell_syntax import Pipeline, pipelines_of

# Its arguments are whether the reader may stop early, and each program's status. 141 is SIGPIPE.
# Python and some others report a closed pipe and exit 1, so the supervisor, which has seen their
# output, is asked. It is all one line, so that bash's line numbers stay those of the command.
_STATUS = (
    "_pipeline() { "
    "local may_ask=$1 at=$# answer; "
    '[ "${!at}" = 0 ] || return "${!at}"; '
    "while ((--at > 1)); do "
    'case "${!at}" in 0 | 141) continue ;; esac; '
    '[ "$may_ask" = 1 ] && (echo >&"$STAYER_PIPE_FD") 2>/dev/null '
    '&& read -r answer <&"$STAYER_PIPE_FD" && [ "$answer" = "cut off" ] || return "${!at}"; '
    "may_ask=0; "
    "done; "
    "return 0; "
    "}; "
)
_GREP = r"\b([efz]?grep|rg)\b"
_STOPS_EARLY = re.compile(rf"\|&?\s*(head\b|read\b|sed\b.*q|awk\b.*exit|{_GREP}.* -[-\w]*[qm])")
_GIVES_UP = re.compile(r"\s*\|\|\s*(\{[^}]*;\s*)?(exit [1-9]|false\b)")
_BRANCHES = re.compile(r"(?<![^\s;&|({])!\s|\b(if|elif|while|until|exit|return|false)\b|\$\?|\|\|")


def strict_script(job: Job) -> str | None:
    """Return what bash is to run in place of the job's command, if that has pipelines to guard."""
    command, insertions = job.command, list[tuple[int, str]]()
    is_copied = re.search(r"(declare|typeset) -f", command)  # a function, for a shell elsewhere
    if job.shell or is_copied or "|" not in command:
        return None
    pipelines = pipelines_of(command)
    for pipeline in pipelines:
        following = (other.start for other in pipelines if other.start >= pipeline.end)
        after = command[pipeline.end : min(following, default=len(command))]
        if "PIPESTATUS" in after or _asks_a_question(command, pipeline):
            continue
        may_ask = int(bool(_STOPS_EARLY.search(command, pipeline.start, pipeline.end)))
        insertions.append((pipeline.start, "{ "))
        insertions.append((pipeline.end, f'; _pipeline {may_ask} "${{PIPESTATUS[@]}}"; }}'))
    for at, text in sorted(insertions, reverse=True):
        command = command[:at] + text + command[at:]
    # A function that is passed to another bash may have a pipeline.
    exported = "export -f _pipeline; " if re.search(r"export -f|set -\w*a", command) else ""
    return _STATUS + exported + command if insertions else None


def _asks_a_question(command: str, pipeline: Pipeline) -> bool:
    """Whether the command could take the pipeline's failure for good news.

    In `if pytest | grep -q FAILED; then exit 1; fi`, only grep's answer may count.
    """
    if pipeline.is_negated:
        return True
    if not re.match(_GREP, command[pipeline.last_program :]):
        return False
    before, after = command[: pipeline.start], command[pipeline.end :]
    keywords = re.findall(r"\b(?:if|elif|while|until|then|do)\b", before)
    if keywords and keywords[-1] not in ("then", "do"):
        return True
    return not _GIVES_UP.match(after) and bool(_BRANCHES.search(after))
