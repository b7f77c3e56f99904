"""What a command prints is readable as it runs, as a terminal would have shown it."""

import sys

import pytest
from internals import last_lines, new_output
from lab import HELD, until
from scripted import call, done

TOKEN = "made-up-0123456789"


def job_of(lab):
    return lab.dir / "a", until(lambda: next(lab.dir.glob("a/jobs/*"), None)).stem


def shown(lab, data, limit=2000):
    lab.write("jobs/1/output.txt", data)
    text, offset = new_output(lab.root, "1", 0, limit)
    assert offset == len(data)
    return text


BARS = {
    "CR first": r"\r{n}% [#####]",
    "CR last": r"{n}% [#####]\r",
    "erased": r"\x1b[2K\x1b[1G\x1b[32m{n}% [#####]\x1b[0m",
    "backspaces": r"{n:3}% [#####]" + r"\b" * 12,
    "two rows": r"{n}% [#####]\nfiles: {n}\n\x1b[2A",
    "nested": r"\n\r{n}% [#####]\x1b[A",
}


@pytest.mark.slow
@pytest.mark.parametrize("frame", BARS.values(), ids=BARS)
@pytest.mark.parametrize("frames", [1000, 100_000])
def test_redraws_do_not_push_out_a_warning(lab, server, frame, frames):
    script = f"""
        for n in range({frames}):
            n, is_half = n * 1000 // {frames}, n == {frames} // 2
            print(f"{frame}", end="\\n\\x1b[1;33mWARNING: not converged\\x1b[0m\\n" * is_half)
    """
    lab.write("bar.py", script)
    server.will(call("run_command", command=f"{sys.executable} bar.py"), done())
    lab.run_task(yes=True)
    result = server.requests[-1].last
    assert "WARNING: not converged" in result and "999% [#####]" in result
    assert len(result) < 300 and "Every redraw is in stayer:jobs/" in result
    assert result.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("printed", "text"),
    [
        (b"a\r\nb\r\n\r\nc\r\r\n", "a\nb\n\nc\n"),
        (b"name\rPt\rPd\r", "name\nPt\nPd"),
        (b"  \n\tindented \n", "  \n\tindented \n"),
        (b"\x1b]0;title\x07\x1b[?25l\x1b(Ba \x1b]8;;file:x\x1b\\link\x1b]8;;\x1b\\", "a link"),
        (b"50%\r      \rdone\n", "50%\ndone\n"),
        (b"a\x1b\nb\xff", "a\nb\ufffd"),
    ],
)
def test_only_codes_are_dropped_from_what_is_not_redrawn(lab, printed, text):
    assert shown(lab, printed) == text


def test_a_warning_that_a_bar_draws_over_is_kept(lab):
    bar = b"".join(b"step %d\r" % n for n in range(500))
    assert shown(lab, bar + b"low memory\r" + bar).endswith("]\nlow memory\nstep 499")


def test_an_excerpt_says_where_to_read_on(lab):
    data = b"".join(b"%d\n" % n for n in range(200_000))
    lab.write("jobs/1/output.txt", data)
    text, _ = new_output(lab.root, "1", 20, 12)
    pointer = 'read_file(path="stayer:jobs/1/output.txt", offset=26)'
    assert text == f"10\n11\n\n[{len(data) - 32:,} bytes left out. Read on with {pointer}]\n99999\n"
    assert last_lines(lab.root, "1", 2) == ["199998", "199999"]


def test_a_job_that_has_not_started_has_no_output(lab):
    assert last_lines(lab.root, "1", 3) == [] and new_output(lab.root, "1", 0, 99) == ("", 0)


def test_output_is_read_as_it_comes_and_once_it_is_packed(lab, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", TOKEN)
    first = r"echo $LAB_TOKEN | grep --color=always up; printf '1%%\r2%%\n\302'"
    plan = lab.plan({"run": rf"{first}; {HELD}; printf '\265m\a\n'"})
    running = lab.start("--id", "a", "--plan", plan)
    job = job_of(lab)
    until(lambda: len(last_lines(*job, 5)) == 3)
    text, offset = new_output(*job, 0, 1000)
    assert text.endswith("]\n[redacted]\n2%\n") and new_output(*job, offset, 1000) == ("", offset)
    lab.release()
    assert running.finish().code == 0 and list(lab.dir.glob("a/jobs/*.done"))
    assert new_output(*job, offset, 1000) == ("µm\a\n", offset + 5)
    assert last_lines(*job, 5) == ["[redacted]", "2%", "µm\\x07"]


@pytest.mark.slow
def test_output_past_what_is_kept_is_still_read_as_it_comes(lab):
    flood = f"yes {'x' * 99} | head -c 66000000; echo first"
    running = lab.start("--id", "a", "--plan", lab.plan({"run": f"{flood}; {HELD}; echo second"}))
    job = job_of(lab)
    until(lambda: last_lines(*job, 1) == ["first"])
    text, offset = new_output(*job, 0, 100)
    assert text.endswith("x\nfirst\n") and offset == 66_000_006
    lab.release()
    assert running.finish().code == 0 and lab.resume().result.endswith("first\nsecond")
    assert new_output(*job, offset, 100) == ("second\n", offset + 7)
