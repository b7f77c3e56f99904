"""read_file: ranges of lines, pages and encodings."""

import gzip
import io
import re

import pytest
from PIL import Image
from scripted import call

MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def read(path="f", **arguments):
    return call("read_file", path=path, **arguments)


def without_note(part):
    return re.sub(r"\n\[[^\n]*\]$", "", part)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n"), ("utf-32", "\n")],
)
def test_a_range_has_both_ends_and_says_what_remains(lab, results, encoding, newline):
    lines = [f"Ċਅ\f\u2028 step {n}" for n in range(1, 30_001)]  # in UTF-16, Ċ has the byte 0A
    lab.write("f", newline.join(lines).encode(encoding))
    middle, start, end, past, found = results(
        read(start_line=24_000, end_line=24_001),
        read(end_line=1),
        read(start_line=30_000, end_line=99_999),
        read(start_line=30_001),
        call("search_files", text="step 24000"),
    )
    assert without_note(middle).rstrip("\r").split(newline) == lines[23_999:24_001]
    assert middle.endswith('5,999 more lines after: read_file(path="f", start_line=24002)]')
    assert without_note(start).rstrip("\r") == lines[0]
    assert end == f"{lines[-1]}\n[Lines 30000 to 30000, and no lines remain]"
    assert past == "(the file has only 30,000 lines)"
    assert "line 24000: " in found


def test_a_long_range_comes_in_whole_lines(lab, results, read_on):
    lines = [f"é {n:>20}" for n in range(1, 1201)]
    lab.write('a "b"', "\n".join(lines).encode() + b"\n")
    parts = results(read('a "b"', start_line=2), read_on)
    assert len(parts) == 3
    assert "\n".join(map(without_note, parts)).split("\n") == lines[1:]


def test_a_line_longer_than_a_page_is_read_on_by_offset(lab, results, read_on):
    lab.write("f", f"first\n{'語' * 5000}\nlast")
    cut, rest = results(read(start_line=2, end_line=2), read_on)
    assert "Line 2 is cut short, with 1 more line after" in cut
    assert without_note(cut) + rest == f"{'語' * 5000}\nlast"


@pytest.mark.parametrize("encoding", [*MARKED, "shift_jis"])
def test_pages_join_up_in_any_encoding(lab, results, read_on, encoding):
    is_marked = encoding in MARKED
    text = ("a語😀\n" if is_marked else "a語表\n") * 2500
    lab.write("f", ("\ufeff" * is_marked + text).encode(encoding))
    parts = results(read(encoding="shift_jis"), read_on)  # a mark overrules the argument
    assert len(parts) > 1 and "".join(map(without_note, parts)) == text


def test_an_offset_inside_a_character_gives_all_of_it(lab, results):
    lab.write("f", "a語b")
    lab.write("wide", "a😀b".encode("utf-16"))
    assert results(read(offset=3), read("wide", offset=7)) == ["語b", "😀b"]


def test_no_encoding_is_guessed(lab, results):
    lab.write("f", "size\n5 µm".encode("latin-1"))
    lab.write("wide", "no mark".encode("utf-16-be"))
    lab.write("damaged", b"\xef\xbb\xbfa\xb5b")
    refused, latin, wide, unordered, ordered, damaged, *bad = results(
        read(),
        read(encoding="latin-1"),
        read("wide"),
        read("wide", encoding="utf-16"),
        read("wide", encoding="UTF-16BE"),
        read("damaged"),
        *(read(encoding=name) for name in ("klingon", "base64", "utf-7")),
    )
    assert "0xb5 at line 2" in refused and (latin, ordered) == ("size\n5 µm", "no mark")
    assert all(re.match("Error: .*`encoding`", one) for one in (refused, wide, unordered, *bad))
    assert damaged == "a\ufffdb\n[Bytes that are not UTF-8 are shown as \ufffd.]"


def test_what_is_not_text_points_to_the_tool_for_it(lab, results):
    formats = ("png", "jpeg", "gif", "webp")
    for format in formats:
        Image.new("RGB", (9, 9)).save(image := io.BytesIO(), format)
        lab.write(format, image.getvalue())
    lab.write("packed", gzip.compress(b"text"))
    lab.write("log", b"before\n" + bytes(4096) + b"after\n")
    *images, packed, log = results(*map(read, (*formats, "packed", "log")))
    assert all("view_image" in one for one in images) and "with a command" in packed
    assert log == "before\n[4,096 NUL characters]after\n"


def test_arguments_that_disagree_are_refused(lab, results):
    lab.write("f", "a\nb\n")
    backwards, both = results(read(start_line=2, end_line=1), read(offset=1, start_line=2))
    assert "is before `start_line`" in backwards and "not both" in both


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_part_of_a_secret_is_shown(lab, results, monkeypatch, encoding):
    monkeypatch.setenv("LAB_TOKEN", secret := "made-up-QZXJ-0123456789-WVKY")
    lab.write("f", f"key {secret}{' ' * 80}needle{' ' * 99}".encode(encoding))
    got = results(
        read(offset=24),
        read(start_line=1),
        call("search_files", text="needle"),
        call("search_files", text="made.*KY", regex=True),
        call("edit_file", path="f", old=f"{' ' * 60}needles", new=""),
    )
    assert ["needle" in one for one in got] == [True, True, True, False, True]
    assert not any("WVKY" in one for one in got)
