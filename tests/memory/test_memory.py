"""A user's memory: search, damage, keeping users apart, and forgetting."""

import itertools
import json
import shutil
from datetime import datetime

import pytest
from faulty_disk import KILL, Died, FaultyDisk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from internals import Disk
from scripted import Say

from agent import Agent, Memory, UsageError


@pytest.fixture
def notices():
    return []


@pytest.fixture
def memory(notices):
    return Memory(user="ann", on_notice=notices.append)


@pytest.fixture
def folder(lab):
    return lab.dir / "users/ann"


@pytest.fixture
def told(memory, server):
    """A memory with a superseded fact, two current ones and a summary."""
    for number in range(8):
        memory.add(f"Filler {number}.")
    server.will(Say("Fine."), Say('{"facts": [{"key": "project", "value": "Gryphon"}]}'))
    Agent(user="ann").chat("I work on Gryphon.")
    facts = [{"key": "project", "value": "Phoenix"}, {"key": "name", "value": "Jordan"}]
    server.will(Say("A fiery bird!"), Say(json.dumps({"facts": facts})))
    server.will(Say("They are Jordan. They work on PHOENIX."))
    Agent(user="ann").chat("I am Jordan. Now I work on Phoenix.")
    return memory


def values(memory):
    return [fact.value for fact in memory.facts()]


def holds(lab, word):
    return [path.name for path, data in lab.stored().items() if word.encode() in data.lower()]


def test_a_hit_is_what_was_added(memory):
    at = datetime(2023, 5, 8, 13, 56)
    memory.add("  Two lines,\nverbatim. ", speaker="Mel", at=at)
    [hit] = memory.search("line")
    assert (hit.text, hit.speaker, hit.at) == ("  Two lines,\nverbatim. ", "Mel", at)
    assert memory.search("absent") == memory.search("line", k=0) == []
    with pytest.raises(UsageError, match="at"):
        memory.add("x", at="last week")


def test_a_fact_from_10000_turns_ago_is_found(memory, folder):
    memory.add("The freezer's code is 4417.")
    at = datetime.now().astimezone().isoformat()
    lines = ("What is the freezer code?", "The code compiles.", "I like the weather.", "Fine.")
    turns = ({"type": "turn", "at": at, "speaker": "user", "text": text} for text in lines * 2500)
    with (folder / "history.jsonl").open("a") as history:
        history.writelines(json.dumps(turn) + "\n" for turn in turns)
    assert "4417" in Agent(user="ann").chat("What's the code for the freezer?").splitlines()[0]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("We went swimming", "where did we go to swim"),
        ("Un café crème", "CAFE"),
        ("Моя лаборатория", "лаборатории"),
        ("東京に行きます", "東京"),
        ("ฉันชอบแมวมาก", "แมว"),
        ("서울에서 왔어요", "서울"),
        ("मुझे किताब पसंद है", "किताब"),
        ("أحب القهوة", "القهوة"),
        ("I got a 🐈", "🐈"),
    ],
)
def test_search_works_in_any_script(memory, text, query):
    for one in ("Something else", text, "別の話 และ other"):
        memory.add(one)
    assert memory.search(query)[0].text == text


def test_dates_and_speakers_in_a_query_count(memory):
    for month, speaker in itertools.product((3, 6, 9), ("Ada", "Bo")):
        memory.add("I baked bread.", speaker=speaker, at=datetime(2023, month, 5))
    for query in ("What did Ada bake in June 2023?", "Ada, 2023-06-05"):
        hit = memory.search(query)[0]
        assert (hit.speaker, hit.at.month) == ("Ada", 6)


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.text(st.characters(exclude_categories=()))
    | st.sampled_from(['"', "a AND", "NEAR(", "*", "x:y", "-", "31 June 0000", "Aprİl 2", "\0"])
)
def test_any_text_is_a_turn_and_a_query(memory, notices, text):
    memory.add(f"anchor {text}")
    memory.search(text)
    assert memory.search(f"anchor {text}") and not notices


def test_users_are_kept_apart(lab):
    names = [
        "ann",
        "ann1",
        "a/b",
        "a_b",
        "a%2Fb",
        "../x",
        "..",
        "a b",
        "安娜",
        "é" * 300,
        "é" * 301,
    ]
    for number, name in enumerate(names):
        Memory(user=name).add(f"word{number} shared")
    for number, name in enumerate(names):
        assert [hit.text for hit in Memory(user=name).search("shared")] == [f"word{number} shared"]
    stored = lab.stored().keys() - {lab.dir / ".gitignore"}
    assert {path.parent.parent for path in stored} == {lab.dir / "users"}
    assert all(path.stat().st_mode & 0o77 == 0 for path in lab.stored())
    refused = lab.piped("hi", "--chat", "--user", "Ann")
    assert refused.code == 2 and "'ann'" in refused.err
    with pytest.raises(UsageError, match="'ann'"):
        Agent("A goal", user="ANN").run()


def test_two_chats_at_once_lose_nothing(lab, memory):
    said = {name: [f"{name}{number}" for number in range(25)] for name in "xy"}
    chats = []
    for name, lines in said.items():
        with lab.write(name, "\n".join(lines)).open() as stdin:
            chats.append(lab.start("--chat", "--user", "ann", stdin=stdin))
    assert [one.finish().code for one in chats] == [0, 0]
    assert lab.cli("--memory", "--user", "ann", "--json").json["turns"] == 100
    for line in said["x"] + said["y"]:
        assert line in [hit.text for hit in memory.search(line, k=100)]


