"""Put an answer's Markdown in a report, where it can run nothing and load only its own plots."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from agent.common.text import printable
from agent.views.plots import Plots

DEEPEST = 50  # the parser stops at twice this, and a viewer may go on
MOST_GROWTH = 100  # a table can have far more than was written
_WEB = re.compile(r"https?://|mailto:", re.IGNORECASE)
_ELSEWHERE = re.compile(r"[^/]*:|//")
_TARGET = re.compile(r"(?<=\]\()(?:<([^<>\n]+)>|([^()\s]+))")
_FOOTNOTE = re.compile(r"\[\^[^\]\s]+\]:")  # GitHub renders text there that this parser skips
_FILE_NAME = re.compile(r"[\w./:=+~-]+")
_CELL_END = re.compile(r"(?<!\\)\|")


class _Parser(MarkdownIt):
    """This parser takes every link as one, so that its callers can judge them."""

    def __init__(self, *, html: bool) -> None:
        super().__init__("js-default", {"html": html, "breaks": True})

    def validateLink(self, url: str) -> bool:
        return True


def as_html(text: str, plots: Plots) -> Markup:
    """Render Markdown. A plot comes where it is placed, or else where it is first named."""
    parser, text = _Parser(html=False), printable(text)
    parser.disable("reference")  # which shows nothing of a line such as `[1]: 0.25`
    if _loses_a_cell(text, parser.parse(text)):
        parser.disable("table")
    if len(parser.render(text)) > MOST_GROWTH * len(text):
        return Markup("<pre>{}</pre>").format(text)
    tokens = parser.parse(text)
    placed = {plots.find(_address(one)) for one in _parts(tokens) if one.type == "image"}
    for one in _parts(tokens):
        if one.type == "image":
            one.type, one.content = "html_inline", _image(one, plots)
        elif one.type == "link_open" and not _WEB.match(address := _address(one)):
            one.attrs = {"title": printable(address)}
    for block in (one for one in tokens if one.type == "inline"):
        for path in (plots.find(one.rstrip(".:-")) for one in _FILE_NAME.findall(block.content)):
            if path and block.children and path not in placed | plots.tried:
                block.children.append(Token("html_inline", "", 0, content=figure(path, plots)))
    return Markup(parser.renderer.render(tokens, parser.options, {}))


def figure(path: Path, plots: Plots, caption: str = "") -> Markup:
    name, (url, fault) = plots.name(path), plots.embed(path)
    if fault:
        return Markup('<span class="plot"><small>{} is left out: {}</small></span>').format(
            name, printable(fault)
        )
    html = Markup('<span class="plot"><img src="{0}" alt="{1}"><small>{1}</small></span>')
    return html.format(url, f"{caption} · {name}" if caption else name)


def as_markdown(text: str, plots: Plots) -> str | None:
    """Point an answer's links at its plots. Return None if a viewer must not render it."""
    links = set[str]()

    def relinked(found: re.Match[str]) -> str:
        if not (path := plots.find(unquote(found[1] or found[2]))):
            return found[0]
        links.add(link := plots.link(path))
        return link

    text = _TARGET.sub(relinked, text)
    parser, references = _Parser(html=True), dict[str, object]()
    tokens = parser.parse(f"{text}\n\n---", references)  # an open block would take in the rule
    if references or _loses_a_cell(text, tokens):
        return None
    for one in _parts([*tokens, *parser.disable("table").parse(text)]):  # as some viewers do
        address = str(one.attrs.get("href", ""))
        is_unsafe = _ELSEWHERE.match(address) and not _WEB.match(address)
        is_foreign = one.type == "image" and one.attrs["src"] not in links
        if is_unsafe or is_foreign or one.type.startswith("html") or one.level > DEEPEST:
            return None
    return text if tokens[-1].type == "hr" and not _FOOTNOTE.search(text) else None


def _loses_a_cell(text: str, tokens: list[Token]) -> bool:
    """Return whether a table's row has more cells than its head, as with a `|` in its code."""
    lines, columns = re.split(r"\r\n?|\n", text), 0
    for before, token in pairwise(tokens):
        if token.type == "tr_open" and token.map:
            cells = len(_CELL_END.split(lines[token.map[0]].strip("> \t").strip("|")))
            columns = cells if before.type == "thead_open" else columns
            if cells > columns:
                return True
    return False


def _image(token: Token, plots: Plots) -> str:
    if (path := plots.find(address := _address(token))) and path not in plots.tried:
        return figure(path, plots, token.content)
    remark = "See above" if path else "Not shown, since it is no image in the workspace"
    return Markup("{} <small>[{}: {}]</small>").format(token.content, remark, printable(address))


def _address(token: Token) -> str:
    return unquote(str(token.attrs.get("src") or token.attrs.get("href", "")))


def _parts(tokens: list[Token]) -> Iterator[Token]:
    return (part for token in tokens for part in (token, *(token.children or ())))
