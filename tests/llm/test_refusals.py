"""Each provider's own refusals, in the words of its source, docs or bug reports."""

import json

import pytest
from scripted import Raw, Say, azure_filter, call, done, error, openrouter_filter, plan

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
    lab.run_task(api=api, max_steps=2)
    server.refuses = lambda seen: '"stale"' in seen.text and OTHER_ORGANISATION
    server.will(Say(reasoning="fresh") + call("mark", text="B"), done())
    assert lab.resume(max_steps=3).reason == "budget" and "stored reasoning" in lab.said()
    server.requests.clear()
    assert lab.resume(max_steps=4).status == "completed"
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
    assert lab.run_task(max_steps=5).reason == "budget"
    assert lab.cli("--tell", "a", "Be quick.").code == 0
    assert lab.resume(max_steps=6).status == "completed"
    assert "Be quick." in server.requests[-1].last and "Warning" in server.requests[-1].text
    assert sum(bool(mistral(seen)) for seen in server.requests) == 2  # once in each run
    assert not any(b"I have the result" in data for data in lab.stored().values())


@pytest.mark.parametrize(
    "refusal", [OTHER_ORGANISATION, error(400, "Unexpected role 'user' after role 'tool'")]
)
def test_a_refusal_that_its_remedy_does_not_end_pauses(lab, server, refusal):
    server.will(Say(reasoning="stale") + call("list_files"))
    server.rule = refusal
    assert (lab.run_task().reason, len(server.requests)) == ("model", 3)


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
