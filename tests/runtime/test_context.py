"""A long task stays within the model's window, and loses neither its goal nor its past."""

import itertools
from datetime import timedelta

import pytest
from scripted import Raw, Say, call, done, error, plan

from agent import tool


@tool(repeatable=True)
def fetch(n: int):
    return f"record {n}: " + f"sample{n}x " * 100


def is_summary(seen):
    return "tools" not in seen.body


def works(server, steps, *, summary=None, widest=1, then=(), tokens=lambda seen: ()):
    """The model fetches, in turns of 1 to `widest` calls, and then ends the task."""
    numbers, widths = itertools.count(), itertools.cycle(range(1, widest + 1))
    turns = [[("fetch", {"n": next(numbers)}) for _ in range(next(widths))] for _ in range(steps)]
    turns += [say.calls for say in (*then, done())]
    server.rule = lambda seen: (
        summary or Say("stuff happened")
        if is_summary(seen)
        else Say(calls=turns.pop(0), tokens=tokens(seen))
    )


def test_compaction_keeps_the_goal_and_the_past_can_be_searched(lab, server):
    lab.write("rules.txt", "Never touch the furnace.")
    works(server, 45, then=[call("search_history", text="the sample3x")])
    server.window = 5000
    assert lab.run_task(fetch, context_tokens=5000, instructions="rules.txt").exit_code == 0
    steps = [seen for seen in server.requests if not is_summary(seen)]
    assert len(server.requests) - len(steps) >= 5
    assert len({seen.system for seen in steps}) == 1
    for kept in ("The goal", "Never touch the furnace.", "Do it"):
        assert kept in steps[-1].system
    assert "stuff happened" in steps[-2].text and "sample3x" not in steps[-2].text
    assert "record 3:" in steps[-1].last and "record 4:" not in steps[-1].last


@pytest.mark.parametrize("window", range(4000, 9000, 1100))
def test_a_cut_never_parts_a_call_from_its_result(lab, server, api, window):
    works(server, 12, widest=5)  # the server refuses an unpaired one
    assert lab.run_task(fetch, context_tokens=window, api=api).exit_code == 0
    assert any(map(is_summary, server.requests))


@pytest.mark.parametrize("summary", [Say(""), Say("Half a", cut_off=True), error(400, "No.")])
def test_a_bad_summary_is_not_adopted(lab, server, summary):
    works(server, 12, summary=summary)
    assert lab.run_task(fetch, context_tokens=5000).exit_code == 0
    last = server.requests[-1].text
    assert "Half a" not in last and "record 1:" in last and "unusable" in lab.said()


def test_overflows_shrink_the_request_and_then_pause(lab, server):
    works(server, 40)
    lab.run_task(fetch, max_steps=35)
    working, server.rule = server.rule, error(400, "Too long.", "context_length_exceeded")
    server.requests.clear()
    assert lab.resume(max_steps=99).exit_code == 3
    sizes = [len(seen.raw) for seen in server.requests if not is_summary(seen)]
    assert 1 < len(sizes) <= 5 and sizes == sorted(set(sizes), reverse=True)
    server.rule, server.window = working, 4000
    assert lab.resume().exit_code == 0


