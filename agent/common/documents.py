"""Read YAML, JSON or CSV into lists, mappings and text, with limits and with line numbers.

Every scalar stays the text that was typed, as in YAML 1.2's failsafe schema: `no`, `007` and `1.10`
are fine ids, and it is the field that says when text is a number.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from agent.common.errors import UsageError
from agent.common.fs import decoded, read_bytes, read_text
from agent.common.text import some_of

MOST_BYTES = 10_000_000
MOST_DEPTH = 20
SHEETS = (".csv", ".tsv")
_STRING_OR_COMMENT = re.compile(
    r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|//[^\n]*|/\*.*?\*/""", re.DOTALL
)
_MISTAKES = {
    **dict.fromkeys(("//", "/*", "# "), "it cannot hold comments"),
    "``": "a Markdown fence was copied with it",
    "": "it is empty, or ends too soon",
}


class LocatedMapping(dict[str, Any]):
    """This mapping knows the line on which it starts, and that of each key."""

    line: int | None = None
    key_lines: dict[str, int]


class Bare(str):
    """This scalar was typed without quotes."""


class _Node(NamedTuple):
    value: Any
    size: int  # with aliases expanded


def read_document(path: Path) -> tuple[Any, bytes]:
    return _read(path, _json if path.suffix.lower() == ".json" else _yaml)


def read_json(path: Path) -> Any:
    """Read a JSON file, keeping its numbers as numbers."""
    return _read(path, partial(_json, number=None))[0]


def read_commented(path: Path) -> Any:
    """Read YAML, or JSON that may have comments and trailing commas."""
    return _read(path, _json5 if path.suffix.lower().startswith(".json") else _yaml)[0]


def read_list(path: Path, template: str) -> tuple[Any, str]:
    """Return a sweep's items and their file's text. `template` may name only a sheet's columns."""
    if path.suffix.lower() in SHEETS:
        text = read_text(path, MOST_BYTES)
        return _sheet(path, text, template), text
    found, data = read_document(path)
    return found, decoded(data, "replace")


def _sheet(path: Path, text: str, template: str) -> list[dict[str, str]]:
    (first, header), *rows = list(_rows(path, text)) or [(1, [])]
    names = [re.sub(r"[^\w-]+", " ", cell).strip().replace(" ", "_") for cell in header]
    columns = {name: place for place, name in enumerate(names) if name}
    where, fields = f"{path.name}, line {first}", [f"{{item.{name}}}" for name in columns]
    if not columns:
        raise ValueError(f"{where}: the first row should name the columns")
    if twice := [name for name, place in columns.items() if names.index(name) != place]:
        raise ValueError(f"{where}: two columns are named {twice[0]}; rename one")
    for line, cells in rows:
        # pandas and R write the rows' numbers in a first column with no name.
        filled = {place for place, cell in enumerate(cells) if place and cell.strip()}
        if len(cells) <= max(columns.values()) or not filled.issubset(columns.values()):
            raise ValueError(
                f"{path.name}, line {line}: its values do not match the columns of line {first} "
                f"({some_of(columns)}). Name every column in the first row, fill out every row, "
                "and quote a value that holds the separator"
            )
        if cells == header:
            raise ValueError(f"{path.name}, line {line}: it repeats the names of the columns")
    for used in re.findall(r"(?<!\$)\{item(?:[.\[][^{}]*)?\}", template):
        # In a plain list with no header, {item} would lose the first value.
        if used not in fields and (used != "{item}" or len(columns) == 1):
            raise ValueError(f"{where}: {used} is no column. The row names {some_of(fields, 30)}")
    return [{name: cells[place] for name, place in columns.items()} for _, cells in rows]


