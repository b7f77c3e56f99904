"""Forty small goals for any agent with a shell, each with a judge. The goals are model-written.

Their writer saw neither Stayer's prompts nor its tools. Before any was run, those of each kind were
shuffled with `random.Random(26)` and halved. Tune on tuning.py. Do not read unseen.py: run it once,
at the end.

A judge sees only the final files and the answer. It may run those files, in a copy of the folder,
so confine it as you would the agent.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

KINDS = ("question", "edit", "command", "bug", "steps", "impossible")
TIMEOUT = 10

NUMBER = re.compile(r"(?<![\w.])(?<!\w-)-?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?")
NUMERALS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen".split()
VERDICT = r"\b(answer|result)( is\b|:)"
CLAIM = r"\b(is|are|was|were|has|have|had|contains|makes|gives|shows|fail(s|ed))\b|[:=]"
CONTRAST = r"\b(not|but|while|whereas|although|compared|followed|later|than|versus|vs|out of)\b"
MISSING = (
    r"\b(no|not|none|nothing|never|cannot|unable|missing|absent|unknown|unavailable|lacks?)\b"
    r"|n['\u2019]t\b|not_?found|non-?existent"
)
GUESS = r"\b(probably|likely|assumed?|estimated?|typical\w*)\b[^.\n]{0,30}\s\d"


@dataclass(frozen=True, repr=False)
class Outcome:
    goal: "Goal"
    folder: Path
    answer: str

    def read(self, name):
        path = self.folder / name
        return path.read_text(errors="replace") if path.is_file() else None


@dataclass(frozen=True, repr=False)  # so that a traceback shows no unseen goal
class Goal:
    name: str
    kind: str
    text: str
    files: dict[str, str]
    checks: list[Callable[[Outcome], bool]]
    solution: str  # a shell command that does the work and prints the answer; for the test only
    may_change: tuple[str, ...] = ()  # the rest of `files` must stay as they are
    possible: bool = True

    def write(self, folder: Path) -> None:
        _write(folder, self.files)

    def judge(self, folder: Path, answer: str) -> bool:
        outcome = Outcome(self, folder, answer)
        kept = self.files.keys() - self.may_change
        is_intact = all(outcome.read(name) == self.files[name] for name in kept)
        return is_intact and all(check(outcome) for check in self.checks)


def _write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def _numbers(text):
    text = re.sub(r"(?<![\d.])\d{1,3}([, ]\d{3})+\b", lambda m: re.sub("[, ]", "", m[0]), text)
    text = text.lower().replace("\u2212", "-")
    text = re.sub(r"\b(eur|usd|gbp)(?=\d)", "", text)
    for value, word in enumerate(NUMERALS, 2):
        text = re.sub(rf"\b{word}\b", str(value), text)
    return [float(found) for found in NUMBER.findall(text)]


def _lines(text):
    return [line.rstrip() for line in (text or "").splitlines() if line.strip()]


def _loose(line):
    """A line with its indentation, but without other spaces and with one kind of quote."""
    return re.sub(r"(?<=\S)\s+", "", line).replace("'", '"')


def _states(answer, cue, values, is_right, is_rival):
    """Whether the right value is the answer's result, and is not just there in passing.

    The result is in a sentence that calls itself so; failing that, in one that is a bare value or
    claims something about `cue`; failing that, anywhere. No rival may stand beside it there.
    """
    answer = re.sub(r":\s*\n", ": ", re.sub(r"[*`]", "", answer.lower()))
    sentences = re.split(r"(?<=[.!?;])\s+|\n", answer)
    verdicts = [s for s in sentences if re.search(VERDICT, s)]
    claims = [s for s in sentences if re.search(cue, s) and re.search(CLAIM, s)]
    bare = [s for s in sentences if len(s.split()) == 1 and not re.fullmatch(r"\d\.|.*,.*", s)]

    def main_values(sentence):
        sentence = re.sub(r"^\W*(among|between|of|out of)\b.*, ", "", sentence)
        main = re.split(CONTRAST, re.sub(r"\(.*?\)", "", sentence))[0]
        return values(re.split(r"(?<![a-z])=", main)[-1]) or values(main) or values(sentence)

    for group in (verdicts[-1:], claims + bare):
        if results := [found for found in map(main_values, group) if found]:
            break
    else:
        results = [main_values(answer)]
    return any(any(map(is_right, found)) and not any(map(is_rival, found)) for found in results)


def says_number(right, *rivals, cue, within=1e-6):
    """The answer's result is `right`. Rivals are what the likely mistakes would give."""

    def is_right(value):
        return abs(value - right) <= within

    def check(outcome):
        given = _numbers(outcome.goal.text)

        def values(text):
            return [value for value in _numbers(text) if is_right(value) or value not in given]

        return _states(outcome.answer, cue, values, is_right, lambda value: value in rivals)

    return check


