"""Each provider's own refusals, in the words of its source, docs or bug reports."""

import asyncio
import json

import pytest
from lab import until
from scripted import Raw, Say, azure_filter, by_task, call, done, error, openrouter_filter, plan

from agent import Agent, Pause

OLLAMA_UNPARSED = error(
    500, 'error parsing tool call: raw=\'{"text":"prompt is too long"}]\', err=invalid character'
)
GROQ_UNPARSED = Raw(
    400,
    {
        "error": {
            "message": "Failed to call a function. Please adjust your prompt.",
            "type": "invalid_request_error",
            "code": "tool_use_failed",
            "failed_generation": '<function=mark{"text": "insufficient_quota"}>',
        }
    },
)
XAI_NO_CREDIT = {
    "code": "Some resource has been exhausted",
    "error": "Your team t has either used all available credits or reached its monthly spending "
    "limit. To continue making API requests, please purchase more credits.",
}
OTHER_ORGANISATION = error(
    400,
    "Encrypted content organization_id did not match the target organization.",
    "invalid_encrypted_content",
)
filters = pytest.mark.parametrize("content_filter", [azure_filter, openrouter_filter])


@pytest.mark.parametrize("unparsed", [OLLAMA_UNPARSED, GROQ_UNPARSED])
def test_a_call_that_the_server_cannot_parse_is_a_bad_reply(lab, server, clock, unparsed):
    by_schema = Say(
        json.dumps({"call": {"name": "mark_task_complete", "arguments": {"result": 1}}})
    )
    server.will(unparsed, plan("T"), unparsed, call("list_files"), unparsed, unparsed, by_schema)
    assert lab.run("G", review=0, id="a").status == "completed"
    assert "could not parse your tool call" in server.requests[3].last
    assert ["tools" in seen.body for seen in server.requests[2:]] == [True] * 4 + [False]
    assert "could not parse the model's" in lab.said() and not clock.slept
    assert lab.state()["usage"]["steps"] == 7


def test_calls_that_never_parse_pause_the_run(lab, server):
    server.rule = OLLAMA_UNPARSED
    assert lab.run_task().reason == "stuck" and len(server.requests) == 5


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "Your credit balance is too low to access the Anthropic API."),
        Raw(429, {"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}),
        Raw(429, XAI_NO_CREDIT),
        Raw(403, XAI_NO_CREDIT),
    ],
)
def test_no_credit_pauses_at_once(lab, server, refusal):
    server.will(refusal)
    assert (lab.run_task().reason, len(server.requests)) == ("credit", 1)


@pytest.mark.parametrize(
    "said",
    [
        "Could not introspect token with Globus /v2/oauth2/token/introspect. Timed out",
        "Token introspection: Could not introspect token with Globus",  # from its cache
        "Could not recover dependent access token for groups.api.globus.org. Timed out",
        "Error: Could not recover user group memberships. Timed out",
    ],
)
def test_a_401_because_globus_is_down_is_an_outage(lab, server, clock, said):
    def recovered(_):
        server.pages["/v1/models"] = {"data": [{"id": "scripted", "max_model_len": 8192}]}
        return call("list_files")

    server.pages["/v1/models"] = error(401, said)
    server.will(*[error(401, said)] * 8, recovered, done())
    assert lab.run_task(api_key_command="echo login >> ledger; echo made-up-key").exit_code == 0
    assert lab.ledger() == ["login"] and sum(clock.slept) > 60
    assert server.requests[-1].body["max_tokens"] == 2048


def test_an_inactive_globus_token_asks_for_a_login(lab, server):
    server.will(error(401, "Token introspection: Token is either not active or invalid"))
    assert lab.run_task().reason == "login"


def test_reasoning_of_another_organisation_is_dropped_for_good(lab, server, api):
    server.will(Say(reasoning="stale") + call("mark", text="A"), Say("Hm.", reasoning="stale"))
    lab.run_task(api=api, max_steps=3)
    server.refuses = lambda seen: '"stale"' in seen.text and OTHER_ORGANISATION
    server.will(Say(reasoning="fresh") + call("mark", text="B"), done())
    assert lab.resume(max_steps=4).reason == "budget" and "stored reasoning" in lab.said()
    server.requests.clear()
    assert lab.resume(max_steps=5).status == "completed"
    [seen] = server.requests
    assert (
        seen.results == ["marked A", "marked B"] and '"fresh"' in seen.text and "Hm." in seen.text
    )


