"""edit_file and write_file change only what they are asked to."""

import errno
import os
import stat
import sys
from types import SimpleNamespace

import internals
import pytest
from internals import Disk
from scripted import call


def edit(old, new, path="f", **arguments):
    return call("edit_file", path=path, old=old, new=new, **arguments)


def write(content, path="f", **arguments):
    return call("write_file", path=path, content=content, **arguments)


def test_line_endings_and_every_other_byte_are_kept(lab, results):
    cases = [
        (b"a\r\nb\r\nc", "a\nb", "1\n2\n3", b"1\r\n2\r\n3\r\nc"),
        (b"a\r\nb\r\nc", "c", "1\n2", b"a\r\nb\r\n1\r\n2"),
        (b"a\r\nb\r\nc", "\nb\n", "\n", b"a\r\nc"),
        (b"a\r\nb\r\nc", "a\r\nb", "1\n2", b"1\r\n2\r\nc"),
        (b"a\r\nb\r\nc", "a\r\n", "a\n", b"a\nb\r\nc"),
        (b"a\nb\r\nc\n", "a", "1\n2", b"1\n2\nb\r\nc\n"),
        (b"a\nb\r\nc\n", "b", "1\n2", b"a\n1\r\n2\r\nc\n"),
        (b"a\nb\r\nc\n", "a\nb\nc", "a\nB\nc", b"a\nB\r\nc\n"),
        (b"a\rb\rc\r", "a\nb", "1\n2", b"1\r2\rc\r"),
        (b"1%\r9%\na\n", "1%", "x\ny", b"x\ny\r9%\na\n"),
        (b"\xb5m = 1\0\n", "1", "2", b"\xb5m = 2\0\n"),
        (b"\xef\xbb\xbfa\xff", "a", "µ", b"\xef\xbb\xbf\xc2\xb5\xff"),
        (b"\xfe\xff\0a\0\r\0\n", "a\n", "µ\n", b"\xfe\xff\0\xb5\0\r\0\n"),
        (b"\xff\xfe\0a\0\1a\0", "a", "b", b"\xff\xfe\0a\0\1b\0"),
    ]
    files = [lab.write(str(n), case[0]) for n, case in enumerate(cases)]
    results(*(edit(old, new, str(n)) for n, (_, old, new, _) in enumerate(cases)))
    assert [file.read_bytes() for file in files] == [case[3] for case in cases]


def test_an_edit_never_mixes_encodings(lab, results):
    file = lab.write("f", "5 µm at 20 C".encode("latin-1"))
    wide = lab.write("wide", "a b c".encode("utf-16-le"))
    twofold = lab.write("twofold", b"\x87\x90 a")  # cp932 has two codes for this character
    unknown, impossible, edited, unmarked, lossy = results(
        edit("20 C", "20 °C"),
        edit("20 C", "20 ℃", encoding="latin-1"),
        edit("µm at 20 C", "µm at 20 °C", encoding="latin-1"),
        edit("b", "bb", "wide"),
        edit("a", "b", "twofold", encoding="cp932"),
    )
    assert "`encoding`" in unknown and "`encoding`" in unmarked and "has no '℃'" in impossible
    assert (edited, file.read_bytes()) == ("Edited f.", "5 µm at 20 °C".encode("latin-1"))
    assert wide.read_bytes() == "a b c".encode("utf-16-le")
    assert "other bytes" in lossy and twofold.read_bytes() == b"\x87\x90 a"


def test_several_matches_show_their_lines_and_all_replaces_each(lab, results):
    file = lab.write("f", b"x = 1\r\naaa\r\nx = 1\n" + b"y\n" * 30)
    several, overlapping, many, each = results(
        edit("x = 1\n", ""), edit("aa", "b"), edit("y", "z"), edit("= 1\n", "= 2\n", all=True)
    )
    assert "2 times, at lines 1, 3 " in several and "2 times, at line 2 " in overlapping
    assert "30 times, the first 20 at lines 4, 5," in many and each == "Edited f in 2 places."
    assert file.read_bytes() == b"x = 2\r\naaa\r\nx = 2\n" + b"y\n" * 30


def test_a_miss_shows_the_closest_passage(lab, results):
    filler = "".join(f"value_{n} = {n}\n" for n in range(20_000))
    lab.write("f", f"{filler}def run():\n\ttemperature = 300\n\tunit = '5\u00a0K'\n{filler}")
    lab.write("long", f"{'x,' * 50_000}pressure=1.5,{'x,' * 50_000}")
    indent, typo, space, long, unlike = results(
        edit("def run():\n    temperature = 300", ""),
        edit("Temprature = 300", ""),
        edit("unit = '5 K'", ""),
        edit("pressure=1.6", "", "long"),
        edit("@@@@@@", ""),
    )
    assert "line 20001:\ndef run():\n\ttemperature = 300\n" in indent and "(TAB)" in indent
    assert "line 20002:\n\ttemperature = 300" in typo and "NO-BREAK SPACE" in space
    assert "pressure=1.5" in long and len(long) < 1000 and "Nothing there is like it" in unlike


def test_an_edit_past_the_limit_is_refused(lab, results):
    file = lab.write("f", "a" * 100_000)
    os.truncate(lab.write("huge", "a"), 10**10)
    got = results(edit("a", "b" * 1000, all=True), edit("a", "b", "huge"))
    assert all("too large to edit" in one for one in got) and file.stat().st_size == 100_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_rewriting_keeps_a_byte_order_mark(lab, results, encoding):
    file = lab.write("f", "\ufeffold".encode(encoding))
    assert "keeps its byte order mark" in results(write("µ"), write("\ufeffµ"))[0]
    assert file.read_bytes() == "\ufeffµ".encode(encoding)


