"""The text that a download gives."""

import re

import pytest
from pdfs import encrypted_pdf, pdf

from agent.common.errors import ToolError
from agent.tools.documents import text_of

URL = "https://example.org/docs/page.html"


def test_html_keeps_its_structure_and_has_absolute_links():
    page = """<html><head><style>p {}</style><script>alert(1)</script></head><body>
    <nav><a href="/">Home</a></nav><h1>Rates</h1>
    <p>It is 10<sup>3</sup> in H<sub>2</sub>O, by <a href="../a b.html">snake_case</a>.
    <p><math alttext="x^2"><mi>x</mi><mn>2</mn></math> <img src="data:image/png;base64,AA" alt="A">
    <table><tr><th>k<th>v<tr><td>a<td>1</table><pre><code>if a &lt; b:\n    c *= 2</code></pre>
    <pre><a href="v1.tar.gz">v1.tar.gz</a>  3K</pre><a href="http://[">odd</a>"""
    assert re.sub("\n+", "\n", text_of(page.encode(), "text/html", URL)).splitlines() == [
        "# Rates",
        "It is 10<sup>3</sup> in H<sub>2</sub>O, by [snake_case](https://example.org/a b.html).",
        "$x^2$ ![A]()",
        *("| k | v |", "| --- | --- |", "| a | 1 |"),
        *("```", "if a < b:", "    c *= 2", "```"),
        *("```", "[v1.tar.gz](https://example.org/docs/v1.tar.gz)  3K", "```"),
        "[odd](http://[)",
        "[Home](https://example.org/)",
    ]


def test_links_follow_the_base_and_items_need_no_end_tag():
    page = '<base href="/v2/"><ul>' + "".join(f'<li><a href="{n}">f</a>' for n in range(2000))
    lines = text_of(page.encode(), "text/html", URL).splitlines()
    assert lines == [f"* [f](https://example.org/v2/{n})" for n in range(2000)]


@pytest.mark.parametrize(
    ("data", "content_type", "text"),
    [
        ("<p>温度".encode("shift_jis"), 'TEXT/HTML; Charset="Shift_JIS"', "温度"),
        ('<meta charset="koi8-r"><p>Да'.encode("koi8-r"), "text/html", "Да"),
        ('<meta charset="koi8-r"><p>Да'.encode(), "text/html; charset=utf-8", "Да"),
        ("<p>5 µm".encode("utf-16"), "text/html; charset=utf-8", "5 µm"),
        ("<p>5 µm".encode(), "text/html; charset=nonsense", "5 µm"),
        ("“5 µm”".encode("cp1252"), "text/plain; charset=iso-8859-1", "“5 µm”"),
        ("a;µ\r\n".encode("cp1252"), "text/csv", "a;µ\r\n"),
        ('{"a": "<b>µ"}'.encode("utf-8-sig"), "application/ld+json", '{"a": "<b>µ"}'),
        (b"a = 1", "application/octet-stream", "a = 1"),
        (b"", "text/html", ""),
    ],
)
def test_text_is_decoded_as_a_browser_would(data, content_type, text):
    assert text_of(data, content_type, URL) == text


@pytest.mark.parametrize("content_type", ["application/pdf", "text/html", ""])
def test_a_pdf_comes_by_page_whatever_its_label(content_type):
    text = text_of(pdf("One\n5 µm", "Two"), content_type, URL)
    assert text == "[Page 1 of 2]\nOne\n5 µm\n[Page 2 of 2]\nTwo\n"


@pytest.mark.parametrize(
    ("data", "content_type", "cause"),
    [
        (b"PK\3\4", "application/zip", "is application/zip"),
        (b"\0\1", "", "is application/octet-stream"),
        (encrypted_pdf(), "application/pdf", "encrypted"),
        (pdf("One")[:200], "application/pdf", "damaged"),
        (pdf(), "application/pdf", "no pages"),
        (b"<div>" * 5000 + b"deep", "text/html", "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_refusal_names_the_cause(data, content_type, cause):
    with pytest.raises(ToolError, match=cause):
        text_of(data, content_type, URL)
