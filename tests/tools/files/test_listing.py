"""list_files leads to every entry, under a name that the other tools take."""

import os
import re
import sys

import pytest
from internals import file_listing
from scripted import call

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="macOS has no such names")


def names_in(*pages):
    return re.findall(r"^(.*) \([\d,]+ bytes?\)$", "\n".join(pages), re.MULTILINE)


def test_every_kind_of_entry_is_listed(lab, results):
    for name in ("a/b.txt", ".git/config", ".hidden", ".env", "env/pyvenv.cfg"):
        lab.write(name, "A=1")
    (lab.root / "a/empty").mkdir()
    os.mkfifo(lab.root / "pipe")
    for name, target in {"out": "..", "broken": "gone", "same": "a", "b": "a/b.txt"}.items():
        (lab.root / name).symlink_to(target)
    assert results(call("list_files"))[0].split("\n") == [
        "2 files.",
        ".env (private)",
        ".git/ (hidden, not opened)",
        ".hidden (3 bytes, hidden)",
        "b (3 bytes, a link)",
        "broken (broken link)",
        "env/ (generated, not opened)",
        "out (link out of the workspace)",
        "pipe (pipe, socket or device)",
        "same (link to a folder)",
        "a/b.txt (3 bytes)",
        "a/empty/ (empty)",
    ]


@pytest.mark.parametrize(("length", "glob"), [(3, {}), (100, {}), (3, {"glob": "*.dat"})])
def test_a_flat_folder_comes_in_pages(lab, results, read_on, length, glob):
    names = [f"runs/{n:0{length}}.dat" for n in range(250)]
    for name in names:
        lab.write(name, "")
    pages = results(call("list_files", path="runs", **glob), read_on)
    assert len(pages) > 1 and names_in(*pages) == names


def test_a_large_folder_is_summed_up(lab, results, monkeypatch):
    for n in range(300):
        lab.write(f"runs/{n % 3}/{n}.csv", "12345")
    lab.write("notes.md", "")
    lab.write(".cache/299.csv", "")

    def with_a_limit(last):
        if file_listing.MOST_COUNTED > 250:
            monkeypatch.setattr(file_listing, "MOST_COUNTED", 250)
            return call("list_files")

    whole, picked, none, limited = results(
        call("list_files"),
        call("list_files", glob="29[89].*"),
        call("list_files", glob="*.c"),
        with_a_limit,
    )
    assert whole.startswith("301 files.\nMost common: 300 *.csv, 1 *.md.")
    assert "runs/ (300 files, 1,500 bytes)\nnotes.md (0 bytes)" in whole
    assert names_in(picked) == ["runs/1/298.csv", "runs/2/299.csv"] and ".cache/" in picked
    assert "Nothing matches *.c" in none
    assert limited.startswith("at least 248 files") and "Counting stopped at runs/2/" in limited


@linux_only
def test_every_listed_name_opens_its_own_file(lab, results):
    names = [os.fsdecode(name) for name in (b"caf\xe9", b"caf\xe8", b"\xff/in")]
    names += [
        r"caf\xe9",
        "a\nb",
        "a b",
        "a\u00a0b",
        "a b ",
        "é",
        "e\u0301",
        "語",
        "~/x",
        "stayer:x",
    ]
    for number, name in enumerate(names):
        lab.write(name, str(number))
    listed = []

    def read_each(last):
        listed.extend(names_in(last))
        return listed and call("read_file", path=listed.pop())

    page, *contents = results(call("list_files"), read_each)
    assert sorted(map(int, contents)) == list(range(len(names)))
    assert {r"caf\xe9", r"a\u00a0b", r"e\u0301", "語"} <= set(names_in(page))


@linux_only
def test_a_name_in_another_unicode_form_is_the_same_file(lab, results):
    file = lab.write("donne\u0301es/re\u0301sume\u0301.txt", "old")
    path = "données/résumé.txt"
    got = results(call("read_file", path=path), call("write_file", path=path, content="new"))
    assert (got[0], file.read_text(), list(lab.root.rglob("*.txt"))) == ("old", "new", [file])


def test_a_suggestion_never_looks_like_the_miss(lab, results):
    for name in (".shots/9\u202fAM.txt", "a b/c.txt", "5\u00b5m.txt"):
        lab.write(name, "")
    misses = (".shots/9 AM.txt", "a\u00a0b/c.txt", "5\u03bcm.txt")
    narrow, given, letter = results(*(call("read_file", path=path) for path in misses))
    assert r"There is: .shots/9\u202fAM.txt" in narrow and "NARROW NO-BREAK SPACE" in narrow
    assert r"a\u00a0b/c.txt does not exist. There is: a b/c.txt" in given
    assert "(MICRO SIGN) where you wrote \\u03bc (GREEK SMALL LETTER MU)" in letter


def test_no_folder_is_named_after_a_home_or_a_variable(lab, results, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.root.parent))
    refused = ["~/a", "~", "~nobody-here/a", "$HOME/a", "${OUT}/a", "C:\\a", "file:///a", "new/"]
    refused += ["stayer:outputs/a.txt"]
    taken = [f"~/{lab.root.name}/notes.txt", "~$draft.txt"]
    got = results(*(call("write_file", path=path, content="") for path in refused + taken))
    assert [one.startswith("Error") for one in got] == [True] * len(refused) + [False] * len(taken)
    assert sorted(one.name for one in lab.root.iterdir()) == ["notes.txt", "~$draft.txt"]


def test_an_escape_leads_nowhere_that_a_name_does_not(lab, results):
    lab.write(".env", "A=1")
    (lab.root.parent / "outside").write_text("")
    private, outside = results(*(call("read_file", path=p) for p in (r"\x2eenv", r"..\x2foutside")))
    assert "is private" in private and "outside the workspace" in outside
