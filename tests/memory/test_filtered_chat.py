"""Text that a content filter refuses stays in a user's memory, and blocks nothing."""

import json

import pexpect
import pytest
from scripted import Raw, Say, azure_filter, done, openrouter_filter, plan

from agent import Agent, Memory, Pause

REFUSED = "The goal is a grisly story."


@pytest.fixture(params=[azure_filter, openrouter_filter])
def server(server, request):
    server.refuses = request.param("grisly")
    server.rule = lambda seen: Say('{"facts": []}' if seen.system.startswith("List") else "Fine.")
    return server


def chat(lab, text):
    return Agent(on_event=lab.events.append).chat(text)


def refusals(server):
    return sum("grisly" in seen.text for seen in server.requests)


@pytest.mark.slow
def test_a_refused_turn_is_kept_and_reaches_no_later_prompt(lab, server):
    chat(lab, "My dog is Biscuit.")
    with pytest.raises(Pause, match=r"content filter refused that message.*It is saved"):
        chat(lab, REFUSED)
    server.requests.clear()
    lab.events.clear()
    for number in range(14):  # so that it is recent, then summarised, and then only a search hit
        assert chat(lab, f"My dog likes story {number}.") == "Fine."
    assert "Biscuit" in server.requests[0].text
    assert any(seen.system.startswith("Sum") for seen in server.requests)
    server.will(plan("T"), done())
    assert lab.run("Write a story", review=0).status == "completed"
    assert refusals(server) == 0 and "filter" not in lab.said()
    assert Memory().search("grisly")[0].text == REFUSED
    assert "leave out 1 remembered text" in lab.piped("", "--chat").err


def test_a_refused_text_that_was_stored_earlier_costs_the_memory_until_it_is_forgotten(lab, server):
    for text in ("My dog is Biscuit.", REFUSED, "Hello?", "A grisly end.", "Anyone?"):
        Memory().add(text)
    assert chat(lab, "Who is my dog?") == "Fine."
    refused, answered = server.requests[:2]
    assert REFUSED in refused.text and "Biscuit" not in answered.text
    assert "without the user's memory" in lab.said() and "--forget" in lab.said()
    Memory().forget("grisly")
    server.requests.clear()
    assert chat(lab, "And the story?") == "Fine."
    assert refusals(server) == 0 and "Biscuit" in server.requests[0].text


def test_a_refused_fact_summary_or_result_of_an_agent_is_left_out(lab, server):
    server.will(done("A grisly result."))
    lab.run_task()
    chat(lab, "My dog is Biscuit.")
    [path] = lab.dir.glob("users/*/memory.json")
    summary = {"at": "2026-01-01T00:00:00", "text": "A grisly summary."}
    edits = {"facts": [{"key": "taste", "value": "grisly"}], "summary": summary}
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))
    server.requests.clear()
    assert chat(lab, "I am back.") == "Fine."
    assert "grisly" not in server.requests[1].text and Memory().facts()[0].value == "grisly"


def test_a_refused_combination_is_answered_without_the_memory(lab, server):
    refuses = server.refuses
    server.refuses = lambda seen: "Biscuit" in seen.text and refuses(seen)
    Memory().add("My dog is Biscuit.")
    Memory().add(REFUSED)
    assert chat(lab, "Hello?") == "Fine." and "without the user's memory" in lab.said()


def test_an_agent_goes_on_without_a_memory_that_is_refused(lab, server):
    Memory().add(REFUSED)
    server.will(plan("T"), done())
    assert lab.run("Write a story", review=0).status == "completed"
    assert "without the user's memory" in lab.said()


def test_a_refused_extraction_does_not_block_later_facts(lab, server):
    refuses = server.refuses
    server.refuses = lambda seen: seen.system.startswith("List") and refuses(seen)
    chat(lab, REFUSED)
    assert "content filter refused the request for facts" in lab.said()
    server.will(Say("Fine."), Say('{"facts": [{"key": "dog", "value": "Biscuit"}]}'))
    chat(lab, "My dog is Biscuit.")
    assert [fact.value for fact in Memory().facts()] == ["Biscuit"]


def test_another_provider_sees_it_and_forgetting_leaves_no_digest(
    lab, server, servers, monkeypatch
):
    Memory().add("My dog is Biscuit.")
    with pytest.raises(Pause):
        chat(lab, REFUSED)
    other = servers()
    other.rule = server.rule
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    chat(lab, "Hello?")
    assert REFUSED in other.requests[0].text
    [path] = lab.dir.glob("users/*/memory.json")
    Memory().forget("Biscuit")
    assert list(json.loads(path.read_text())["withheld"]) == [server.url]
    Memory().forget("grisly")
    assert json.loads(path.read_text())["withheld"] == {}


@pytest.mark.slow
def test_a_filtered_stream_is_reported_and_not_remembered(lab, server, api):
    server.will(Say("Half a tale", filtered=True))
    terminal = lab.terminal("--chat", "--api", api)
    terminal.expect("afresh")
    terminal.sendline("Tell a tale.")
    terminal.expect("content filter stopped the model's reply")
    terminal.expect("you>")  # an end of input that is typed before the prompt is lost
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert len(server.requests) == 1 and not Memory().search("Half")


def test_a_turn_whose_reply_is_filtered_does_not_block_later_turns(lab, server):
    server.refuses = lambda seen: "grisly" in seen.text and Say(filtered=True)
    with pytest.raises(Pause, match="left out of later prompts"):
        chat(lab, REFUSED)
    assert chat(lab, "Hello?") == "Fine."
    server.will(plan("T"), done())
    assert lab.run("Write a story", review=0).status == "completed"


def test_a_remembered_text_is_left_out_when_its_refusal_is_an_empty_reply(lab, server):
    """Gemini reports even a refused prompt as a filtered reply."""
    ending = {"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}
    server.refuses = lambda seen: "grisly" in seen.text and Raw(200, {"choices": [ending]})
    Memory().add("My dog is Biscuit.")
    Memory().add(REFUSED)
    assert chat(lab, "Who is my dog?") == "Fine."
    assert "without the user's memory" in lab.said()
