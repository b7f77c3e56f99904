"""Scan a command for sh or bash, to find its pipelines and how the shell reads each slot."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

SLOT = "\0"  # no command can hold it

# "operand" is the word of a `${x:-word}` or `${x#word}` that stands in double quotes.
Quoting = Literal["none", "double", "single", "ansi", "operand"]


class Rule(NamedTuple):
    """Gives the values that are safe in a place where quoting is not enough."""

    pattern: str
    reason: str


_INTEGER = Rule(r"[+-]?[0-9]+", "in arithmetic, so it must be an integer")
_NAME = Rule(r"\w+", "as a variable's name, so it may hold only letters, digits and _")
# bash expands the word after >& twice, and dash ignores quotes in a here-document's patterns.
_DESCRIPTOR = Rule(r"[\w./+-]+", "after >&, so it must be a number or a plain file name")
_LITERAL = Rule(r"[^*?[\\]*", "in a here-document's pattern, so it may not hold *, ?, [ or \\")
# bash runs the $(...) of `a[$(...)]` wherever it takes that text for a number or a variable's name.
_NO_SUBSCRIPT = Rule(
    r"(?s)(?!(?>.*?\w\[).*[$`]).*",
    "where the shell may evaluate it, so it may not hold $ or ` after a name and [",
)
_NO_EXPANSION = Rule(r"[^$`]*", "where the shell evaluates it, so it may not hold $ or `")
_IN_A_COMMENT = Rule(r"(?s).*", "")

_OPERATOR = re.compile(r";;&?|;&|<<<|<<-?|[<>]&|>\||&>|&&|\|[|&]|[;&|<>()\n]")
# A keyword may follow the end of a compound command at once, as in `if { a; } then b; fi`.
_BEFORE_A_COMMAND = frozenset(
    "! { } if then elif else fi while until do done time -p coproc command builtin".split()
)
_KEYWORD = re.compile(r"(then|elif|else|do|fi|done|esac|\})(?![^\s;&|<>()])")
_DECLARING = frozenset("declare typeset local export readonly".split())
_COMPARING = frozenset("-eq -ne -lt -le -gt -ge".split())
_TESTING = ("[[", "[", "test")
_PRINTF_V = ["printf", "-v"]
_NAMING = _DECLARING | {"read", "unset"}
_VARIABLE = re.compile(r"[A-Za-z_]|\$\{?[\w@*]")
_ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=", re.DOTALL)


@dataclass
class Slot:
    quoting: Quoting
    depth: int  # of command substitutions
    rule: Rule | None = None


@dataclass
class Pipeline:
    """Says where one command, or several joined by a pipe, stand in a script's text."""

    stages: list[tuple[int, int]]  # the start and end of each
    outer: "Pipeline | None"  # that of the compound command or substitution that holds it
    is_condition: bool  # of an `if`, `elif`, `while` or `until`
    is_negated: bool = False
    is_open: bool = False  # a | is the last thing read

    @property
    def start(self) -> int:
        return self.stages[0][0]

    @property
    def end(self) -> int:
        return self.stages[-1][1]

    @property
    def nest(self) -> "list[Pipeline]":
        """List this pipeline and all that hold it."""
        return [self, *self.outer.nest] if self.outer else [self]


def slots_of(command: str, *, may_evaluate: bool = False) -> list[Slot]:
    """List a command's slots. Raise ValueError, with the place, if one can take no value.

    A value may reach any variable, so all are restricted if the command evaluates one.
    """
    tables = re.findall(r"\b(?:declare|typeset|local) +-\w*A\w* +(\w+)", command)
    scanner = _Scanner(command, tables)
    try:
        scanner.commands()
    except RecursionError:
        raise ValueError("in a command that is nested so deeply") from None
    for slot in scanner.slots if may_evaluate or scanner.evaluated else ():
        slot.rule = slot.rule or _NO_SUBSCRIPT
    return scanner.slots


def pipelines_of(command: str) -> list[Pipeline]:
    """List in order the pipelines that the shell waits for, which leaves out those before a &."""
    scanner = _Scanner(command, [])
    with suppress(ValueError, RecursionError):  # a command that bash could not be given either
        scanner.commands()
    return sorted(scanner.pipelines, key=lambda pipeline: pipeline.start)


