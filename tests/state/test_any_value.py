"""Whatever a model or tool returns can be saved, read back and sent again."""

import gzip
import json
import os
import re
import resource
import stat

import pytest
from scripted import Say, call, done, error, plan

from agent import Agent

KEY = "sk-made-up-0123456789abcdef"


@pytest.mark.slow
def test_half_characters_and_stray_bytes_in_the_c_locale(lab, server, api, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PYTHONUTF8", "0")
    monkeypatch.setenv("PYTHONCOERCECLOCALE", "0")
    lab.write(os.fsdecode(b"caf\xb2.txt"), b"x\xb2")
    calls = call("remember_finding", key="k\ud83d", value="v\ud83d é") + call("list_files")
    calls += call("run_command", command="printf 'é\\262'") + call("search_files", text="x")
    server.will(plan("T\ud83d"), Say("half \ud83d") + calls)
    flags = ["--id", "a", "--api", api, "--yes", "--max-steps", "3"]
    assert lab.cli("--goal", b"m\xb2", *flags).code == 3
    assert lab.cli("--list").code == 0
    server.will(done("\ud83d"))
    assert lab.cli("--resume", "--max-steps", "4", "--review", "0").code == 0
    assert lab.state()["findings"]["k\ufffd"]["value"] == "v\ufffd é"
    listing, output = server.requests[-1].results[1:3]
    assert "\ncaf\\xb2.txt (2 bytes)" in listing and output.startswith("exit code 0\né\ufffd\n[")


def test_odd_values_come_back_as_plain_data(lab, server):
    tagged = {"lc": 1, "type": "constructor", "id": ["os", "system"], "py/object": "os.system"}
    deep, circular = [], []
    circular.append(circular)
    for _ in range(5000):
        deep = [deep]
    odd = [tagged, [float("nan"), float("inf")], b"\xff\0", {(1, 2): {3}}, 10**5000, deep, circular]

    def give(number: int):
        return odd[number]

    server.will(*(call("give", number=number) for number in range(len(odd))))
    server.will(call("remember_finding", key="tagged", value=tagged))
    server.will(Say(calls=[("remember_finding", '{"key": "n", "value": [NaN, 1e999]}')]))
    lab.run_task(give, max_steps=len(odd) + 2)
    server.will(done())
    assert lab.resume(max_steps=99).findings == {"tagged": tagged, "n": ["nan", "1e999"]}
    results = server.requests[-1].results
    assert results[:4] == [json.dumps(tagged), '["nan", "inf"]', "\ufffd\0", '{"(1, 2)": [3]}']
    assert "nested too deeply" in results[5] and "nested too deeply" in results[6]


def read_on(seen):
    path, offset = re.search(r'read_file\(path="(.*?)", offset=(\d+)\)', seen.last).groups()
    return call("read_file", path=path, offset=int(offset))


@pytest.mark.parametrize("source", ["command", "tool", "reply"])
def test_huge_output_is_an_excerpt_with_a_way_to_read_on(lab, server, source):
    def flood():
        return "first\n" + "0123456789\n" * 2_000_000 + "last"

    command = "echo first; yes 0123456789 | head -c 200000000; echo last"
    first = {"command": call("run_command", command=command), "tool": call("flood")}
    server.will(first.get(source, Say(flood()) + call("get_progress")))
    server.will(done() if source == "reply" else read_on, done())
    assert lab.run_task(flood, yes=True).status == "completed"
    assert all(len(seen.raw) < 40_000 for seen in server.requests)
    assert "first" in server.requests[1].text and "last" in server.requests[1].text
    assert source == "reply" or "0123456789\n" * 900 in server.requests[2].last
    assert (lab.dir / "a.json").stat().st_size < 100_000


def test_huge_arguments_reach_the_tool_whole(lab, server):
    server.will(call("write_file", path="big.txt", content="é" * 3_000_000), done())
    assert lab.run_task().status == "completed"
    assert (lab.root / "big.txt").read_text() == "é" * 3_000_000
    assert (lab.dir / "a.json").stat().st_size < 100_000


def test_known_secrets_reach_no_file_log_or_prompt(lab, server, monkeypatch):
    token = "made-up-token-9876543210"
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("LAB_TOKEN", token)
    lab.write("leak.txt", f"{'.' * 11_780}{KEY} and {token}")
    lab.write(
        "leaky.py",
        """
        import os
        from agent import tool

        @tool
        def environment(fail: bool):
            if fail:
                raise RuntimeError(os.environ["OPENAI_API_KEY"])
            return dict(os.environ, padding="." * 20_000)
    """,
    )
    slowly = "printf %.9s $LAB_TOKEN; sleep 0.2; echo ${LAB_TOKEN#?????????}"
    calls = call("environment", fail=False) + call("environment", fail=True)
    calls += call("run_command", command=f"env; cat leak.txt; {slowly}")
    calls += call("read_file", path="leak.txt") + call("remember_finding", key=KEY, value=KEY)
    server.will(plan("T"), calls, error(500, f"bad {KEY}"), error(401, f"Incorrect key {KEY}"))
    ran = lab.cli("--goal", f"Use {token}", "--id", "a", "--tools", "leaky.py", "--yes")
    assert ran.code == 3
    lab.cli("--tell", "a", KEY)
    stored = [gzip.decompress(d) if p.suffix == ".gz" else d for p, d in lab.stored().items()]
    everything = b"".join([*stored, *(seen.raw for seen in server.requests), ran.err.encode()])
    assert b"[redacted]" in everything
    for part in (KEY[:12], KEY[-12:], token[:12], token[-12:]):
        assert part.encode() not in everything
    assert not [path for path in lab.dir.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert b"OPENAI_API_KEY" not in next(lab.dir.glob("a/jobs/*.done")).read_bytes()


def test_a_file_size_limit_pauses_before_the_next_effect(lab, server):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    def next_mark(seen):
        number = len(seen.results)
        return call("mark", text=str(number)) if number < 30 else done()

    server.rule = next_mark
    full = lab.cli(*lab.one_task(), preexec_fn=limit)
    assert full.code == 75 and f"Cannot write {lab.dir}" in full.err
    assert 0 < len(lab.ledger()) < 30 and lab.state()["identity"]["id"] == "a"
    assert (Agent.list()[0].status, Agent.list()[0].reason) == ("paused", "disk")
    assert lab.resume().status == "completed"
    assert lab.ledger() == [str(number) for number in range(30)]
    assert "outcome unknown" not in server.requests[-1].text
