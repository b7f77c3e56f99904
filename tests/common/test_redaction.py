"""Tokens, private keys and passwords in URLs are known by their shape, and never written back."""

import base64
import hashlib
import json

import pytest
from internals import secret_shapes
from scripted import call, done

from agent import Agent, Memory, UsageError

BODY = "madeUp0123" * 10
TOKEN = f"ghp_{BODY[:36]}"
PASSWORD = "made-up@pw"
LINES = [base64.b64encode(hashlib.sha384(bytes([n])).digest()).decode() for n in range(30)]
LINES += ["bGFzdA=="]
KEY = "\n".join(["-----BEGIN RSA " + "PRIVATE KEY-----", *LINES, "-----END RSA PRIVATE KEY-----"])
FILE = f"colour = red\nremote = https://me:{PASSWORD}@lab.test/r\npat = {TOKEN}\n{KEY}\nsize = 1\n"
HIDDEN = [  # what stands before it, the secret, and what stands after
    ("", f"github_pat_{BODY[:22]}_{BODY[:59]}", ""),
    ("-", f"glpat-{BODY[:20]}", ""),
    ("'a\\n", f"sk-proj-{BODY}", "'"),
    ("key%3D", f"sk-ant-api03-{BODY[:95]}", "&a=b"),
    ("\x1b[1m", f"hf_{'madeUp' * 5}abcd", "."),
    ("id=", "AKIA" + "MADEUP234567MADE", ""),
    ("aws_secret_access_key = ", f"{BODY[:38]}/+", ""),
    ("?key=", f"AIza{BODY[:35]}", ""),
    ("", f"xoxb-1234567890-1234567890-{BODY[:24]}", ""),
    ("", f"eyJ{BODY[:17]}.eyJ{BODY[:40]}.{BODY[:43]}", ""),
    ("> Authorization: Bearer ", BODY[:30], ""),
    ("redis://:", "hunter2", "@cache:6379"),
]
PLAIN = [
    hashlib.sha256().hexdigest(),
    hashlib.sha1().hexdigest(),
    "123e4567-e89b-12d3-a456-426614174000",
    f"sha512-{LINES[0]}==",
    f"sha256=hf_{BODY[:40]}",
    "AKIALEGVSDEQKAIAELKR",
    "ASIAPACIFICCOUNTRIES",
    "CC(=O)N[C@@H](Cc1ccccc1)C(=O)O",
    "task-" + hashlib.md5().hexdigest(),
    "https://user:password@host https://me:${PASSWORD}@host https://me:{token}@host",
    "ssh://git@host:22/a@b http://localhost:8000?mail=a@b.test docker://image:3.11@sha256",
    'START = "-----BEGIN ' + 'PRIVATE KEY-----"\nFINISH = "-----END PRIVATE KEY-----"',
]


def assert_hidden(lab, server):
    texts = [request.text for request in server.requests]
    texts += [
        data.decode("latin-1") for path, data in lab.stored().items() if "pack" not in str(path)
    ]
    for secret in (TOKEN[4:20], TOKEN[-16:], PASSWORD, *(line[-16:] for line in LINES)):
        assert not any(secret in text for text in texts)


@pytest.mark.parametrize(("before", "secret", "after"), HIDDEN)
def test_a_shape_is_redacted_wherever_a_stream_is_cut(before, secret, after):
    text = f"{before}{secret}{after}\n"
    assert secret_shapes.redact(text) == f"{before}[redacted]{after}\n"
    for cut in range(len(text)):
        stream = secret_shapes.Stream()
        shown = stream.add(text[:cut]) + stream.add(text[cut:], is_last=True)
        assert shown.endswith(f"[redacted]{after}\n") and "made" not in shown.lower()


@pytest.mark.parametrize("text", PLAIN)
def test_hashes_sequences_and_placeholders_stay(text):
    assert secret_shapes.redact(text) == text


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"private_key": KEY}),
        KEY.replace("\n", "\r\n+"),
        KEY.replace("\n", "\nkeys/a.pem:7:"),
        KEY.replace("\n", " "),
        KEY[:400],
    ],
)
def test_a_private_key_in_other_forms(text):
    stream = secret_shapes.Stream()
    for shown in (
        secret_shapes.redact(text),
        "".join(map(stream.add, text)) + stream.add("", is_last=True),
    ):
        assert not any(line[:8] in shown for line in LINES[:5] + LINES[-2:])


def test_no_tool_shows_or_stores_a_secret(lab, server):
    lab.write("config", FILE), lab.write("wide", FILE.encode("utf-16"))
    lab.write("long", "x" * 999_980 + f" {TOKEN}\n")
    lab.write("mine.py", "from agent import tool\n@tool\ndef load(name: str) -> str:\n"
        '    """Load."""\n    return open(name).read()\n')  # fmt: skip
    parts = ("head -c 70 config", "head -c 900 config | tail -c +71", "tail -c +901 config")
    split = "; sleep 0.2; ".join(parts)
    calls = [
        call("read_file", path="config"),
        call("read_file", path="config", offset=FILE.index(TOKEN) + 10),
        call("read_file", path="config", start_line=20, end_line=22),
        call("read_file", path="wide", start_line=2),
        call("search_files", pattern=LINES[20][2:6]),
        call("search_files", pattern="pat ="),
        call("edit_file", path="config", old=f"pat = ghp_\n{KEY[:20]}", new=""),
        call("run_command", command=split),
        call("run_command", command="tail -n 9 config"),
        call("load", name="config"),
        call("load", name="long"),
    ]
    server.will(*calls, done())
    assert lab.run_task("mine.py", yes=True).exit_code == 0
    assert "pat = [redacted]" in server.requests[-1].text
    assert_hidden(lab, server)