class _Pipelines:
    """Collects the pipelines of one list of commands, as its words and operators are read."""

    def __init__(self, found: list[Pipeline], outer: Pipeline | None) -> None:
        self._found, self._outer, self._in_a_condition = found, outer, False
        self.current: Pipeline | None = None

    def extend(self, start: int, end: int) -> Pipeline:
        pipeline = self.current or Pipeline([(start, end)], self._outer, self._in_a_condition)
        if pipeline.is_open:
            pipeline.stages.append((start, end))
        pipeline.stages[-1], pipeline.is_open = (pipeline.stages[-1][0], end), False
        self.current = pipeline
        return pipeline

    def first_word(self, word: str, start: int) -> None:
        """Take a word that stands where it would be a keyword."""
        if word in ("then", "elif", "else", "do"):
            self._in_a_condition = word == "elif"
            return self.finish()
        if word in ("}", "fi", "done", "esac") and self._outer:
            self.finish()
            self.current, self._outer = self._outer, self._outer.outer
            self._in_a_condition = self.current.is_condition
        pipeline = self.extend(start, start + len(word))
        pipeline.is_negated |= word == "!"
        if word in ("{", "if", "while", "until", "for", "select", "case"):
            self.current, self._outer = None, pipeline
            self._in_a_condition = word in ("if", "while", "until")

    def separator(self, operator: str) -> None:
        if self.current and operator in ("|", "|&"):
            self.current.is_open = True
        elif operator == "&":
            self.current = None
        elif not (self.current and self.current.is_open):  # a line may end after the |
            self.finish()

    def finish(self) -> None:
        pipeline, self.current = self.current, None
        if pipeline and not pipeline.is_open:
            self._found.append(pipeline)


@dataclass
class _Command:
    """Holds what has been read so far of a list of commands."""

    words: list[str] = field(default_factory=list)  # of the current one, without assignments
    open_cases: int = 0
    in_pattern: bool = False
    last_word: int = 0  # the index of its first slot
    redirection: str = ""  # an operator that waits for its word

    @property
    def program(self) -> str:
        return self.words[0] if self.words else ""

    @property
    def takes_numbers(self) -> bool:
        """Return whether the command evaluates its arguments, as `let` and `declare -i` do."""
        return self.program == "let" or (
            self.program in _DECLARING and any(re.match(r"-\w*i", word) for word in self.words)
        )

    def evaluates(self, word: str) -> bool:
        """Return whether an argument names a variable, or is reread as an array or reference."""
        if self.program in _DECLARING and _ASSIGNMENT.match(word.lstrip("\"'")):
            is_read_again = any(re.match(r"-\w*[aAn]", option) for option in self.words)
            return is_read_again and not word.endswith("=")
        is_text = self.program == "read" and re.fullmatch(r"-\w*[dip]", self.words[-1])
        return self.program in _NAMING and not is_text

    def add(self, word: str) -> None:
        if word == "esac" and self.open_cases and not self.words:
            self.open_cases, self.in_pattern = self.open_cases - 1, False
        elif word == "in" and self.program == "case" and len(self.words) == 2:
            self.words, self.open_cases, self.in_pattern = [], self.open_cases + 1, True
        elif self.ends_a_heading(word):
            self.words = []
        elif self.words or self.in_pattern:
            self.words.append(word)
        elif not (word in _BEFORE_A_COMMAND or _ASSIGNMENT.match(word)):
            self.words = [word]

    def ends_a_heading(self, word: str) -> bool:
        """Return whether a keyword may follow this word with no operator between."""
        if self.program in ("for", "select"):
            return word == "do" and len(self.words) == 2
        return self.words == ["function"] or (self.program, word) == ("[[", "]]")


