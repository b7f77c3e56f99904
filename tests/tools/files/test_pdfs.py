"""PDFs, which the file tools take as pages."""

import base64
import io
import re
import sys

import pytest
from pdfs import encrypted_pdf, pdf
from PIL import Image
from scripted import call, done

from agent.tools import converter
from agent.tools.context import Outputs

TOKEN = "ghp_" + "aB3dE6gH9jK2" * 3
RED = b"1 0 0 rg 0 0 1000000 1000000 re f"


def read(path="a.pdf", **more):
    return call("read_file", path=path, **more)


def test_any_page_is_read_directly(lab, results):
    lab.write("a.pdf", pdf(*(f"Text of {n}\n5 µm" for n in range(1, 3001))))
    late, last, beyond, lines = results(
        read(page=2999), read(page=3000, encoding="utf-8"), read(page=3001), read(start_line=2)
    )
    assert late == "[Page 2999 of 3000]\nText of 2999\n5 µm\n" + last
    assert last == "[Page 3000 of 3000]\nText of 3000\n5 µm\n"
    assert "its last page is 3000" in beyond and "give `page`" in lines


def test_reading_on_gives_every_line_once_and_no_secret(lab, results, read_on):
    sizes = [30, 30, 900, 30, 200, 200, 1]
    pages = ["".join(f"p{p}l{n} {TOKEN}\n" for n in range(size)) for p, size in enumerate(sizes)]
    lab.write("a.pdf", pdf(*pages, size=(612, 14000)))
    parts = results(read(), read_on)
    text = "".join(re.sub(r"\n\[(A secret|[\d,]+ more bytes).*", "", part) for part in parts)
    assert re.findall(r"(p\d+l\d+) \*{40}\n", text) == re.findall(r"p\d+l\d+", "".join(pages))
    assert any("page=3, offset=" in part for part in parts) and "aB3d" not in text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encrypted_pdf(), "it is encrypted"),
        (pdf("One")[:200], "it is damaged"),
        (pdf(), "it has no pages"),
        (b"<html>Please log in</html>", "is not a PDF, despite its name"),
    ],
    ids=range(4),
)
def test_a_refusal_names_the_cause(lab, results, data, cause):
    lab.write("a.pdf", data)
    for result in results(read(), call("view_image", path="a.pdf")):
        assert cause in result


def test_the_content_decides_what_is_a_pdf(lab, results):
    lab.write("1706.03762", pdf("One", RED))
    lab.write("late.PDF", b"HTTP/1.1 200 OK\r\n\r\n" + pdf("One"))
    lab.write("a.pdf", "<html>")
    lab.write("empty.pdf", "")
    assert results(
        read("1706.03762"), read("late.PDF"), read(encoding="utf-8"), read("empty.pdf")
    ) == [
        "[Page 1 of 2]\nOne\n[Page 2 of 2]\n[No text. If it is a scan, view_image shows it.]\n",
        "[Page 1 of 1]\nOne\n",
        "<html>",
        "(the file is empty)",
    ]


def test_page_is_refused_for_another_file(lab, results):
    lab.write("notes.txt", "A PDF starts with %PDF-1.4")
    first, second = results(read("notes.txt", page=1), read("notes.txt", page=2))
    assert first == "A PDF starts with %PDF-1.4" and "leave out `page`" in second


def test_a_huge_page_is_shown_small(lab, server):
    lab.write("a.pdf", pdf("One", RED, size=(1_000_000, 500_000)))
    server.will(call("view_image", path="a.pdf", page=2), done())
    lab.run_task()
    seen = server.requests[-1]
    image = Image.open(io.BytesIO(base64.b64decode(seen.images[0].split(",")[1])))
    assert image.size == (1568, 784) and image.getpixel((99, 99)) == (255, 0, 0)
    assert seen.results[0].startswith("Page 2 of 2.")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")
def test_a_page_that_needs_too_much_memory_harms_no_agent(lab, results):
    lab.write("a.pdf", pdf(b"BT /F 1 Tf " + b"(a)'" * 10_000_000, "Two"))
    first, second = results(read(), read(page=2))
    assert "needs over 1 GB of memory" in first and second == "[Page 2 of 2]\nTwo\n"


def test_a_slow_conversion_is_stopped(lab, results, monkeypatch):
    monkeypatch.setattr(converter, "SECONDS", 0)
    lab.write("a.pdf", pdf("One"))
    assert "it takes over 0 s" in results(read())[0]


def test_a_search_gives_pages_or_says_what_it_skipped(lab, results):
    lab.write("a.pdf", pdf("One", f"Before\nThe rate is {TOKEN}", RED))
    lab.write("locked.pdf", encrypted_pdf())
    skipped, by_glob, by_path = results(
        call("search_files", text="rate"),
        call("search_files", text="rate", glob="*.pdf"),
        call("search_files", text="rate", path="a.pdf", context=1),
    )
    assert 'Not searched (PDF; give glob="*.pdf"): a.pdf, locked.pdf' in skipped
    assert "page 2: The rate is" in by_glob and "locked.pdf: it is encrypted" in by_glob
    assert "page 2- Before" in by_path and "such as scans: a.pdf" in by_path
    assert "aB3d" not in by_glob + by_path


def test_no_file_tool_breaks_one(lab, results):
    path = lab.write("a.pdf", stored := pdf("One"))
    edited, written, created = results(
        call("edit_file", path="a.pdf", old="Helvetica", new="Times", encoding="latin-1"),
        call("write_file", path="a.pdf", content="[Page 1 of 1]\nTwo"),
        call("write_file", path="b.pdf", content="Two"),
    )
    assert "is a PDF" in edited and "is a PDF" in written and "text is no PDF" in created
    assert path.read_bytes() == stored and not (lab.root / "b.pdf").exists()


def test_the_model_and_the_person_are_told_of_a_missing_extra(lab, results, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    lab.write("a.pdf", pdf("One"))
    said = results(read(), call("view_image", path="a.pdf"))
    assert all("pip install '.[documents]'" in one for one in said)
    notices = [one.text for one in lab.events if type(one).__name__ == "Notice"]
    assert sum("pip install '.[documents]'" in one for one in notices) == 1


@pytest.mark.parametrize("limit", [3000, 50_000])
def test_reads_and_searches_fill_a_result_of_any_size(lab, results, monkeypatch, limit):
    fixed = property(lambda outputs: limit, lambda outputs, value: None)
    monkeypatch.setattr(Outputs, "limit", fixed, raising=False)
    line = "word " * 22 + "\n"
    lab.write("a.pdf", pdf(*[line * 5] * 200, size=(2000, 792)))
    lab.write("a.txt", line * 1000)
    search = call("search_files", text="word", path="a.txt")
    calls = read(), read("a.txt"), read("a.txt", start_line=2), search
    for result in results(*calls, context_tokens=200_000):
        assert 0.7 * limit < len(result) <= limit
