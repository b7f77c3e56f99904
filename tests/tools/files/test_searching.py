"""search_files shows the match, and names what it left out."""

import gzip
import os
import re

import internals
import pytest
from internals import file_search, file_text
from scripted import call


def search(text="needle", **arguments):
    return call("search_files", text=text, **arguments)


def test_the_excerpt_shows_the_match_whatever_the_file(lab, results):
    files = {
        "large": b"hay\n" * 5_300_000 + b"a needle",
        "nul": b"a\0b\nneedle\n",
        "truncated": bytes(100_000) + b"needle\n",
        "long": b"x" * 600_000 + b"needle" + b"y" * 600_000,
        "folding": ("ß" * 9000 + "NEEDLE" + "İ" * 9000).encode(),
        "redrawn": b"10%\r" * 3000 + b"\x1b[31mneedle\n",
        "latin": b"\xb5 needle",
        "wide": "µ needle".encode("utf-16"),
        "across": b"\n" * (file_text.CHUNK - 3) + b"needle",
    }
    for name, data in files.items():
        lab.write(name, data)
    for found in results(search(), search("ne+dle", regex=True, glob="[!l]*"), search(glob="l*")):
        excerpts = re.findall(r"^  line \d+: (.*)", found, re.MULTILINE)
        assert found.startswith(f"found in {len(excerpts)} of {len(excerpts)} files")
        assert all("needle" in one.lower() and one.isprintable() for one in excerpts)
    assert "line 5300001: a needle" in found and r"\xb5 needle" in found
    assert "[Not UTF-8, so only ASCII could match: latin]" in found


def test_text_matches_in_either_unicode_form_and_keeps_its_spaces(lab, results):
    lab.write("f", "re\u0301sume\u0301  x\nRÉSUMÉ  x\n")
    assert "line 1: re\u0301sume\u0301  x\n  line 2: RÉSUMÉ  x" in results(search("résumé  x"))[0]


def test_what_is_skipped_is_named_and_can_be_asked_for(lab, results):
    for name in (".github/ci.yml", ".hidden", "node_modules/x.js", "env/pyvenv.cfg", ".env"):
        lab.write(name, "needle=1")
    lab.write("packed.gz", gzip.compress(b"needle"))
    lab.write("unmarked", "needle".encode("utf-16-le"))
    os.mkfifo(lab.root / "pipe")
    for name, target in {
        "out": lab.scratch,
        "broken": "gone",
        "loop": "loop",
        "ci": ".github",
    }.items():
        (lab.root / name).symlink_to(target)
    plain, narrow, *asked = results(
        search(),
        search(glob="*.yml"),
        search(path=".github"),
        search(path="ci"),
        search(glob=".github/**"),
    )
    named = re.findall(r"[\w.]+", " ".join(re.findall(r"\): (.*)\]", plain)))
    assert plain.startswith("found in 0 of")
    assert sorted(named) == sorted(one.name for one in lab.root.iterdir())
    assert ".github/" in narrow and "packed.gz" not in narrow
    assert all(".github/ci.yml: 1 matching line" in one for one in asked)


def test_files_and_lines_that_do_not_fit_are_counted(lab, results):
    for n in range(40):
        lab.write(f"{n:02}.log", f"needle {'x' * 300}\n" * (500 - n))
    every, one = results(search(), search(path="00.log"))
    assert all(f"{n:02}.log" in every for n in range(40)) and "10 more matching files" in every
    assert "499 more not shown, the last at line 500" in every and "stayer:" not in every + one
    shown = one.count("  line ")
    assert shown > 30 and f"{500 - shown} more not shown" in one


