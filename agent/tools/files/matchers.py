"""Finding plain text or a regular expression in a block of lines, in any letter case."""

import marshal
import re
import signal
import subprocess
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from agent.errors import ToolError
from agent.tools.files import regex_worker

# For each matching line: its index, where its first match starts and ends, and how many it has.
Matcher = Callable[[str], list[tuple[int, int, int, int]]]


class SlowPatternError(ToolError):
    pass


def plain_matcher(text: str) -> Matcher:
    forms = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
    wanted = list(dict.fromkeys(form.casefold() for form in forms))

    def match(block: str) -> list[tuple[int, int, int, int]]:
        folded = block.casefold()
        if not (present := [form for form in wanted if form in folded]):
            return []
        found = []
        for index, (line, lower) in enumerate(
            zip(block.split("\n"), folded.split("\n"), strict=True)
        ):
            for form in present:
                if (start := lower.find(form)) >= 0:
                    span = (start, start + len(form))
                    if len(line) != len(lower):
                        span = (_unfolded(line, span[0]), _unfolded(line, span[1]))
                    found.append((index, *span, lower.count(form)))
                    break
        return found

    return match


@contextmanager
def regex_matcher(pattern: str) -> Iterator[Matcher]:
    if posix := re.search(r"\[:[a-z]+:\](?=.*\])", pattern[:1000]):  # `re` takes it for a set
        raise ToolError(rf"Python's patterns have no {posix[0]}. Use \d, \s, \w or a range.")
    worker = subprocess.Popen(
        [sys.executable, "-I", "-S", regex_worker.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that Ctrl+C lets the call finish
    )

    def ask(text: str) -> Any:
        assert worker.stdin and worker.stdout
        try:
            marshal.dump(text, worker.stdin)
            worker.stdin.flush()
            return marshal.loads(marshal.load(worker.stdout))
        except (EOFError, BrokenPipeError):
            if worker.wait() == -signal.SIGPROF:
                raise SlowPatternError("The pattern is too slow, and was stopped.") from None
            raise ToolError(f"The search ended with exit code {worker.returncode}.") from None

    with suppress(BrokenPipeError), worker:
        try:
            if fault := ask(pattern):
                raise ToolError(
                    f"`text` is not a valid regular expression: {fault}. For plain text, leave "
                    "out `regex`."
                )
            yield ask
        finally:
            worker.kill()


def _unfolded(line: str, position: int) -> int:
    """The place in a line of a position in its folded form, where ß has become ss."""
    index = 0
    for step in (4096, 64, 1):
        while 0 < (size := len(line[index : index + step].casefold())) <= position:
            index, position = index + step, position - size
    return min(index, len(line))