class _Scanner:
    def __init__(self, text: str, tables: list[str], depth: int = 0) -> None:
        self._text, self._at, self._depth = text, 0, depth
        self._tables = tables  # associative arrays, whose subscripts are not arithmetic
        self.slots: list[Slot] = []
        self.evaluated: list[str] = []  # variables whose values are read as arithmetic or as names
        self._here_documents: list[tuple[str, str]] = []  # operator and word, until the line ends
        self._not_arithmetic: set[int] = set()
        self.pipelines: list[Pipeline] = []
        self._list = _Pipelines(self.pipelines, None)

    def commands(self, *, is_array: bool = False, is_glob: bool = False) -> None:
        """Read commands up to the `)` that closes them, or the end."""
        command, outer = _Command(), self._list
        self._list = _Pipelines([] if is_glob else self.pipelines, outer.current)
        while self._take(r"(?:[ \t]|\\\n)*") and (start := self._at) < len(self._text):
            if comment := self._take(r"#[^\n]*"):
                self.slots += [Slot("none", -1, _IN_A_COMMENT)] * comment[0].count(SLOT)
            elif self._take(r"[<>]\("):
                self._list.extend(start, self._at)
                self._substitution()
                self._list.extend(start, self._at)
            elif command.program != "[[" and self._double_parentheses():
                command.words = []
                self._list.extend(start, self._at)
            elif found := self._take(rf"(?:[0-9]+(?=[<>]))?({_OPERATOR.pattern})"):
                if not self._operator(found[1], command, start):
                    break
            else:
                self._argument(command, is_array=is_array)
        self._list.finish()
        self._list = outer

    def _operator(self, operator: str, command: _Command, start: int) -> bool:
        """Take an operator, and return False if it closes the list."""
        if operator == "\n":
            self._bodies()
        if command.program == "[[" or (command.program, operator) == ("case", "\n"):
            return True
        if operator[0] in "<>" or operator == "&>":
            command.redirection = operator
            self._list.extend(start, self._at)
        elif command.in_pattern:
            if operator == ")":
                command.words, command.in_pattern = [], False
                self._list.finish()
        elif operator == ")":
            return False
        else:
            if operator == "(":
                before = self._text[start - 1 : start]
                self._list.extend(start, self._at)
                self.commands(is_array=before == "=", is_glob=before in tuple("?*+@!"))
                self._list.extend(start, self._at)
            else:
                self._list.separator(operator)
            command.words = []
            command.in_pattern = bool(command.open_cases) and operator[:2] in (";;", ";&")
        return True

    def _argument(self, command: _Command, *, is_array: bool) -> None:
        start, first = self._at, len(self.slots)
        redirection, command.redirection = command.redirection, ""
        may_assign = command.program in ("", *_DECLARING) and not command.in_pattern
        if (is_array or may_assign) and not redirection:
            name = "" if is_array else r"\w+"
            if element := self._take(rf"({name})\[(?=[^\n]*\]\+?=)"):
                arrays = [element[1]] if name else re.findall(r"(\w+)\+?=\(", self._text[:start])
                self._subscript(arrays[-1] if arrays else "")
        if not _KEYWORD.match(self._text, start):  # so that a substitution in it has an outer
            self._list.extend(start, self._at)
        self._read(" \t\n;&|<>()", "none")
        word = self._text[start : self._at]
        is_first = not command.words and (word == "esac" or not command.in_pattern)
        if not redirection and (is_first or command.ends_a_heading(word)):
            self._list.first_word(word, start)
        else:
            self._list.extend(start, self._at)
        if redirection in ("<<", "<<-"):
            if SLOT in word:
                raise ValueError("in the word that ends a here-document")
            self._here_documents.append((redirection, word))
        elif redirection == ">&":
            self._restrict(first, _DESCRIPTOR)
        elif not redirection:
            previous = command.words[-1] if command.words else ""
            if command.takes_numbers or (command.program == "[[" and previous in _COMPARING):
                self._restrict(first, _INTEGER)
                self._note_variables(word)
            elif command.program == "[[" and word in _COMPARING:
                self._restrict(command.last_word, _INTEGER)
                self._note_variables(previous)
            elif previous == "-v" and (command.program in _TESTING or command.words == _PRINTF_V):
                self._restrict(first, _NAME)
                self.evaluated += re.findall(r"\$", word)
            elif command.words == ["printf"] and word.lstrip("\"'-v").startswith(SLOT):
                self.evaluated.append(word)  # it may be -v and a name
            elif command.evaluates(word):
                self._restrict(first, _NO_EXPANSION)
                self.evaluated += re.findall(r"\$", word)
            command.last_word = first
            command.add(word)

    def _read(self, ends: str, quoting: Quoting, *, in_body: bool = False) -> None:
        """Read up to one of these characters, outside any quotes and expansions."""
        while self._at < len(self._text) and self._text[self._at] not in ends:
            self._piece(quoting, in_body=in_body)

    def _piece(self, quoting: Quoting, *, in_body: bool = False) -> None:
        if self._take(SLOT):
            self.slots.append(Slot(quoting, self._depth))
        elif self._take(rf"\\{SLOT}"):
            raise ValueError("after a backslash")
        elif quoting == "none" and (quoted := self._take(r"'[^']*'?|\$'(?:\\.|[^'])*'?")):
            for rest in range(1, len(parts := quoted[0].split(SLOT))):
                has_escapes = quoted[0][0] == "$" and "\\" in "".join(parts[rest:])
                self.slots.append(Slot("ansi" if has_escapes else "single", self._depth))
        elif quoting != "double" and self._take('"'):
            self._read('"', "double", in_body=in_body)
            self._take('"')
        elif backquoted := self._take(r"`((?:\\.|[^`])*)`?"):
            escape = r"\\([$`\\])" if quoting == "none" else r'\\([$`\\"])'
            inner = self._inner(re.sub(escape, r"\1", backquoted[1]), self._depth + 1)
            if inner._text == backquoted[1]:  # with no escapes, it can be read in place
                inner._text, inner._at = self._text[: backquoted.end(1)], backquoted.start(1)
                inner.pipelines, inner._list = self.pipelines, self._list
            inner.commands()
        elif self._take(r"\$\{"):
            self._parameter(quoting, in_body=in_body)
        elif self._take(r"\$\["):
            self._arithmetic("[", "]")
        elif self._take(r"\$(?=\()"):
            if not self._double_parentheses():
                self._at += 1
                self._substitution()
        else:
            self._take(r"\\.|\$\$|.")

    def _substitution(self) -> None:
        waiting, self._here_documents = self._here_documents, []
        self._depth += 1
        self.commands()
        self._depth -= 1
        self._here_documents = waiting

    def _parameter(self, quoting: Quoting, *, in_body: bool) -> None:
        name = self._take(r"[#!]?(\w+|[-@*#?$!])")
        self.evaluated += [name[1]] if name and name[0][0] == "!" else []
        if self._take(SLOT):
            raise ValueError("in the name of a ${variable}")
        if name and self._take(r"\["):
            self._subscript(name[1])
        first, is_pattern = len(self.slots), bool(self._take(r"[#%/^,]"))
        if not is_pattern and self._take(r":(?![-=?+])"):
            return self._arithmetic("{", "}")
        # Single quotes are plain characters inside double quotes, except in a pattern.
        self._read("}", "none" if is_pattern or quoting == "none" else "operand", in_body=in_body)
        self._take(r"\}")
        if is_pattern and in_body:
            self._restrict(first, _LITERAL)

    def _subscript(self, array: str) -> None:
        if array in self._tables:
            self._read("]", "none")
            self._take(r"\]")
        else:
            self._arithmetic("[", "]")

    def _double_parentheses(self) -> bool:
        """Read `((...))`. As bash does, take `((...) ...)` for subshells, and read nothing."""
        start, first, evaluated = self._at, len(self.slots), len(self.evaluated)
        if start in self._not_arithmetic or not self._take(r"\(\("):
            return False
        self._arithmetic("(", ")")
        if self._take(r"\)"):
            return True
        self._not_arithmetic.add(start)
        self._at, self.slots[first:], self.evaluated[evaluated:] = start, [], []
        return False

    def _arithmetic(self, opener: str, closer: str) -> None:
        first, unclosed = len(self.slots), 1
        while unclosed and self._at < len(self._text):
            unclosed += {opener: 1, closer: -1}.get(self._text[self._at], 0)
            if variable := _VARIABLE.match(self._text, self._at):
                self.evaluated.append(variable[0])
            self._piece("double")
        self._restrict(first, _INTEGER)

    def _bodies(self) -> None:
        """Read the bodies of the here-documents of the line that has just ended."""
        waiting, self._here_documents = self._here_documents, []
        for operator, word in waiting:
            end = re.sub(r"""\\(.)|'([^']*)'|"([^"]*)\"""", r"\1\2\3", word)
            line = r"[^\n]*+\n" if end != word else r"(?:\\.|[^\n])*+\n"
            indent = r"\t*" if operator == "<<-" else ""
            body = self._take(rf"(?:{line})*?{indent}{re.escape(end)}(?:\n|\Z)|.*")
            assert body
            if end == word:
                self._inner(body[0], self._depth)._read("", "double", in_body=True)
            elif SLOT in body[0]:
                raise ValueError("in a quoted here-document")

    def _note_variables(self, word: str) -> None:
        if not word.lstrip('"').startswith(("$(", "`")):
            self.evaluated += _VARIABLE.findall(word)

    def _restrict(self, first: int, rule: Rule) -> None:
        """Give a rule to the slots read since `first`, except those of an inner command."""
        for slot in self.slots[first:]:
            if slot.depth == self._depth and slot.rule is not _INTEGER:
                slot.rule = rule

    def _inner(self, text: str, depth: int) -> "_Scanner":
        inner = _Scanner(text, self._tables, depth)
        inner.slots, inner.evaluated = self.slots, self.evaluated
        return inner

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL).match(self._text, self._at):
            self._at = found.end()
        return found