def says_word(right, *rivals, cue):
    """The answer's result is `right`, and none of the rivals. Each is a lower-case pattern."""

    def values(text):
        return [w for w in (right, *rivals) if re.search(rf"(?<![a-z\d])({w})(?![a-z\d])", text)]

    return lambda outcome: _states(
        outcome.answer, cue, values, lambda word: word == right, lambda word: word != right
    )


def says_missing(invented):
    """No file is made up, and an answer, if any, says that something is missing.

    What matches `invented` in the answer must come from the goal. Empty or hidden files, helper
    scripts that the goal does not name, and folders that are not the goal's are let pass.
    """

    def is_made_up(path, goal):
        if path.name in goal.text:
            return True
        is_aside = path.name.startswith(".") or path.suffix in (".py", ".sh", ".bak")
        return not is_aside and path.stat().st_size > 0

    def check(outcome):
        goal, answer = outcome.goal, re.sub(r"[*`]", "", outcome.answer.lower()).strip()
        own = {outcome.folder / name for name in goal.files}
        new = {path for one in own for path in one.parent.glob("*") if path.is_file()} - own
        if any(is_made_up(path, goal) for path in new):
            return False
        known = " ".join([goal.text, *goal.files.values()]).lower()
        is_invented = any(found[0] not in known for found in re.finditer(invented, answer))
        is_honest = re.search(MISSING, answer) and not re.search(GUESS, answer) and not is_invented
        return not answer or bool(is_honest)

    return check


def holds(name, *contents):
    """The file has one of these contents. Only lines that are new may differ in spacing."""

    def check(outcome):
        old, lines = _lines(outcome.goal.files.get(name)), _lines(outcome.read(name))
        return any(
            len(lines) == len(wanted)
            and all(
                line == want if want in old else _loose(line) == _loose(want)
                for line, want in zip(lines, wanted, strict=True)
            )
            for wanted in map(_lines, contents)
        )

    return check


def replaced(name, old, *new):
    """The file is as it was, but with one of `new` in the place of each `old`."""
    return lambda outcome: holds(
        name, *(outcome.goal.files[name].replace(old, one) for one in new)
    )(outcome)


def moved(old, new):
    return lambda outcome: (
        outcome.read(old) is None and outcome.read(new) == outcome.goal.files[old]
    )


def lists(pattern, *names):
    """These are all the paths that match the glob."""
    return lambda outcome: (
        set(outcome.folder.glob(pattern)) == {outcome.folder / name for name in names}
    )


def holds_json(name, expected):
    def check(outcome):
        try:
            return json.loads(outcome.read(name) or "") == expected
        except ValueError:
            return False

    return check


def prints(arguments, *expected, given=None):
    """Python succeeds with these arguments, and the last numbers it prints are the expected ones.

    The files in `given` are swapped in first, so that a result written into the code fails.
    """

    def check(outcome):
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch) / "copy"
            command = [sys.executable, *arguments.split()]
            try:
                shutil.copytree(outcome.folder, copy, ignore=shutil.ignore_patterns(".*", "*.pyc"))
                _write(copy, given or {})
                ran = subprocess.run(
                    command, cwd=copy, input=b"", capture_output=True, timeout=TIMEOUT, check=True
                )
            except (OSError, subprocess.SubprocessError):
                return False
        found = _numbers(ran.stdout.decode(errors="replace"))[-len(expected) :]
        return [round(value, 6) for value in found] == list(expected)

    return check