def test_a_server_that_drops_messages_silently_is_found_out(lab, server):
    works(server, 50, tokens=lambda seen: (min(len(seen.raw) // 4, 4096), 10))
    lab.run_task(fetch, max_steps=30)
    assert "silently drops" in lab.said()
    server.requests.clear()
    assert lab.resume(max_steps=99).exit_code == 0
    assert max(len(seen.raw) for seen in server.requests) // 4 <= 4096


def test_ollama_tells_its_window_and_that_the_model_is_small(lab, servers, monkeypatch):
    server = servers()
    monkeypatch.setenv("OLLAMA_HOST", server.root)
    monkeypatch.setenv("OLLAMA_MODEL", "tiny")
    loaded = {"name": "tiny:latest", "context_length": 8192, "details": {"parameter_size": "1.7B"}}
    server.pages = {"/api/ps": {"models": [loaded]}, "/api/generate": {}}
    server.will(Say('{"call": {"name": "mark_task_complete", "arguments": {"result": "r"}}}'))
    assert lab.run_task().result == "r"
    [seen] = server.requests
    assert seen.body["max_tokens"] == 2048 and "tools" not in seen.body


def test_after_a_gap_it_is_told_how_long_it_was_away(lab, server, clock):
    server.will(call("mark", text="1"), done())
    lab.run_task(max_steps=1)
    clock.time += timedelta(days=40)
    lab.resume(max_steps=2)
    assert "40 days ago" in server.requests[-1].last and "2027-02-13" in server.requests[-1].last


def test_a_request_over_the_tokens_per_minute_is_shrunk_and_not_waited_out(lab, server):
    works(server, 30)
    working = server.rule
    refusal = error(
        429, "Request too large for m on tokens per min (TPM): Limit 5000, Requested 9."
    )
    server.rule = lambda seen: refusal if len(seen.raw) / 4 > 5000 else working(seen)
    assert lab.run_task(fetch).exit_code == 0 and any(map(is_summary, server.requests))
    assert sum(len(seen.raw) / 4 > 5000 for seen in server.requests) == 1


def test_a_server_that_was_loading_is_asked_for_its_window_again(lab, server):
    def loaded(_):
        server.pages["/v1/models"] = {"data": [{"id": "scripted", "max_model_len": 8192}]}
        return call("get_progress")

    server.pages["/v1/models"] = error(503, "Loading model")
    server.will(loaded, done())
    lab.run_task()
    assert [seen.body.get("max_tokens") for seen in server.requests] == [None, 2048]


def refuses_past(tokens, refusal):
    return lambda seen: len(seen.raw) / 4 > tokens and refusal


@pytest.mark.parametrize(
    ("said", "limit"),
    [
        ("This model's maximum prompt length is 4000 but the request contains 5378 tokens", 4000),
        ("The input token count (5378) exceeds the maximum number of tokens allowed (4000).", 4000),
        ("The input token count exceeds the maximum number of tokens allowed 4000.", 4000),
        ("The input token count is 5378 but model only supports up to 4000", 4000),
        (
            "Trying to keep the first 5378 tokens when context the overflows. However, the model "
            "is loaded with context length of only 4000 tokens, which is not enough.",
            4000,
        ),
        (
            "The number of tokens to keep from the initial prompt is greater than the context "
            "length (n_keep: 5378 >= n_ctx: 4000).",
            4000,
        ),
        ("Cannot truncate prompt with n_keep (5378) >= n_ctx (4000)", 4000),
        ("prompt is too long: 5378 tokens > 4000 maximum", 4000),
        ("The number of tokens to keep from the initial prompt is greater than the context", None),
    ],
)
def test_each_providers_words_for_an_overflow_are_known(lab, server, said, limit):
    works(server, 20)
    server.refuses = refuses_past(5000, Raw(400, {"error": said}))
    assert lab.run_task(fetch).exit_code == 0 and any(map(is_summary, server.requests))
    assert limit is None or "kept under 4,000 tokens" in lab.said()


def state_window(server, tokens):
    server.pages["/v1/models"] = {"data": [{"id": "scripted", "max_model_len": tokens}]}


def largest_request(lab, server, **options):
    """In tokens, over 25 more steps."""
    server.requests.clear()
    steps = lab.state()["usage"]["steps"] + 25
    assert lab.resume(tools=["tools.py", fetch], max_steps=steps, **options).reason == "budget"
    return max(len(seen.raw) for seen in server.requests) // 4


@pytest.mark.parametrize("options", [{}, {"context_tokens": 60_000}])
@pytest.mark.parametrize("stated", [None, 50_000])
def test_a_limit_learnt_from_a_refusal_outlasts_a_resume(lab, server, options, stated):
    works(server, 99)
    state_window(server, stated)
    server.window = 5000
    lab.run_task(fetch, max_steps=20, **options)
    assert largest_request(lab, server, **options) <= 5000


@pytest.mark.parametrize(
    ("stated", "options"),
    [(50_000, {"context_tokens": 50_000}), (50_000, {"model": "other"}), (60_000, {})],
)
def test_a_new_size_or_model_replaces_a_learnt_limit(lab, server, stated, options):
    works(server, 99)
    state_window(server, 50_000)
    server.window = 5000
    lab.run_task(fetch, max_steps=20)
    state_window(server, stated)
    server.window = None
    assert largest_request(lab, server, **options) > 6000


def test_a_learnt_limit_that_nothing_fits_is_tried_again_on_resume(lab, server):
    works(server, 30)
    server.window = 5000
    lab.run_task(fetch, max_steps=20)
    server.window = None
    rules = lab.write("rules.txt", "Mind the furnace. " * 1500)
    tools = ["tools.py", fetch]
    assert "does not fit" in lab.resume(tools=tools, instructions=rules, max_steps=99).detail
    assert lab.resume(tools=tools).exit_code == 0


def test_a_request_for_a_plan_is_shrunk_too(lab, server):
    server.will(plan("T"), *(call("remember_finding", key=n, value="x" * 900) for n in "abcdefgh"))
    server.will(done(), error(400, "maximum context length is 3000 tokens"), plan("U"))
    lab.run("G", id="a", review=0)
    lab.cli("--tell", "a", "A further goal")
    server.requests.clear()
    assert lab.resume(max_steps=11).reason == "budget"
    refused, shrunk = server.requests
    assert len(shrunk.raw) < len(refused.raw) / 2


@pytest.mark.parametrize("inline", [False, True])
def test_reasoning_that_a_template_omits_is_not_taken_for_lost_messages(lab, server, inline):
    def qwen(say):
        """Its template keeps only the reasoning that follows the latest user message."""

        def answer(seen):
            last_user = max(n for n, item in enumerate(seen.items) if item["role"] == "user")
            omitted = str(seen.items[:last_user]).count("hmm ") * 4
            thought = "hmm " * 500
            said = Say(f"<think>{thought}</think>") if inline else Say(reasoning=thought)
            tokens = ((len(seen.raw) - omitted) // 5, 10)
            return Say(said.text, say.calls, reasoning=said.reasoning, tokens=tokens)

        return answer

    fetches = [call("fetch", n=n) for n in range(8)]
    server.will(*map(qwen, [*fetches, Say(), done()]))  # no call earns a user message
    assert lab.run_task(fetch).exit_code == 0
    assert "silently" not in lab.said() and lab.state()["quirks"]["window"] is None


def test_lost_messages_are_found_out_with_a_reasoning_model_too(lab, server):
    works(server, 30, tokens=lambda seen: (min(len(seen.raw) // 4, 4096), 10))
    working = server.rule

    def reasoning(seen):
        say = working(seen)
        say.reasoning = "hmm " * 50
        return say

    server.rule = reasoning
    lab.run_task(fetch)
    assert "silently drops" in lab.said()


@pytest.mark.parametrize(
    ("model", "cap"), [("a/b", 2000), ("a/b:nitro", 2000), ("a/b:free", 3000), ("c/d", None)]
)
def test_openrouter_tells_the_window_of_a_model_and_its_variants(lab, server, model, cap):
    sizes = {"a/b": 8000, "a/b:free": 12_000}
    server.pages["/v1/models"] = {"data": [{"id": k, "context_length": sizes[k]} for k in sizes]}
    server.will(done())
    lab.run_task(model=model)
    assert server.requests[0].body.get("max_tokens") == cap


@pytest.mark.parametrize("summary", [Say(filtered=True), error(400, "No.", "content_filter")])
def test_a_filtered_summary_is_reported_as_such(lab, server, summary):
    works(server, 12, summary=summary)
    assert lab.run_task(fetch, context_tokens=5000).exit_code == 0
    assert "summary was stopped by a content filter" in lab.said()


def log(number: int, lines: int = 150):
    return "epoch | loss 0.123456 | lr 0.01000 | norm 0.58257\n" * lines + f"final={number};"


@pytest.mark.parametrize("window", [8000, 16_000, 32_000])
@pytest.mark.parametrize("without", [[], ["search_history"]])
def test_the_model_sees_the_end_of_each_new_result(lab, server, window, without):
    logs = [call("log", number=number) for number in range(12)]
    works(server, 3, then=[sum(logs, Say())])
    server.window = window
    assert lab.run_task(fetch, log, context_tokens=window, without=without).exit_code == 0
    assert [one.split()[-1] for one in server.requests[-1].results[-12:]] == [
        f"final={number};" for number in range(12)
    ]
    assert not any("final=" in seen.text for seen in server.requests if is_summary(seen))


def test_a_reply_that_could_never_fit_is_summarised(lab, server):
    writes = [call("write_file", path=f"{n}.txt", content="x " * 10_000) for n in range(3)]
    works(server, 0, then=[sum(writes, Say())])
    assert lab.run_task(context_tokens=8000).exit_code == 0
    assert "2.txt" in server.requests[1].last and "stuff happened" in server.requests[2].last


def test_the_summariser_knows_the_work_and_gets_the_end_of_each_log(lab, server):
    works(server, 0, then=[call("log", number=number) for number in range(30)])
    assert lab.run_task(log, context_tokens=8000).exit_code == 0
    summaries = list(filter(is_summary, server.requests))
    assert "goal: The goal" in summaries[0].system and "task: Do it" in summaries[0].system
    said = "".join(seen.text for seen in (*summaries, server.requests[-1]))
    assert all(f"final={number};" in said for number in range(30))


@pytest.mark.parametrize(
    ("flags", "reported", "said", "longest"),
    [
        ((), None, "32,000 tokens (assumed", 12_000),
        (("--model", "gpt-4o"), None, "128,000 tokens (as known for this model", 21_333),
        (("--model", "gpt-4o", "--price", "1,1"), None, "128,000 tokens", 21_333),
        (("--model", "gpt-4o"), 90_000, "90,000 tokens (as the server reports)", 15_000),
        (("--context-tokens", "400000"), 90_000, "400,000 tokens (--context-tokens)", 50_000),
    ],
)
def test_the_window_is_named_and_results_scale_with_it(lab, server, flags, reported, said, longest):
    server.pages["/v1/models"] = {"data": [{"id": "gpt-4o", "max_model_len": reported}]}
    lab.write("long.txt", "A line of text\n" * 9000)
    server.will(
        call("read_file", path="long.txt") + call("run_command", command="seq 99999"), done()
    )
    assert said in lab.cli(*lab.one_task(), "--yes", *flags).err
    assert all(abs(len(one) - longest) < 700 for one in server.requests[-1].results)


def test_a_large_window_is_used_whole(lab, server):
    works(server, 0, then=[call("log", number=number, lines=900) for number in range(18)])
    assert lab.run_task(log, context_tokens=400_000, without=["search_history"]).exit_code == 0
    assert len(server.requests[-1].raw) > 800_000 and not any(map(is_summary, server.requests))
