"""Convert a PDF or a web page on standard input. `documents.py` runs this as a script.

pdfium is not thread-safe, and a document can make a library crash, or take any memory and time. In
a process of its own, that harms no agent. Nothing of Stayer is imported, so that it starts quickly.
"""

import json
import resource
import sys
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import urljoin

MEMORY = 1 << 30  # bytes
SECONDS = 60
REFUSED = 3  # the exit code when the output is the reason for a refusal
# pdfium ends a line with CRLF, or with 2 for a hyphen. A font with no Unicode gives other controls.
_PLAIN = dict.fromkeys(range(32), "\ufffd") | {2: "-", 9: "\t", 10: "\n", 13: ""}


def write_markdown(url: str) -> None:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    soup: Any = BeautifulSoup(sys.stdin.buffer.read().decode(), "lxml")
    base = _absolute(url, tag["href"]) if (tag := soup.find("base", href=True)) else url
    for tag in soup(["svg", "template"]):
        tag.extract()
    for tag in soup("nav"):  # a reader sees the start first
        soup.append(tag)
    for tag in soup(["aside", "figure", "footer", "header", "main", "nav", "summary", "title"]):
        tag.name = "div"  # markdownify would run their words together
    for tag in soup("math", alttext=True):
        tag.replace_with(f"${tag['alttext']}$")
    for tag in soup("img", src=True):
        tag["src"] = _absolute(base, tag["src"])
    for tag in soup("a", href=True):
        tag["href"] = _absolute(base, tag["href"])
        if tag.parent.name == "pre":  # as in a directory listing; markdownify would drop the link
            tag.replace_with(f"[{tag.text}]({tag['href']})")
    style: dict[str, Any] = {"heading_style": "atx", "sub_symbol": "<sub>", "sup_symbol": "<sup>"}
    style |= {"escape_asterisks": False, "escape_underscores": False, "table_infer_header": True}
    converter: Any = MarkdownConverter(**style)
    sys.stdout.buffer.write(converter.convert_soup(soup).strip().encode())


def write_pages(first: int, budget: int) -> None:
    """Write the page count and the text of pages as JSON: one page, and as many more as fit."""
    pdf, texts = _open_pdf(first), list[str]()
    for index in range(first - 1, len(pdf)):
        try:
            text = (page := pdf[index]).get_textpage().get_text_bounded().translate(_PLAIN).strip()
            page.close()
        except RuntimeError:
            text = "[This page is damaged.]"
        budget -= len(text.encode()) + 40 if text else 1000  # with its heading; a few blank ones do
        if budget < 0 and texts:
            break
        texts.append(text)
    json.dump([len(pdf), texts], sys.stdout)


def write_image(number: int, longest_side: int) -> None:
    """Write the page count on a line, and then a page as a PNG."""
    pdf = _open_pdf(number)
    page = pdf[number - 1]
    image = page.render(scale=(longest_side - 0.5) / max(page.get_size())).to_pil()
    sys.stdout.buffer.write(b"%d\n" % len(pdf))
    image.save(sys.stdout.buffer, "PNG", compress_level=3)


def _absolute(base: str, link: str) -> str:
    with suppress(ValueError):
        return "" if link.startswith(("data:", "javascript:")) else urljoin(base, link.strip())
    return link


def _open_pdf(page: int) -> Any:
    import pypdfium2

    try:
        pdf = pypdfium2.PdfDocument(sys.stdin.buffer)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            _refuse("it is encrypted, and needs a password")
        _refuse("it is damaged, or still being written" if error.err_code else "it has no pages")
    if page > len(pdf):
        _refuse(f"its last page is {len(pdf)}")
    return pdf


def _refuse(reason: str) -> NoReturn:
    sys.stdout.write(reason)
    sys.exit(REFUSED)


if __name__ == "__main__":
    limits = {resource.RLIMIT_AS: MEMORY, resource.RLIMIT_CPU: 2 * SECONDS, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # the limit is lower already, or macOS has none
            resource.setrlimit(kind, (limit, limit))
    try:
        globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    except RecursionError:
        _refuse("its elements are nested too deeply")
