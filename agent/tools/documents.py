"""Give the text of a web page or a PDF, and the image of a PDF's page. All of this blocks."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from email.message import Message
from importlib.util import find_spec
from typing import BinaryIO

from agent.common.errors import ToolError, missing_extra
from agent.common.output import PREFIX
from agent.tools import converter
from agent.tools.file_text import Encoding, is_utf8

LONGEST_TEXT = 50_000_000  # bytes, of a whole PDF
NO_TEXT = "[No text. If it is a scan, view_image shows it.]"
HEADING = re.compile(r"\[Page \d+ of \d+\]")
_PDF = re.compile(rb"(?:\xef\xbb\xbf)?\s*%PDF-\d")
_TEXT = re.compile(r"text/.+|.+[/+-](json|jsonl|ndjson|xml|yaml|toml|csv|javascript|sh|tex|bibtex)")
_META = re.compile(rb"<(?:meta|\?xml)[^<>]+(?:charset|encoding)\s*=\s*[\"']?([\w-]+)", re.I)


class MissingExtraError(ToolError):
    """A tool needs an extra, so the person is told as well as the model."""


def text_of(data: bytes, content_type: str, url: str) -> str:
    """Return a download as text: HTML as Markdown, a PDF by page, and other text as it is."""
    header = Message()
    header["Content-Type"] = content_type or "application/octet-stream"
    kind, charset = header.get_content_type(), header.get_content_charset()
    if is_pdf(data) or kind == "application/pdf":
        text, following = pages(data, url)
        return text + (f"[Pages from {following} on are left out.]" if following else "")
    if kind in ("text/html", "application/xhtml+xml"):
        declared = (found := _META.search(data[:4096])) and found[1].decode()
        html = _decoded(data, charset or declared).encode(errors="replace")
        return _convert(html, url, converter.write_markdown, url).decode()
    is_unlabelled_text = kind == "application/octet-stream" and b"\0" not in data and is_utf8(data)
    if _TEXT.fullmatch(kind) or is_unlabelled_text:
        return _decoded(data, charset)
    raise ToolError(f"{url} is {kind}, and not text, HTML or a PDF. A command can download it.")


def is_pdf(start: bytes, name: str = "") -> bool:
    """Go by the content. Under a PDF's name, the header may come after other bytes."""
    is_late = name.lower().endswith(".pdf") and b"%PDF-" in start[:1024]
    return bool(_PDF.match(start) or is_late) and not name.startswith(PREFIX)


def pages(
    source: BinaryIO | bytes, name: str, first: int = 1, budget: int = LONGEST_TEXT
) -> tuple[str, int | None]:
    """Return the text of a page and of as many more as fit, and the next page's number, if any."""
    count, texts = json.loads(_convert(source, name, converter.write_pages, first, budget))
    text = "".join(f"[Page {n} of {count}]\n{t or NO_TEXT}\n" for n, t in enumerate(texts, first))
    return text, first + len(texts) if first + len(texts) <= count else None


def page_image(source: BinaryIO, name: str, page: int, longest_side: int) -> tuple[int, bytes]:
    """Return the number of pages, and one of them as a PNG."""
    count, png = _convert(source, name, converter.write_image, page, longest_side).split(b"\n", 1)
    return int(count), png


def refuse_as_pdf(name: str, page: int) -> None:
    """Refuse a file that is no PDF, if its name or the page that is asked for says otherwise."""
    if name.lower().endswith(".pdf"):
        advice = 'A download may have failed. If it is text, read it with encoding="utf-8".'
        raise ToolError(f"{name} is not a PDF, despite its name. {advice}")
    if page > 1:
        raise ToolError(f"{name} is not a PDF, so leave out `page`.")


def _decoded(data: bytes, charset: str | None) -> str:
    """Decode as a browser does: by the byte order mark, the label, or else what is likely."""
    try:
        encoding = Encoding.of(data, charset or ("utf-8" if is_utf8(data) else "cp1252"))
    except ToolError:
        return _decoded(data, None)
    name = "cp1252" if encoding.name in ("ascii", "iso8859-1") else encoding.name
    return data.removeprefix(encoding.mark).decode(name, "replace")


def _convert(source: BinaryIO | bytes, name: str, job: Callable[..., None], *args: object) -> bytes:
    """Run a function of the converter in a process of its own, and return what it writes."""
    if not all(map(find_spec, ("lxml", "markdownify", "pypdfium2"))):
        raise MissingExtraError(*missing_extra("Reading a PDF or a web page", "documents").args)
    if isinstance(source, bytes):
        with tempfile.TemporaryFile() as file:
            file.write(source)
            file.seek(0)
            return _convert(file, name, job, *args)
    command = [sys.executable, "-P", converter.__file__, job.__name__, json.dumps(args)]
    try:  # in a group of its own, since Ctrl-C lets a call finish
        done = subprocess.run(
            command, stdin=source, capture_output=True, timeout=converter.SECONDS, process_group=0
        )
    except subprocess.TimeoutExpired:
        raise ToolError(f"Cannot read {name}: it takes over {converter.SECONDS} s.") from None
    if done.returncode == converter.REFUSED:
        raise ToolError(f"Cannot read {name}: {done.stdout.decode()}.")
    if done.returncode:
        cause = f"it is damaged, or needs over {converter.MEMORY >> 30} GB of memory"
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ToolError(f"Cannot read {name}: {cause}. {last}".strip())
    return done.stdout