def test_a_diff_and_a_report_hide_it_and_undo_restores_it(lab, server):
    lab.write("config", FILE)
    server.will(call("run_command", command="sed -i '1d;20d' config"), done())
    lab.run_task(yes=True)
    shown = lab.cli("--diff").out + Agent(resume="a").report().read_text()
    assert "# Not in the patch. A secret is redacted." in shown
    assert not any(secret in shown for secret in (TOKEN, PASSWORD, *LINES))
    assert lab.cli("--undo", "a", "--yes").code == 0
    assert (lab.root / "config").read_text() == FILE


@pytest.mark.parametrize(
    "writing",
    [
        call("write_file", path="config", content="pat = [redacted]\n"),
        call("write_file", path="config", content=f"token: {'*' * 40}\n"),
        call("write_file", path="copy", content="pat = [redacted]\n"),
        call("write_file", path="copy", content=f"pat = {'*' * 40}\n"),
        call("edit_file", path="config", old="size = 1", new="pat = [redacted]"),
        call("run_command", command="echo 'pat = [redacted]' > config"),
        call("run_command", command="git clone 'https://me:[redacted]@lab.test/r' copy"),
    ],
)
def test_a_mask_is_never_written_back(lab, server, writing):
    lab.write("config", FILE)
    looks = call("run_command", command="head -3 config"), call("read_file", path="config")
    server.will(*looks, writing, done(), done())
    lab.run_task(yes=True)
    assert "mask" in server.requests[3].last
    assert (lab.root / "config").read_text() == FILE and not (lab.root / "copy").exists()


def test_a_file_that_really_has_the_word_can_be_changed(lab, server):
    lab.write("a.py", f'MARK = "[redacted]"\nPAT = "{TOKEN}"\n'), lab.write("b.md", "By [redacted]")
    server.will(
        call("read_file", path="a.py"),
        call("read_file", path="b.md"),
        call("edit_file", path="a.py", old='"[redacted]"', new='"[redacted]"  # ******'),
        call("write_file", path="b.md", content="# Notes\nBy [redacted]"),
        done(),
    )
    lab.run_task()
    assert (lab.root / "a.py").read_text() == f'MARK = "[redacted]"  # ******\nPAT = "{TOKEN}"\n'
    assert (lab.root / "b.md").read_text() == "# Notes\nBy [redacted]"


def test_a_model_can_redact_files_of_its_own_accord(lab, server):
    lab.write("form", "Name: [redacted]")
    server.will(
        call("read_file", path="form"),
        call("write_file", path="a", content="Name: [redacted]"),
        call("run_command", command="cat a"),
        call("run_command", command="printf 'Name: [redacted]' > b"),
        done(),
    )
    lab.run_task(yes=True)
    assert [(lab.root / name).read_text() for name in "ab"] == ["Name: [redacted]"] * 2


def test_what_a_model_makes_up_is_written_as_it_is_even_after_a_resume(lab, server):
    text = f"postgres://app:example1@db/app {TOKEN}"
    server.will(
        call("write_file", path="a", content=text),
        call("run_command", command=f"echo {text} > b"),
        done(),
    )
    assert lab.run_task().reason == "approval"
    Agent(resume="a").approve()
    assert lab.resume().exit_code == 0
    assert [(lab.root / name).read_text().strip() for name in "ab"] == [text, text]


def test_a_persons_command_is_refused_and_never_changed(lab, server):
    lab.write("items.json", json.dumps([TOKEN]))
    with pytest.raises(UsageError, match="holds a token"):
        lab.run(plan=lab.plan({"run": f"echo {TOKEN}"}))
    with pytest.raises(UsageError, match=r"holds a password in a URL.*check"):
        lab.run("Goal", check="psql postgres://me:hunter2@db")
    swept = lab.run(plan=lab.plan({"run": "echo {item} >> ledger", "foreach": "items.json"}))
    assert swept.exit_code == 1 and "holds a token" in str(swept.tasks) and not lab.ledger()


def test_a_goal_a_message_and_a_memory_are_redacted(lab, server):
    server.will(done())
    lab.one_task()
    assert lab.run(f"Why is {TOKEN} refused?", id="a", plan="plan.json").exit_code == 0
    assert "The goal holds a token" in lab.said()
    Agent(resume="a").tell(FILE)
    Memory().add(FILE)
    assert_hidden(lab, server)


def test_an_agent_that_was_stored_with_a_token_goes_on_unchanged(lab, monkeypatch):
    plan = lab.plan({"run": f"test -e go && echo {TOKEN} >> ledger"})
    with monkeypatch.context() as as_before:
        as_before.setattr(secret_shapes, "find", lambda *_: [])
        assert lab.run(f"Use {TOKEN}", id="a", plan=plan).exit_code == 1
    lab.release()
    assert lab.resume().exit_code == 0 and lab.ledger() == [TOKEN]
    assert lab.run(f"Use {TOKEN}", id="a", plan=plan).exit_code == 0


@pytest.mark.slow
def test_a_sandboxed_command_gets_no_variable_with_a_token(lab, server, monkeypatch):
    monkeypatch.setenv("GITHUB_PAT", TOKEN), monkeypatch.setenv("COLOUR", "red")
    server.will(call("run_command", command="echo ${#GITHUB_PAT} $COLOUR"), done())
    lab.run_task(sandbox=True)
    assert server.requests[-1].last.endswith("\n0 red\n")
