"""Old tool results are masked, in batches, before anything is summarised."""

import re
from itertools import pairwise

from scripted import Say, azure_filter, call, done, plan

from agent import Agent


def page(number: int, size: int = 4000):
    return f"page {number} " + "x" * size + f" end {number}"


def pages(count, **size):
    return [call("page", number=number, **size) for number in range(count)]


def masked(seen):
    return ["Old result" in result for result in seen.results]


def test_old_results_are_masked_in_batches_and_can_be_read_back(lab, server, api):
    def read_the_first(seen):
        return call("search_history", text=re.search(r'text="(\w+)"', seen.results[0])[1])

    server.will(*pages(40), read_the_first, done())
    assert lab.run_task(page, api=api, context_tokens=128_000).exit_code == 0
    last = server.requests[-1]
    assert last.results[0].startswith("page 0 x") and last.last == page(0)
    assert all(masked(last)[:24]) and not any(masked(last)[-7:])
    rewritten = [b.items[: len(a.items)] != a.items for a, b in pairwise(server.requests)]
    assert 1 <= sum(rewritten) <= 4


def test_masking_comes_before_a_summary(lab, server):
    server.will(*pages(14, size=9000), done())
    assert lab.run_task(page, context_tokens=20_000).exit_code == 0
    assert any(masked(server.requests[-1])) and "compacted" not in [e.type for e in lab.events]


def test_results_that_the_model_has_not_seen_are_never_masked(lab, server):
    server.will(sum(pages(30), Say()), done())
    lab.run_task(page, context_tokens=128_000)
    assert masked(server.requests[-1]) == [False] * 30


def test_a_skill_and_an_answer_are_spared_and_a_resume_sends_the_same(lab, server):
    lab.write(
        path := ".agents/skills/fit/SKILL.md", "---\ndescription: Fit\n---\n" + "Do so. " * 99
    )
    server.will(call("read_file", path=path), call("ask_user", question="How?"))
    lab.run_task(page, context_tokens=128_000)
    Agent(resume="a").tell("Like this. " * 99)
    server.will(*pages(20), done())
    assert lab.resume(tools=[page], max_steps=23).reason != "done"
    before = server.sent_for("t")[-1]
    assert masked(before)[:3] == [False, False, True]
    lab.resume(tools=[page], max_steps=30)
    assert server.requests[-1].items[: len(before.items)] == before.items


def test_nothing_is_masked_that_could_not_be_read_back(lab, server):
    server.will(*pages(20), done())
    lab.run_task(page, context_tokens=128_000, without=["search_history"])
    assert not any(masked(server.requests[-1]))


def test_a_result_of_the_largest_size_is_read_back_whole(lab, server):
    def read_back(seen):
        return call("search_history", text=seen.items[-1]["tool_call_id"])

    server.will(call("run_command", command="seq 9000"), read_back, done())
    lab.run_task(yes=True, context_tokens=128_000)
    first, again = server.requests[-1].results
    assert again == first and "stayer:jobs/" in first


def test_what_the_planner_has_read_is_masked_if_a_content_filter_refuses_it(lab, server):
    lab.write("notes.txt", "BADWORD")
    server.refuses = azure_filter("BADWORD")
    server.will(call("read_file", path="notes.txt"), plan("A"), done())
    assert lab.run("Measure", id="a", review=0).exit_code == 0
    assert "a content filter refused the request" in server.requests[2].last
    assert lab.cli("--report").code == 0