def _rows(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with its line. Excel takes `sep=;` as a hint."""
    if hint := re.match(r"sep=(.)(?=\n)", text):
        text = text[hint.end() :]
    header = re.sub(r'"[^"]*"', "", text).lstrip("\n ").partition("\n")[0]
    stated = hint[1] if hint else "\t" if path.suffix.lower() == ".tsv" else ""
    # Where a header has two of these, the comma is the likeliest to be part of a name.
    separator = stated or next((one for one in "\t;" if one in header), ",")
    is_spaced = 0 < header.count(separator) == header.count(f"{separator} ")  # as typed by hand
    rows = csv.reader(StringIO(text), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = 1
    try:
        for cells in rows:
            if any(map(str.strip, cells)):
                yield line, cells
            line = rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path.name}, line {line}: check its quotes ({error})") from None


def _read(path: Path, parse: Callable[[bytes], Any]) -> tuple[Any, bytes]:
    data = read_bytes(path, MOST_BYTES)
    try:
        return parse(data), data
    except json.JSONDecodeError as error:
        before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
        cause: str | None = _MISTAKES.get(after[:2], error.msg)
        if before.endswith(",") and after[:1] in ("]", "}"):
            cause = "a comma stands before the closing bracket"
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON: {cause}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: {_yaml_cause(error, data, line)}.") from None
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"{path} is not UTF-8 text ({cause}). Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from None


def _yaml_cause(error: yaml.MarkedYAMLError, data: bytes, line: int) -> str:
    *before, text = [b"", *data.splitlines(), b""][: line + 1]
    if text.startswith(b"```"):
        return _MISTAKES["``"]
    if text.lstrip(b" ").startswith(b"\t"):
        return "YAML is indented with spaces, and this is a tab"
    if "\xa0".encode() in before[-1] + text:
        return f"{error.problem}; there is a no-break space here or on the line above"
    return f"{error.problem} ({error.context})" if error.context else str(error.problem)


def _json(data: bytes, number: type[Bare] | None = Bare) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {key!r} stands twice in one object")
            found[key] = value
        return found

    return json.loads(data, object_pairs_hook=mapping, parse_int=number, parse_float=number)


def _json5(data: bytes) -> Any:
    try:
        return _json(data)
    except json.JSONDecodeError as error:
        if not error.doc.strip() or error.doc.startswith("```"):
            raise  # `_read` names these
        return loose_json(error.doc, number=Bare)


def loose_json(text: str, number: type[Bare] | None = None) -> Any:
    """Parse JSON that may have comments, trailing commas, single quotes and bare keys."""
    from json5 import parse

    numbers: dict[str, Any] = {"parse_int": number, "parse_float": number}
    value, fault, _ = parse(text, strict=False, allow_duplicate_keys=False, **numbers)
    if fault:
        raise ValueError(re.sub(r"^<string>:(\d+)", r"line \1 is not valid JSON:", fault))
    for string in filter(None, _STRING_OR_COMMENT.findall(text)):
        # JSON5 would drop such a backslash, and so change a path or a pattern.
        if unknown := set(re.findall(r"\\(.)", string)) - {*'"\\/bfnrtu', string[0]}:
            raise ValueError(f"\\{min(unknown)} is not valid in JSON; write a backslash as \\\\")
    return value


def _yaml(data: bytes) -> Any:
    # From the parser's events, since a loader would expand an alias bomb before we could count it.
    events: Iterator[Any] = yaml.parse(data, Loader=yaml.CBaseLoader)
    anchors: dict[str, _Node] = {}

    def node(event: Any, depth: int) -> _Node:
        if depth > MOST_DEPTH:
            raise _fault(event, "nested too deeply")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _fault(
                    event, f"*{event.anchor} names no earlier anchor; quote it if it is text"
                )
            return anchors[str(event.anchor)]
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise _fault(event, f"text that starts with {event.tag[0]} needs quotes")
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in ("", "~", "null")
            text = event.value if event.style else Bare(event.value)
            made = _Node(None if is_null else text, len(text) + 1)
        else:
            made = collection(event, depth)
        if event.anchor:
            anchors[event.anchor] = made
        return made

    def collection(start: Any, depth: int) -> _Node:
        items, size = [], 1
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            child = node(event, depth + 1)
            items.append((child.value, event))
            if (size := size + child.size) > MOST_BYTES:
                raise _fault(event, "over the limit of 10 MB once its aliases are expanded")
        is_list = isinstance(start, yaml.SequenceStartEvent)
        return _Node([value for value, _ in items] if is_list else _mapping(start, items), size)

    roots = (node(next(events), 0) for one in events if isinstance(one, yaml.DocumentStartEvent))
    documents = [root.value for root in roots if root.value is not None]
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents, and should be one")
    return documents[0] if documents else None


def _mapping(start: Any, items: list[tuple[Any, Any]]) -> LocatedMapping:
    mapping = LocatedMapping()
    mapping.line, mapping.key_lines = start.start_mark.line + 1, {}
    for (key, event), (value, _) in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):
            raise _fault(
                event, "a key must be text; put quotes around text that starts with { or ["
            )
        if key in mapping.key_lines:
            raise _fault(event, f"the key {key!r} stands twice")
        mapping.key_lines[key] = event.start_mark.line + 1
        if key != "<<":
            mapping[key] = value
            continue
        for merged in value if isinstance(value, list) else [value]:
            if not isinstance(merged, dict):
                raise _fault(event, "<< takes a mapping")
            mapping.update({name: one for name, one in merged.items() if name not in mapping})
    return mapping


def _fault(event: Any, cause: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=event.start_mark)
