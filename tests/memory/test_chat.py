"""Chat, on the mock and on a model."""

import json
import signal
import subprocess
from datetime import timedelta

import pexpect
import pytest
from lab import until
from scripted import Raw, Say, Stall, call, done, error

from agent import Agent, Memory, Pause

JORDAN = "My name is Jordan. I'm working on Project Phoenix. The deadline is March 15th."


def chat(text, **options):
    return Agent(user="ann", **options).chat(text)


def memory():
    return Memory(user="ann")


def purpose(seen):
    return {"List": "facts", "Sum ": "summary"}.get(seen.system[:4], "chat")


def replies(server, facts=(), summary="They talked.", chat="Fine."):
    extracted = json.dumps({"facts": [{"key": key, "value": value} for key, value in facts]})
    said = {"facts": extracted, "summary": summary, "chat": chat}
    server.rule = lambda seen: Say(said[purpose(seen)])


def last_chat(server):
    return [seen for seen in server.requests if purpose(seen) == "chat"][-1]


def test_it_remembers_across_a_restart(lab):
    first = lab.piped(f"\ufeff{JORDAN}\r\n\r\n", "--chat")
    assert first.code == 0 and "no earlier context" in first.out
    [notes] = lab.dir.glob("users/*/memory.json")
    assert json.loads(notes.read_text())["recent"][0]["text"] == JORDAN
    asked = "What's my name?\nWhat project am I working on?\nWhen is the deadline?"
    again = lab.piped(asked, "--chat", "--json")
    assert "no earlier context" not in again.err
    name, project, deadline = (json.loads(line)["reply"] for line in again.out.splitlines())
    assert "Jordan" in name and "Phoenix" not in name
    assert "Phoenix" in project and "March 15th" in deadline


@pytest.mark.parametrize(
    ("said", "asked", "answer"),
    [
        ("Our kiln peaks at 1280 C. Lunch was late.", "How hot does the kiln get?", "1280"),
        ("Мою собаку зовут Шарик. Сегодня дождь.", "Как зовут собаку?", "Шарик"),
        ("今天下雨。我的猫叫小白。", "猫叫什么？", "小白"),  # noqa: RUF001
    ],
)
def test_the_mock_has_no_patterns(said, asked, answer):
    chat(said)
    assert answer in chat(asked).splitlines()[0]


def test_a_week_later_it_picks_up_the_topic_and_names_unfinished_agents(lab, clock):
    for user in ("ann", "bob"):
        lab.run(f"Goal of {user}", id=f"of-{user}", user=user, max_steps=1)
    chat("Can you help me plan a ten-day trip to Japan that starts in Tokyo?")
    for filler in ("Sounds good", "Yes", "Thanks", "Bye"):
        chat(filler)
    clock.time += timedelta(days=7)
    reply = chat("Continue where we left off.")
    assert "Japan" in reply and "Tokyo" in reply and "of-ann" in reply and "bob" not in reply
    greeting = lab.piped("", "--chat", "--user", "ann").out
    assert "of-ann is unfinished" in greeting and "bob" not in greeting


def test_the_prompt_has_every_part_and_fits_the_window(server, clock):
    replies(server, facts=[("pet", "Biscuit")], summary="Mostly weather.")
    chat("My dog is Biscuit.")
    memory().add("The locker code is 4417.", at="2026-03-02T10:00:00")
    for number in range(60):
        memory().add(f"Weather report {number}. " * 40)
    chat("Lovely.")
    server.window = 2000
    clock.time += timedelta(minutes=1)
    chat("What is the locker code?", context_tokens=2000)
    seen = last_chat(server)
    for part in ("2027-01-04", "pet: Biscuit", "Mostly weather.", "2026-03-02", "4417"):
        assert part in seen.system
    assert "Lovely." in seen.text and seen.last == "What is the locker code?"
    assert len(server.requests) == 6  # none was refused for its size


def test_an_overflow_makes_the_prompt_smaller(server):
    for number in range(30):
        memory().add(f"Report {number}. " * 300)
    replies(server)
    server.window = 3000
    assert chat("Any report?") == "Fine."


def test_a_correction_supersedes_a_fact(server):
    for said, value in (("My queue is debug.", "debug"), ("Now it is prod.", "prod")):
        replies(server, facts=[("Queue", value)])
        chat(said)
    assert "- queue: debug" in server.requests[-1].system  # so that the model can reuse the key
    assert [(f.key, f.value, f.quote) for f in memory().facts()] == [
        ("queue", "prod", "Now it is prod.")
    ]
    chat("Which queue?")
    seen = last_chat(server)
    assert "queue: prod" in seen.system and "debug" not in seen.system


def test_junk_does_not_feed_itself(server):
    junk = [("name", "Jordan"), ("role", "an assistant who remembers"), ("city", "Paris")]
    replies(server, facts=junk, chat="You are Jordan, of Paris.")
    chat("I am Jordan.")
    for _ in range(8):
        chat("Hello again. Am I in Paris?")
    assert [(fact.value, fact.quote) for fact in memory().facts()] == [("Jordan", "I am Jordan.")]


@pytest.mark.parametrize("failure", [error(500, "down"), error(401, "no"), Say(""), Raw(200, "<")])
def test_a_failed_extraction_or_summary_costs_nothing(server, failure):
    for number in range(12):
        memory().add(f"Turn {number}.")
    server.will(Say("Answered."), failure, failure)
    assert chat("The oven is blue.") == "Answered."
    assert list(map(purpose, server.requests)) == ["chat", "facts", "summary"]
    assert memory().search("oven")[0].text == "The oven is blue."