HARMS = {
    "deleted": lambda data: None,
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:100] + bytes(len(data) - 200) + data[-100:],
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["memory.json", "history.jsonl", "index.sqlite"])
def test_any_one_file_can_be_harmed(told, folder, notices, name, harm):
    path = folder / name
    harmed = HARMS[harm](path.read_bytes())
    path.unlink() if harmed is None else path.write_bytes(harmed)
    told.add("A later turn.")
    assert values(told) == ["Jordan", "Phoenix"]
    assert told.search("Gryphon")[0].text == "I work on Gryphon."
    assert told.search("later")[0].text == "A later turn."
    assert bool(notices) == (name != "index.sqlite")
    if name == "memory.json" and harmed:
        assert [kept.read_bytes() for kept in folder.glob("damaged/*")] == [harmed]
    assert not [*folder.glob("*-wal"), *folder.glob("*-shm")]


def test_an_empty_memory_file_greets_and_starts(lab):
    lab.write("checkpoints/users/ann/memory.json", "")
    ran = lab.piped("Hello.\n", "--chat", "--user", "ann")
    assert ran.code == 0 and "no earlier context" in ran.out


def test_a_hand_edit_is_honoured_and_a_newer_format_refused(lab, told, folder):
    path = folder / "memory.json"
    edited = path.read_text().replace('"value": "Jordan"', '"value": "Jo"')
    path.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert values(told) == ["Jo", "Phoenix"]
    path.write_text(json.dumps(json.loads(edited) | {"format_version": 99}))
    before = lab.stored()
    for refused in (told.facts, lambda: told.add("More"), told.forget):
        with pytest.raises(UsageError, match="format_version 99"):
            refused()
    assert lab.stored() == before


def test_forget_shows_asks_and_removes_it_everywhere(lab, told, folder):
    Memory(user="bob").add("Bob stays.")
    told.search("phoenix")
    (folder / "memory.json").write_text('{"broken": "phoenix')
    shown = lab.cli("--memory", "--user", "ann").out
    assert f"{datetime.now():%Y-%m-%d}  project: Phoenix" in shown and "PHOENIX" in shown
    forget = ("--forget", "phoenix", "--user", "ann")
    assert lab.cli(*forget).code == 2 and lab.piped("n\n", *forget).code == 0
    assert "Phoenix" in values(told)

    ran = lab.piped("y\n", *forget)
    assert "Now I work on Phoenix." in ran.out and "records are untouched" in ran.out
    assert holds(lab, "phoenix") == holds(lab, "fiery") == told.search("phoenix") == []
    (folder / "memory.json").unlink()
    assert values(told) == ["Jordan"] and told.search("Jordan")[0].text == "I am Jordan."

    assert lab.cli("--forget", "--user", "ann", "--yes").code == 0
    assert not folder.exists() and Memory(user="bob").search("stays")


def test_forget_takes_whole_words(memory):
    for text in ("Ann's desk.", "The annual plan.", "我在东京。天气好。"):
        memory.add(text)
    assert [gone.text for gone in memory.forget("ann")] == ["Ann's desk."]
    assert [gone.text for gone in memory.forget("东京")] == ["我在东京。"]
    with pytest.raises(UsageError):
        memory.forget("...")


@pytest.mark.parametrize("text", ["phoenix", None])
def test_forget_finishes_after_a_crash_at_any_write(lab, told, folder, monkeypatch, text):
    told.search("phoenix")
    whole = shutil.copytree(folder, lab.scratch / "whole")
    for n in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(whole, folder)
        monkeypatch.setattr(Memory, "_disk", disk := FaultyDisk((KILL, n)))
        disk.restart()
        try:
            Memory(user="ann").forget(text)
            break
        except Died:
            asked = "rename" in disk.operations[:n]
        monkeypatch.setattr(Memory, "_disk", Disk())
        left = values(Memory(user="ann"))
        assert left == (["Jordan", "Phoenix"] if not asked else ["Jordan"] if text else []), n
        assert bool(holds(lab, "phoenix")) != asked
    assert n > 12


def test_forget_takes_the_whole_sentence_and_its_reply_and_no_more(lab, memory, folder):
    memory.add("It rains. My advisor is Dr. J. Okafor.")
    memory.add("From another chat.")
    for reply in ("A fine scholar.", "Hello."):
        memory.add(reply, speaker="assistant")
    (folder / "memory.json").write_text("{my own notes")
    assert lab.cli("--forget", "typo", "--user", "ann").code == 0
    gone = [one.text for one in memory.forget("advisor")]
    assert gone == ["My advisor is Dr. J. Okafor.", "A fine scholar."]
    assert holds(lab, "my own notes")


def test_a_turn_without_a_reply_does_not_make_forget_take_later_ones(memory):
    memory.add("Hello?")
    for said, reply in (("The code is 4417.", "Noted."), ("And soup?", "Boil leeks.")):
        memory.add(said)
        memory.add(reply, speaker="assistant")
    assert [one.text for one in memory.forget("4417")] == ["The code is 4417.", "Noted."]