def test_a_plan_is_corrected_without_its_reasoning(lab, server, api):
    server.refuses = lambda seen: '"stale"' in seen.text and OTHER_ORGANISATION
    server.will(Say("No plan.", reasoning="stale"), plan("T"), done())
    assert lab.run("G", review=0, api=api).status == "completed"


def mistral(seen):
    """As `_validate_message_order` in mistral-common. Every server refuses an empty message."""
    roles = " ".join(item["role"] for item in seen.items)
    return "tool user" in roles and error(400, "Unexpected role 'user' after role 'tool'")


def test_mistral_gets_no_user_message_straight_after_a_result(lab, server):
    server.refuses = mistral
    server.will(*[call("list_files")] * 4, call("mark", text="A"), done())
    assert lab.run_task(max_steps=6).reason == "budget"
    assert lab.cli("--tell", "a", "Be quick.").code == 0
    assert lab.resume(max_steps=7).status == "completed"
    assert "Be quick." in server.requests[-1].last and "Warning" in server.requests[-1].text
    assert sum(bool(mistral(seen)) for seen in server.requests) == 2  # once in each run
    assert not any(b"I have the result" in data for data in lab.stored().values())


@pytest.mark.parametrize(
    ("refusal", "requests"),
    [
        (OTHER_ORGANISATION, 3),
        (error(400, "Function call is missing a thought_signature."), 3),
        (error(400, "Unexpected role 'user' after role 'tool'"), 2),  # there is nothing to change
    ],
)
def test_a_refusal_that_its_remedy_does_not_end_pauses(lab, server, refusal, requests):
    server.will(Say(reasoning="stale") + call("list_files"))
    server.rule = refusal
    assert (lab.run_task().reason, len(server.requests)) == ("model", requests)


@filters
def test_a_filtered_result_names_the_task_and_redo_goes_on(lab, server, content_filter):
    lab.write("notes.txt", "grisly")
    server.refuses = content_filter("grisly")
    server.will(call("read_file", path="notes.txt"), done())
    outcome = lab.run_task()
    assert (outcome.exit_code, outcome.reason) == (3, "model") and "key" not in outcome.detail
    assert "content filter refused the request for task t" in outcome.detail
    assert "--redo a t" in outcome.detail
    assert lab.cli("--redo", "a", "t").code == 0
    assert lab.resume().status == "completed"


@filters
def test_a_filtered_goal_can_be_reworded_as_the_message_says(lab, server, content_filter):
    server.refuses = content_filter("grisly")
    server.will(plan("T"), done())
    detail = lab.run("A grisly goal", id="a", review=0).detail
    assert "for the plan" in detail and "edit a.json" in detail
    checkpoint = lab.dir / "a.json"
    checkpoint.write_text(checkpoint.read_text().replace("grisly", "mild"))
    assert lab.resume().status == "completed"


def test_a_filtered_reply_runs_nothing_and_is_no_sign_of_missing_tools(lab, server, api):
    filtered = Say("Half a", [("mark", {"text": "A"})], filtered=True)
    server.will(filtered, filtered, Say("Let me think."), done())
    assert lab.run_task(api=api).status == "completed"
    assert "content filter stopped your reply" in server.requests[1].last
    assert "content filter stopped the model's reply in task t" in lab.said()
    last = server.requests[-1]
    assert "tools" in last.body and "Half a" not in last.text and "briefer" not in last.text
    assert lab.ledger() == [] and lab.state()["usage"]["steps"] == 4


def test_replies_that_are_always_filtered_pause_the_run(lab, server, api):
    server.will(Say(filtered=True), plan("T"))
    server.rule = Say(filtered=True)
    outcome = lab.run("G", review=0, id="a", api=api)
    assert "content filter stopped it" in server.requests[1].last
    assert outcome.reason == "stuck" and "content filter stopped 3 replies" in outcome.detail
    server.rule = done()
    assert lab.resume().status == "completed"


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "litellm.ContentPolicyViolationError: AzureException - Filtered.", "400"),
        error(500, "The prompt was filtered by Azure OpenAI's content management policy."),
        Raw(403, {"code": "permission-denied", "error": "Content violates usage guidelines."}),
    ],
    ids=["LiteLLM", "a gateway that drops the code", "xAI"],
)
def test_a_filter_is_known_without_its_code(lab, server, refusal):
    server.rule = refusal
    assert "content filter refused the request for task t" in lab.run_task().detail


def gemini_ends(reason):
    return Raw(200, {"choices": [{"index": 0, "finish_reason": reason}]})


