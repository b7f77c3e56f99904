"""Show a Jupyter notebook as its cells, and change their sources but no other byte of its JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from agent.common.errors import ToolError
from agent.common.fs import decoded
from agent.common.redaction import Redactor
from agent.tools.file_text import TextFile

SUFFIX = ".ipynb"
LARGEST = 100_000_000  # bytes
KEPT = 1000  # characters, at each end of a cell's outputs
_HEADING = (
    '[A notebook. edit_file changes its code and text. For its JSON, give encoding="utf-8".]\n'
)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_TOKEN = re.compile(rf"({_STRING.pattern})(\s*:\s*)?|([\[{{])|([\]}}])")
_NOISE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")  # the colours of a traceback
_BASE64 = re.compile(r"(?<=;base64,)[\w+/=]{200,}")


class Notebook:
    """A model reads `shown`, and its edit is made in `editable`, which has the same line numbers.

    There the headings and outputs are blank, and a NUL stands on each side of a cell's source, so
    that no match can reach beyond one cell.
    """

    def __init__(self, text: str, redactor: Redactor) -> None:
        self._text, parts = text, [_HEADING]
        for number, cell in enumerate(json.loads(text)["cells"], 1):
            parts[-1] += f"[Cell {number}, {cell['cell_type']}]\n"
            outputs = redactor.text("\n".join(map(_output_text, cell.get("outputs", ()))))
            if len(outputs) > 2 * KEPT:  # after redaction, since the cut could split a secret
                outputs = f"{outputs[:KEPT]}\n[The middle is cut.]\n{outputs[-KEPT:]}"
            parts += ("".join(cell["source"]) + "\n", outputs and f"[Output]\n{outputs}\n")
        self.shown = _BASE64.sub("…", "".join(parts))
        parts[::2] = ["\n" * part.count("\n") for part in parts[::2]]
        self.editable = "\0".join(parts)

    def edited(self, editable: str) -> str:
        """Return the notebook's JSON, with the sources that a changed `editable` has."""
        text, before, after = self._text, self.editable.split("\0"), editable.split("\0")
        if len(after) != len(before) or after[::2] != before[::2]:
            raise ToolError("An edit of a notebook must stay inside a cell's source, with no NUL.")
        for start, old, new in [*zip(self._starts(), before[1::2], after[1::2], strict=True)][::-1]:
            if new != old:
                _, end = json.JSONDecoder().raw_decode(text, start)
                text = text[:start] + _respelt(text[start:end], new.removesuffix("\n")) + text[end:]
        return text

    def _starts(self) -> Iterator[int]:
        """Yield where each cell's source starts in the JSON. Metadata may have that key too."""
        depth, section = 0, ""
        for token in _TOKEN.finditer(self._text):
            string, colon, opening, closing = token.groups()
            depth += bool(opening) - bool(closing)
            if colon and depth == 1:
                section = string
            elif colon and (depth, section, string) == (3, '"cells"', '"source"'):
                yield token.end()


def parsed(name: str, data: bytes, redactor: Redactor) -> Notebook | None:
    """Return None for another file, or a notebook that is damaged, which is then plain text."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Notebook(decoded(data), redactor) if name.lower().endswith(SUFFIX) else None
    return None


def as_shown(name: str, file: TextFile, redactor: Redactor) -> TextFile:
    """Return a notebook's cells as a file, and any other file as it is."""
    notebook = name.lower().endswith(SUFFIX) and parsed(name, file.read(0, LARGEST), redactor)
    return TextFile.of(notebook.shown) if notebook else file


def refuse_to_break(name: str, before: bytes, after: bytes, redactor: Redactor) -> None:
    if not parsed(name, after, redactor) and parsed(name, before, redactor):
        raise ToolError(f"{name} would no longer open: it must stay a notebook's JSON.")


def _output_text(output: dict[str, Any]) -> str:
    data = output.get("data", {})
    text = "".join(output.get("text") or data.get("text/plain", ""))
    if output.get("output_type") == "error":
        text = "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}"
    others = [f"[{kind} is not shown]" for kind in data if kind != "text/plain"]
    return "\n".join([*_NOISE.sub("", text).splitlines(), *others])


def _respelt(stored: str, source: str) -> str:
    """Write a source in the layout of the stored one. A line that stays keeps its escapes."""
    if not (stored.startswith("[") and _STRING.search(stored)):
        return json.dumps(source, ensure_ascii=False)
    opening, *commas, closing = _STRING.split(stored)
    spelt = {json.loads(one): one for one in _STRING.findall(stored)}
    lines = re.findall(r".*\n|.+", source)
    strings = (spelt.get(line) or json.dumps(line, ensure_ascii=False) for line in lines)
    return opening + (commas[0] if commas else f",{opening[1:]}").join(strings) + closing