def test_rewriting_says_what_else_it_changed(lab, results):
    for name in ("f", "kept"):
        lab.write(name, b"\xb5\r\n")
    changed, kept, _ = results(
        write("µ\n"), write("°\r\n", "kept", encoding="cp1252"), write("a", "n", encoding="utf-16")
    )
    assert "was not UTF-8" in changed and "CRLF" in changed
    assert kept.startswith("Wrote 3 characters to kept. That removed")
    assert [(lab.root / name).read_bytes() for name in ("kept", "n")] == [
        b"\xb0\r\n",
        b"\xff\xfea\0",
    ]


def test_a_read_only_file_is_not_replaced(lab, results):
    (file := lab.write("f", "raw")).chmod(0o444)
    assert all("read-only" in one for one in results(write("x"), edit("raw", "x")))
    assert file.read_text() == "raw"


@pytest.mark.skipif(sys.platform != "linux", reason="os.setxattr")
@pytest.mark.parametrize("how", ["replaced", "hard link", "not the owner"])
def test_owner_mode_attributes_and_links_are_kept(lab, results, monkeypatch, how):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    name = "n" * 255
    file = lab.write(name, "one two")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(file, *owner)
    os.setxattr(file, "user.origin", b"beamline")
    file.chmod(0o664)
    (lab.root / "link").symlink_to(name)
    if how == "hard link":
        (lab.scratch / "twin").hardlink_to(file)
    if how == "not the owner":
        monkeypatch.setattr(os, "fchown", refuse)
    before = sorted(lab.root.iterdir())
    results(write("three four five", name), edit("four ", "", "link"))
    status = file.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o664)
    assert os.getxattr(file, "user.origin") == b"beamline"
    assert sorted(lab.root.iterdir()) == before and (lab.root / "link").is_symlink()
    assert {one.read_text() for one in before} == {"three five"}


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("change", [write("lr = 2"), edit("1", "2")])
def test_a_file_that_is_linked_from_a_cache_changes_only_here(
    lab, results, monkeypatch, platform, change
):
    monkeypatch.setattr(internals.common_fs, "sys", SimpleNamespace(platform=platform))
    (file := lab.write("f", "lr = 1")).chmod(0o750)
    (cached := lab.scratch / "cached").hardlink_to(file)
    results(change)
    assert (file.read_text(), cached.read_text()) == ("lr = 2", "lr = 1")
    assert stat.S_IMODE(file.stat().st_mode) == 0o750


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("has_a_link", [False, True])
def test_a_full_disk_leaves_the_old_content(lab, monkeypatch, has_a_link, platform):
    monkeypatch.setattr(internals.common_fs, "sys", SimpleNamespace(platform=platform))

    class FullDisk(Disk):
        def write(self, descriptor, data):
            os.write(descriptor, data[:2])
            raise OSError(errno.ENOSPC, "No space left on device")

    file = lab.write("f", "old")
    if has_a_link:
        (lab.root / "twin").hardlink_to(file)
    with pytest.raises(OSError, match="No space"):
        FullDisk().rewrite(file, b"something longer")
    assert {one.read_text() for one in lab.root.iterdir()} == {"old"}


@pytest.mark.parametrize(
    ("text", "old", "encoding"), [("表 a\\b", "\\", "sjis"), ("東 a|b", "|", "gbk")]
)
def test_ascii_is_not_matched_in_half_of_a_character(lab, results, text, old, encoding):
    file = lab.write("f", text.encode(encoding))
    refused, _ = results(edit(old, "/", all=True), edit(old, "/", encoding=encoding))
    assert "`encoding`" in refused and file.read_bytes() == text.replace(old, "/").encode(encoding)


def test_a_secrets_mask_is_explained_and_never_takes_its_place(lab, results, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", token := "made-up-0123456789")
    file, stars = lab.write("f", f"T={token}\nn=1"), "*" * len(token)
    calls = write(f"T={stars}\nn=2"), write("T=[redacted]"), edit(f"T={stars}\nn=1", "")
    read, *refused, _ = results(call("read_file", path="f"), *calls, edit("n=1", "n=2"), yes=True)
    assert read.startswith(f"T={stars}\nn=1\n[A secret is shown as stars")
    assert all(one.startswith("Error") and "mask" in one for one in refused)
    assert file.read_text() == f"T={token}\nn=2"


def test_an_append_adds_whole_lines_and_keeps_every_other_byte(lab, results):
    cases = [
        (None, "b\n", b"b\n"),
        (b"", "b", b"b\n"),
        (b"a", "b", b"a\nb\n"),
        (b"a\r\n", "b\nc\n", b"a\r\nb\r\nc\r\n"),
        (b"\xb5\n", "b", b"\xb5\nb\n"),
        ("a\n".encode("utf-16"), "µ", "a\nµ\n".encode("utf-16")),
    ]
    for number, (before, _, _) in enumerate(cases):
        if before is not None:
            lab.write(str(number), before)
    said = results(*(write(text, str(n), append=True) for n, (_, text, _) in enumerate(cases)))
    assert said[1] == "Appended 1 line to 1."
    assert [(lab.root / str(n)).read_bytes() for n in range(len(cases))] == [c[2] for c in cases]


def test_an_overwrite_shows_what_it_has_removed_but_no_secret(lab, results):
    lab.write(".env", "SERVICE_TOKEN=not-a-real-token-0123456789\n")
    lab.write("f", "one\nnot-a-real-token-0123456789\nthree\n" + "more\n" * 900)
    removing, adding = results(write("one\n"), write("one\ntwo\n"), yes=True)
    assert "removed 902 lines" in removing and "\nthree\n" in removing and len(removing) < 1200
    assert "not-a-real" not in removing and "removed" not in adding