def test_patterns_globs_and_context(lab, results):
    lab.write("runs/a/out.log", b"one\r\nE = -1.5\r\ntwo\r\nE = -2.5\r\nthree\r\nfour\r\n")
    for name in ("runs/out.txt", "out.csv"):
        lab.write(name, "E = -3.5")
    around, cased, invalid, posix, *globbed = results(
        search(r"^e = -\d\.5$", regex=True, glob="*.log", context=1),
        search("(?-i:e) =", regex=True),
        search("(", regex=True),
        search("= -[[:digit:]]", regex=True),
        *(search("E =", glob=one) for one in ("*.{log,csv}", "runs/*", "runs/**/out.*", "**/a/*")),
    )
    assert around.split("\n")[1:] == [
        "runs/a/out.log: 2 matching lines",
        *("  line 1- one", "  line 2: E = -1.5", "  line 3- two"),
        *("  line 4: E = -2.5", "  line 5- three"),
    ]
    assert cased.startswith("found in 0") and "not a valid" in invalid and "found in 3 of" in posix
    assert [re.findall(r"out\.(\w+):", one) for one in globbed] == [
        ["log", "csv"],
        ["txt"],
        ["log", "txt"],
        ["log"],
    ]


def test_braces_and_brackets_may_be_plain_text(lab, results):
    lab.write("app/[id]/page.py", "name = item_{i}\nitem = 1")
    lab.write("app/i/page.py", "item_1")
    braces, brackets, repeats, many = results(
        search("item_{i}", regex=True),
        search("item", glob="app/[id]/*"),
        search("(a{1000}){1000}", regex=True),
        search(glob="{1..200}"),
    )
    assert braces.split("\n")[1:] == [
        "app/[id]/page.py: 1 matching line",
        "  line 1: name = item_{i}",
    ]
    assert brackets.startswith("found in 2 of 2")
    assert "over 100,000 repeats" in repeats and "over 100 alternatives" in many


def test_a_slow_pattern_is_stopped(lab, results, monkeypatch):
    monkeypatch.setattr(internals.file_search, "CPU_SECONDS", 0.05)
    lab.write("1", "aaa")
    lab.write("2", "a" * 80 + "!")
    (found,) = results(search("(a|aa)+$", regex=True))
    assert "too slow, and was stopped in 2" in found and "line 1: aaa" in found


def test_a_search_that_reaches_a_limit_says_where(lab, results, monkeypatch):
    lab.write("f", "needle\n" + "x" * 600_000)
    monkeypatch.setattr(file_text, "LONGEST_LINE", 300_000)

    def with_no_time(last):
        if file_search.SECONDS > 0:
            monkeypatch.setattr(file_search, "SECONDS", -1)
            return search(path="f")

    long, late = results(search(), with_no_time)
    assert "line 1: needle" in long and "characters: f (line 2)]" in long
    assert "at f. The rest was not searched" in late


def test_no_hits_says_what_to_try(lab, results):
    lab.write("data/notes.txt", "hay")
    word, words, pattern, name, glob = results(
        search(), search("two words"), search("a|b"), search("notes.txt"), search(glob="*.c")
    )
    assert "a shorter or different word" in word and "one of the words" in words
    assert "regex=true" in pattern and "use read_file" in name and "without `glob`" in glob


def test_a_saved_output_can_be_searched(lab, results):
    def in_it(last):
        if found := re.search(r'"(stayer:.*?)"', last):
            return search("^15000$", path=found[1], regex=True)

    got = results(call("run_command", command="seq 30000"), in_it, yes=True)
    assert "line 15000: 15000" in got[1]


@pytest.mark.slow
def test_the_mock_quotes_a_file_that_is_not_utf8(lab):
    lab.write("notes.txt", b"title\ncatalyst: 5 \xb5m")
    assert lab.run("Find the catalyst", id="a", model="mock").exit_code == 0
    assert lab.state()["findings"]["notes.txt"]["value"] == r"catalyst: 5 \xb5m"


def test_what_a_long_line_or_a_long_match_hides_is_named(lab, results):
    lab.write("f", '"energy": 1, ' * 50 + f"\nSTART {'x' * 900} END=42\n" + "needle\n" * 300)
    *repeated, long, many = results(
        search("energy"), search("ener.y", regex=True), search(r"START.*=\d+", regex=True), search()
    )
    assert all("the first of 50 matches" in one for one in repeated)
    assert re.search("START x+…x+ END=42", long) and "For the rest" in many