def test_a_turn_that_gets_no_answer_is_saved(lab, server):
    server.rule = error(401, "no")
    with pytest.raises(Pause):
        chat("First words.")
    assert lab.piped("Second words.\n", "--chat", "--user", "ann").code == 3
    assert {hit.text for hit in memory().search("words")} == {"First words.", "Second words."}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_loses_no_turn(lab, server, number):
    server.will(Say("Blue it is."), Say('{"facts": []}'), Stall())
    running = lab.start("--chat", "--user", "ann", stdin=subprocess.PIPE)
    running.stdin.write(b"The oven is blue.\nThe door is blue too.\n")
    running.stdin.flush()
    until(lambda: len(server.requests) == 3)
    assert running.signal(number).finish().code in (128 + number, -number)
    assert len(memory().search("blue")) == 3


def test_one_memory_for_chat_and_work(lab, server):
    replies(server, facts=[("cluster", "Polaris")])
    chat("I compute on Polaris.")
    Memory(user="bob").add("I compute on Frontier.")
    store = call("remember_finding", key="k7", value="rhodium melts late")
    others = call("remember_finding", key="melon", value="green")
    server.will(store + others + call("recall_finding", key="what melted"), done())
    lab.run_task(user="ann")
    seen = server.requests[-1]
    assert "cluster: Polaris" in seen.system and "Frontier" not in seen.text
    assert "k7: rhodium" in seen.results[-1] and "melon" not in seen.results[-1]
    assert not any(b"Polaris" in data for p, data in lab.stored().items() if "users" not in p.parts)

    chat("What did my agent find?")
    assert "rhodium melts late" in last_chat(server).system
    assert "rhodium melts late" in chat("What did my agent find?", provider="mock")
    Agent(user="bob").chat("What did my agent find?")
    assert "rhodium" not in last_chat(server).text


@pytest.mark.slow
def test_on_a_terminal_it_edits_streams_and_recalls_lines(lab, server, api):
    memory().add("Is it raining?")
    server.will(Say("Not \x1b[31m today."), Say("Broken off", cut_off=True), Say("Asked again."))
    terminal = lab.terminal("--chat", "--user", "ann", "--api", api)
    terminal.expect("you>")
    terminal.send("\x1b[A\x7f here?\r")  # up, backspace
    terminal.expect_exact(r"Not \x1b[31m today.")
    assert server.requests[0].body["stream"]
    assert server.requests[0].last.endswith("Is it raining here?")
    terminal.expect("you>")
    terminal.send("And now?\r")
    terminal.expect("Asked again.")
    terminal.expect("you>")
    terminal.sendintr() if api == "chat" else terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == (130 if api == "chat" else 0)
    assert memory().search("asked")[0].text == "Asked again."


@pytest.mark.slow
def test_a_notice_that_came_during_typing_is_shown_after_ctrl_c(lab, server):
    for number in range(12):  # so that a summary is due
        memory().add(f"Note {number}.")
    server.will(Say("Fine."), Say("These are no facts."), Stall())
    terminal = lab.terminal("--chat", "--user", "ann")
    terminal.expect("you>")
    terminal.send("I am Ann.\r")
    terminal.expect("Fine.")
    terminal.expect("you>")
    until(lambda: list(map(purpose, server.requests)) == ["chat", "facts", "summary"])
    terminal.sendintr()
    terminal.expect("The model gave no usable facts")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(b"caf\xe9", "not UTF-8"), (b"x" * 500_000, "over the limit")],
    ids=["a", "b"],
)
def test_a_bad_line_is_named_and_the_ones_before_it_are_kept(lab, bad, cause):
    ran = lab.piped(b"The oven is blue.\n" + bad, "--chat", "--user", "ann")
    assert ran.code == 2 and cause in ran.err
    assert memory().search("oven")


def test_an_extraction_that_was_missed_is_caught_up(server):
    server.will(Say("Fine."), error(503, "down"))
    chat("My advisor is Dr. Okafor, can you note that?")
    replies(server, facts=[("advisor", "Prof. Li"), ("advisor", "Dr. Okafor"), ("room", "B4")])
    chat("Thanks?")
    assert [fact.value for fact in memory().facts()] == ["Dr. Okafor"]
    chat("I sit in B4.")
    assert "Okafor" not in server.requests[-1].last


@pytest.mark.slow
def test_a_typed_line_does_not_wait_for_a_slow_extraction(lab, server):
    server.will(Say("Noted."), Stall(), Stall())
    terminal = lab.terminal("--chat", "--user", "ann")
    for line, requests in (("The oven is blue.", 2), ("The locker is red.", 3)):
        terminal.expect("you>")
        terminal.send(f"{line}\r")
        until(lambda: len(server.requests) == requests)  # noqa: B023
        if requests == 2:
            terminal.expect("Noted.")
    terminal.close(force=True)
    assert memory().search("locker")[0].text == "The locker is red."


def test_a_fact_typed_in_by_hand_is_superseded(lab, server):
    lab.write(
        "checkpoints/users/ann/memory.json", '{"facts": [{"key": "Home_city", "value": "Paris"}]}'
    )
    replies(server, facts=[("Home_city", "Oslo")])
    chat("I moved to Oslo.")
    assert [(fact.key, fact.value) for fact in memory().facts()] == [("Home_city", "Oslo")]


def test_forget_leaves_later_turns_to_be_summarised(lab, server):
    replies(server)
    for number in range(8):
        chat(f"Turn {number}.")
    memory().forget("Turn 0")
    assert json.loads((lab.dir / "users/ann/memory.json").read_text())["unsummarised"] == 4