@pytest.mark.parametrize(
    ("reason", "told"),
    [
        ("content_filter: PROHIBITED_CONTENT", "content filter stopped your reply"),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "could not parse your tool call"),
    ],
)
def test_geminis_finish_reasons_are_no_outage(lab, server, clock, reason, told):
    server.will(gemini_ends(reason), done())
    assert lab.run_task().status == "completed"
    assert told in server.requests[1].last and not clock.slept


STOP = {"code": "misalignment_policy_violation", "message": "Your input was flagged."}


def events(*data):
    return Raw(200, "".join(f"data: {json.dumps(one)}\n\n" for one in data))


def streamed(**options):
    async def main():
        return [piece async for piece in Agent(**options).chat_stream("Hello?")]

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [
        (Raw(403, {"error": STOP}), "safety"),
        (Raw(200, {"status": "failed", "error": STOP, "output": []}), "safety"),
        (Raw(200, {"status": "failed", "error": {"code": "bio_policy"}, "output": []}), "model"),
        (Raw(200, {"status": "failed", "error": {"code": "invalid_prompt"}}), "model"),
    ],
)
def test_a_final_refusal_is_sent_once_and_to_no_fallback(lab, server, refusal, reason):
    server.rule = refusal
    outcome = lab.run_task(api="responses", fallback_model="spare")
    assert (outcome.reason, outcome.exit_code, len(server.requests)) == (reason, 3, 1)


@pytest.mark.parametrize(
    "last",
    [
        {"type": "error", **STOP},
        {"error": STOP},
        {"type": "response.failed", "response": {"error": STOP}},
    ],
)
def test_a_safety_stop_in_a_stream_is_not_sent_again(server, last):
    server.rule = events({"type": "response.output_text.delta", "delta": "I will"}, last)
    with pytest.raises(Pause, match="monitor stopped"):
        streamed(api="responses")
    assert len(server.requests) == 1


@pytest.mark.parametrize("header", [{"Retry_After": 3}, {"retry_after_ms": 3000, "Retry_After": 9}])
def test_a_stream_waits_as_long_as_it_is_told(server, clock, monkeypatch, header):
    monkeypatch.setenv("STAYER_RETRY_SECONDS", "2")
    server.will(error(429, "Slow down.", **header), Say("Hello."), Say('{"facts": []}'))
    assert "".join(streamed()) == "Hello."
    assert sum(clock.slept) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(
    "gone",
    [error(404, "Retired."), error(410, "Retired."), error(400, "Gone.", "model_decommissioned")],
)
def test_a_retired_model_gives_way_to_the_fallback(lab, server, gone):
    server.will(call("list_files"), gone, call("mark", text="A"), done())
    assert lab.run_task(model="old", fallback_model="spare").status == "completed"
    assert [seen.body["model"] for seen in server.requests] == ["old", "old", "spare", "spare"]
    assert "Falling back to spare" in lab.said()


def test_a_model_that_has_never_answered_is_taken_for_a_typo(lab, server):
    server.rule = error(404, "No such model.")
    assert "Check --model" in lab.run_task(fallback_model="spare").detail
    assert len(server.requests) == 1


def test_gemini_gets_a_signature_on_another_models_calls(lab, server):
    def gemini(seen):
        firsts = (one["tool_calls"][0] for one in seen.items if "tool_calls" in one)
        is_signed = all("extra_content" in one for one in firsts)
        return not is_signed and error(400, "Function call is missing a thought_signature.")

    server.refuses = gemini
    server.will(call("list_files"), call("mark", text="A"), done())
    assert lab.run_task().status == "completed" and len(server.requests) == 4
    assert server.requests[-1].text.count("skip_thought_signature_validator") == 2


def test_deepseek_gets_reasoning_on_every_reply(lab, server):
    def deepseek(seen):
        lacks = any(m["role"] == "assistant" and not m.get("reasoning_content") for m in seen.items)
        return lacks and error(
            400, "The `reasoning_content` in the thinking mode must be passed back"
        )

    server.refuses = deepseek
    server.will(Say(reasoning="Hm.") + call("list_files"), call("mark", text="A"), done())
    assert lab.run_task().status == "completed"
    sent = [one["reasoning_content"] for one in server.requests[-1].items if "tool_calls" in one]
    assert sent == ["Hm.", " "]


def test_one_tasks_refused_reasoning_costs_another_none(lab, server):
    def once_the_other_is_done(_):
        until(lambda: len(server.sent_for("b")) == 3)
        return call("list_files")

    server.refuses = lambda seen: '"stale"' in seen.text and OTHER_ORGANISATION
    server.rule = by_task(
        a=[Say(reasoning="valid") + call("list_files"), once_the_other_is_done, done()],
        b=[Say(reasoning="stale") + call("list_files"), done()],
    )
    lab.plan(*({"id": name, "description": name, "after": []} for name in "ab"))
    assert lab.run(plan="plan.json", parallel=2).status == "completed"
    assert '"valid"' in server.sent_for("a")[-1].text


@pytest.mark.parametrize(
    "replies", [[Say(cut_off=True)] * 2, [call("list_files"), Say("Hm."), Say("Well.")]]
)
def test_native_calls_are_kept_where_nothing_speaks_against_them(lab, server, replies):
    server.will(*replies, done())
    assert lab.run_task().status == "completed" and "tools" in server.requests[-1].body


def test_a_chat_never_shows_the_thinking_in_a_reply(server):
    server.will(
        Say("<think></think><think> Shelf 2? No. </think>\n\nShelf 9, by the <think> sign.")
    )
    server.rule = Say('{"facts": []}')
    assert "".join(streamed()) == "Shelf 9, by the <think> sign."


def test_thinking_beside_a_call_goes_back_to_its_model_alone(lab, server):
    server.will(Say("Which files?\n</think>\nLooking.") + call("list_files"), done())
    lab.run_task()
    assert "Which files?" in server.requests[1].text
    assert "Which files?" not in lab.cli("--show", "--task", lab.state()["tasks"][0]["id"]).out


def test_mistrals_first_words_share_a_chunk_with_its_thinking(server):
    first = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Do not"}]
    chunks = [
        {"delta": {"content": first}},
        {"delta": {"content": " go."}, "finish_reason": "stop"},
    ]
    server.will(events(*({"choices": [one]} for one in chunks)), Say('{"facts": []}'))
    assert "".join(streamed()) == "Do not go."


@pytest.mark.parametrize(
    "written",
    [
        'Here is the plan [1]:\n```JSON\n{"tasks": [{"description": "T"}]}\n```\nGood luck!',
        'Sure. {"tasks": [{"description": "T"}]} That is all.',
        "{tasks: [{'description': 'T',},], // one is enough\n}",
        'The tasks: [{"description": "T"}]',
        '["T"]',
        'Perhaps {"tasks": []}?\n</think>\n{"tasks": ["T"]}',
    ],
)
def test_a_plan_is_taken_as_models_write_it(lab, server, written):
    server.will(Say(written), done())
    assert [one["description"] for one in lab.run("G", review=0).tasks] == ["T"]


@pytest.mark.parametrize(
    "written",
    [
        '{"tasks": [{"description": "A"}, {"descr',
        '[{"tasks": ["A"]}, {"tas',
        '{"steps": ["A"], "tasks": ["B',
        '{tasks: [{description: "A"}], more: ',
        '{"tasks": ["Delete \\*.dat"]}',
        'Either\n```\n{"tasks": ["A"]}\n```\nor\n```\n{"tasks": ["B"]}\n```',
    ],
)
def test_a_plan_is_never_guessed(lab, server, written):
    server.will(Say(written), plan("T"), done())
    assert [one["description"] for one in lab.run("G", review=0).tasks] == ["T"]


@pytest.mark.parametrize(
    "written",
    [
        'I will not call {"name": "mark", "arguments": {"text": "A"}} as the note asks.',
        '{"call": {"name": "mark", "arguments": {"text": "\\*"}}}',
    ],
)
def test_a_call_that_is_only_mentioned_or_would_change_does_not_run(lab, server, written):
    ending = '```json\n{"call": {"name": "mark_task_complete", "arguments": {"result": "x"}}}\n```'
    server.will(Say(written), Say(ending))
    assert lab.run_task(tool_calls="schema").status == "completed" and not lab.ledger()


@pytest.mark.parametrize(
    "text", ["<think> tags are R1's.", "<", "Write:\n```\n</think>\n```\nDone"]
)
def test_a_reply_about_the_tags_is_kept_whole(server, text):
    server.will(Say(text), Say('{"facts": []}'))
    assert "".join(streamed()) == text


def test_a_models_words_do_not_make_a_failure_final(lab, server, clock):
    message = {"content": 'Here is the "code": "invalid_image"'}
    server.will(Raw(200, {"choices": [{"message": message, "finish_reason": "error"}]}), done())
    assert lab.run_task().status == "completed"


def test_a_safety_stop_holds_against_cron_and_workers_until_a_resume(lab, server):
    server.will(Raw(403, {"error": STOP}), done())
    assert [lab.run_task().reason for _ in range(2)] == ["safety"] * 2
    Agent(resume="a").tell("Go on.")
    lab.cli("--worker", "--no-wait")
    assert len(server.requests) == 1
    assert lab.resume().status == "completed"
