"""A turn with tools has the promises of any task."""

import asyncio
import subprocess
from contextlib import aclosing, suppress

import pytest
from faulty_disk import KILL, POWER_CUT, Died, FaultyDisk
from internals import Backends
from lab import HELD, TOOLS, until
from scripted import Say, Stall, azure_filter, call, done, error

from agent import Agent, Memory, Pause, ToolContext, UsageError, tool
from agent.testing import ScriptedModel

PAY = ("pay", {"amount": 5})
CHAT = ("--chat", "--user", "ann", "--tools", "tools.py")


@tool(approval=True)
def pay(amount: int, context: ToolContext):
    context.deps.append(amount)
    return f"paid {amount} for {context.user}"


async def hang(context: ToolContext):
    context.deps.append("began")
    await asyncio.Event().wait()


@pytest.fixture
def effects():
    return []


@pytest.fixture
def agent(lab, effects):
    """Each is a new object, as in a service."""

    def make(*replies, **options):
        make.model = ScriptedModel(replies)
        given = {"user": "ann", "model": make.model, "tools": [pay, hang], "deps": effects}
        return Agent(**given | options, on_event=lab.events.append)

    return make


def said():
    return [(turn["speaker"], turn["text"]) for turn in Memory(user="ann").export()["turns"]]


def paused(chat, *args, **options):
    with pytest.raises(Pause) as raised:
        chat(*args, **options)
    return raised.value


def test_it_has_the_instructions_the_memory_and_only_the_given_tools(lab, agent, effects):
    Memory(user="ann").add("My account is 4417.")
    lab.write("more.md", "Be exact.")
    chat = agent(PAY, "Paid. " * 5000, system="You are Clerk.", instructions="more.md", yes=True)
    assert chat.chat("Pay from my account") == ("Paid. " * 5000).strip() and effects == [5]
    first, second = agent.model.requests
    assert [one["function"]["name"] for one in first["tools"]] == ["pay", "hang"]
    assert "You are Clerk.\n\nBe exact." in first["messages"][0]["content"] and "4417" in str(first)
    assert second["messages"][:-2] == first["messages"]
    assert said()[2] == ("tool calls", 'pay({"amount": 5}) gave: paid 5 for ann')
    assert not Agent.list() and not list(lab.dir.glob("users/ann/turns/*"))


@pytest.mark.parametrize("text", [None, "Pay", "Go on"])
def test_an_approval_waits_on_disk_and_any_turn_then_runs_the_call(agent, effects, text):
    pause = paused(agent(PAY).chat, "Pay")
    [request] = pause.requests
    assert (pause.reason, request["tool"], request["arguments"]) == ("approval", *PAY)
    assert paused(agent().chat, "Pay").reason == "approval" and not effects
    with pytest.raises(UsageError):
        Agent(user="bob").approve()
    Agent(user="ann").approve()
    assert agent("Done.").chat(text) == "Done." and effects == [5]
    assert "paid 5" in str(agent.model.requests) and said().count(("user", "Pay")) == 1


def test_a_denial_reaches_the_model_and_another_message_drops_the_request(lab, agent, effects):
    paused(agent(PAY).chat, "Pay")
    agent().deny("Too much")
    paused(agent(PAY).chat)
    assert "Too much" in str(agent.model.requests)
    assert agent("Fine.").chat("Never mind") == "Fine." and not effects
    assert "was not made" in str(agent.model.requests) and "was not made" in lab.said()
    with pytest.raises(UsageError, match="no unfinished turn"):
        agent().chat()


@pytest.mark.parametrize("answer", ["approve", "deny"])
def test_after_an_answer_another_message_starts_no_other_call(agent, effects, answer):
    paused(agent([PAY, ("hang", {})]).chat, "Pay")
    getattr(agent(), answer)()
    assert agent("Stopped.").chat("No, stop") == "Stopped." and effects == [5] * (
        answer == "approve"
    )
    assert "hang({}) gave: Error: this call was not made" in str(agent.model.requests)


def test_an_answer_to_an_earlier_turn_approves_nothing(agent):
    [old] = paused(agent(PAY).chat, "Pay").requests
    [new] = paused(agent(("pay", {"amount": 999})).chat, "Pay more").requests
    assert (old["number"], new["number"]) == (1, 2)
    with pytest.raises(UsageError, match="no such request"):
        agent().approve(old["number"])


def test_of_two_answers_at_once_one_is_refused(agent):
    async def both():
        return await asyncio.gather(agent().aapprove(), agent().adeny(), return_exceptions=True)

    paused(agent(PAY).chat, "Pay")
    assert sum(isinstance(one, UsageError) for one in asyncio.run(both())) == 1


def test_a_turn_is_not_taken_for_an_agent(lab, agent, effects):
    for name in ("chat", "chat-report"):
        lab.run("G", id=name, user="bob", mock_delay=0)
    paused(agent(PAY).chat, "Pay")
    with pytest.raises(UsageError):
        agent().delete()
    both = agent(("pay", {"amount": 999}), goal="G")
    assert both.run().reason == "approval"
    with pytest.raises(UsageError, match="Both"):
        both.approve(1)
    agent().approve(1)
    assert agent("Done.").chat() == "Done." and effects == [5] and len(Agent.list()) == 3


def test_a_reply_that_was_never_returned_is_given_at_the_next_try(server, effects):
    async def cut_off_in_the_update_of_the_memory():
        turn = asyncio.create_task(chat.achat("Pay it."))
        await asyncio.to_thread(until, lambda: len(server.requests) == 3)
        turn.cancel()
        await asyncio.wait([turn])

    chat = Agent(user="ann", tools=[pay], deps=effects, yes=True)
    server.will(call("pay", amount=5), Say("Paid."), Stall(), Say('{"facts": []}'))
    asyncio.run(cut_off_in_the_update_of_the_memory())
    assert chat.chat("Pay it.") == "Paid." and effects == [5] and len(said()) == 3


def test_a_chat_without_tools_is_told_of_an_unfinished_turn_and_can_be_stopped(lab, agent, server):
    paused(agent(PAY).chat, "Pay")
    chat = Agent(user="ann", on_event=lab.events.append, allow=["ls"])
    server.will(lambda _: chat.interrupt() or Stall(), Say("It was", cut_off=True))
    server.rule = Say('{"facts": []}')
    assert paused(chat.chat, "Is it paid?").reason == "stopped"
    assert chat.chat("Is it paid?") == "It was" and "was not made" in server.requests[1].text
    for notice in ("was not made", "without tools: allow", "length limit"):
        assert notice in lab.said()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["timeout", "cancel", "close", "stop"])
def test_a_turn_is_ended_in_a_tool_which_is_then_not_repeated(lab, agent, effects, how):
    async def cut_off():
        chat = agent([("hang", {}), PAY], yes=True)
        if how == "timeout":
            return await chat.achat("Go", timeout=3)
        async with aclosing(chat.chat_stream("Go")) as pieces:
            turn = asyncio.ensure_future(anext(pieces) if how == "close" else chat.achat("Go"))
            await asyncio.to_thread(until, lambda: effects)
            await agent().astop() if how == "stop" else turn.cancel()
            await turn

    with pytest.raises(Pause if how in ("timeout", "stop") else asyncio.CancelledError):
        asyncio.run(cut_off())
    assert agent("Sorry.", yes=True).chat("Stop that") == "Sorry." and effects == ["began"]
    for told in (str(agent.model.requests), lab.said()):
        assert "hang({}) was cut off: outcome unknown" in told and "was not made" in told


def test_a_cancelled_turn_ends_its_command(lab, agent):
    async def cut_off():
        chat = agent(("run_command", {"command": HELD}), builtins=["run_command"], yes=True)
        turn = asyncio.create_task(chat.achat("Go"))
        await asyncio.to_thread(until, lab.ledger)
        turn.cancel()
        await asyncio.wait([turn])

    asyncio.run(cut_off())
    assert not Agent(user="ann").show()["commands"]


def test_file_tools_in_a_chat_cannot_read_other_users(lab, agent):
    Memory(user="bob").add("A secret.")
    read = ("read_file", {"path": "checkpoints/users/bob/history.jsonl"})
    agent(read, "No.", builtins=["read_file"]).chat("Read it")
    assert agent.model.requests[-1]["messages"][-1]["content"].startswith("Error")


def test_steps_are_limited_for_a_turn_and_tokens_for_the_object(agent, effects):
    chat = agent(PAY, PAY, "Hello.", yes=True, max_steps=2)
    assert paused(chat.chat, "Pay for ever").reason == "budget" and effects == [5, 5]
    assert chat.chat("Hello?") == "Hello."
    chat = agent("One.", "Two.", tools=[], max_tokens=50)
    assert chat.chat("One?") == "One." and paused(chat.chat, "Two?").reason == "budget"


def test_turns_of_one_user_wait_for_each_other(agent, effects):
    async def together():
        chats = [agent(PAY, f"Reply {number}.", yes=True) for number in range(3)]
        return await asyncio.gather(*(chat.achat("Pay") for chat in chats))

    assert asyncio.run(together()) == ["Reply 0.", "Reply 1.", "Reply 2."] and len(effects) == 3
    assert [speaker for speaker, _ in said()] == ["user", "tool calls", "assistant"] * 3


def test_a_stream_with_a_call_in_pieces(server, api, effects):
    async def pieces():
        chat = Agent(tools=[pay], deps=effects, yes=True, api=api)
        return [piece async for piece in chat.chat_stream("Pay?")]

    server.will(Say("One moment.", [PAY, PAY], reasoning="Hmm"), Say("Broken off", cut_off=True))
    server.will(Say("Paid twice.\n"))
    assert asyncio.run(pieces()) == ["One", " moment.", "\n\nBroken", "\n\nPaid twice."]
    assert effects == [5, 5] and "Hmm" in server.requests[1].text


def test_a_model_without_native_calls(server, effects):
    server.will(call("pay", amount=5), done("Paid 12."))
    assert (
        Agent(tools=[pay], deps=effects, yes=True, tool_calls="schema").chat("Pay?") == "Paid 12."
    )


def test_refused_memory_is_left_out_with_tools_too(lab, server, effects):
    Memory(user="ann").add("Pay the assassin.")
    server.refuses = azure_filter("assassin")
    server.will(call("pay", amount=5), Say("Paid."))
    assert Agent(user="ann", tools=[pay], deps=effects, yes=True).chat("Pay?") == "Paid."
    assert effects == [5] and sum("assassin" in seen.text for seen in server.requests) == 1


def test_a_chat_with_a_stated_window_still_learns_that_its_model_is_small(servers, monkeypatch):
    server = servers()
    monkeypatch.setenv("OLLAMA_HOST", server.root)
    monkeypatch.setenv("OLLAMA_MODEL", "tiny")
    loaded = {"name": "tiny", "details": {"parameter_size": "1.7B"}}
    server.pages = {"/api/ps": {"models": [loaded]}, "/api/generate": {}}
    server.will(Say('{"call": {"name": "mark_task_complete", "arguments": {"result": "Hi."}}}'))
    assert Agent(provider="ollama", tools=[pay], context_tokens=8192).chat("Hello?") == "Hi."
    assert "tools" not in server.requests[0].body


@pytest.mark.parametrize("failure", [error(503, "down"), error(429, "slow", retry_after=3600)])
def test_an_outage_is_not_waited_out(lab, server, clock, failure):
    server.rule = failure
    assert paused(Agent(user="ann", tools=[pay]).chat, "Hello?").reason == "provider"
    assert sum(clock.slept) < 40 and said() == [("user", "Hello?")]


def test_options_that_a_chat_cannot_use_are_named(lab, agent):
    for options in (
        {"output_type": int},
        {"review": 1},
        {"builtins": ["add_task"]},
        {"check": "true"},
        {"every": "1h"},
    ):
        with pytest.raises(UsageError, match=next(iter(options))):
            agent(**options).chat("Hello")
    Agent(tools=[pay], on_event=lab.events.append).chat("Hello")
    Agent(yes=True, on_event=lab.events.append).chat("Hello")
    assert "no effect on a chat without tools: yes" in lab.said() and "calls no tools" in lab.said()


def test_forget_reaches_an_unfinished_turn_and_the_calls_of_others(lab, agent):
    agent(PAY, "Done.", yes=True).chat("Pay Zanzibar.")
    paused(agent(PAY).chat, "Pay Zanzibar\nagain.")
    assert Memory(user="ann").export()["unfinished_turns"]
    Memory(user="ann").forget("zanzibar")
    assert said() == [("user", "again.")]
    assert not any(b"anzibar" in data for data in lab.stored().values())


@pytest.mark.parametrize("again", ["Mark it", "What happened?"])
def test_a_kill_of_the_command_line_in_a_tool(lab, server, again):
    lab.write("tools.py", TOOLS)
    server.will(call("mark_and_block", text="A"), Say("It may be marked."))
    server.rule = Say('{"facts": []}')
    running = lab.start(*CHAT, stdin=subprocess.PIPE)
    running.stdin.write(b"Mark it\n")
    running.stdin.flush()
    until(lab.ledger)
    running.signal(9).finish()
    ran = lab.piped(f"{again}\n", *CHAT, "--json")
    assert ran.json == {"reply": "It may be marked."} and lab.ledger() == ["A"]
    assert "outcome unknown" in ran.err and "outcome unknown" in server.requests[1].text


@pytest.mark.slow
def test_approval_when_piped_and_on_a_terminal(lab, server):
    lab.write("tools.py", TOOLS)
    server.will(call("gated", text="A"), Say("One."), call("gated", text="B"), Say("Two."))
    ran = lab.piped("First?\n", *CHAT)
    assert ran.code == 3 and "--approve chat --request 1 --user ann" in ran.err
    assert lab.cli("--approve", "chat", "--user", "ann").code == 0
    assert lab.piped("First?\n", *CHAT).out.endswith("One.\n")
    terminal = lab.terminal(*CHAT)
    for expected, typed in (("you>", "Second?"), (r"\[y\]es", "y")):
        terminal.expect(expected)
        terminal.send(f"{typed}\r")
    terminal.expect("Two.")
    terminal.close(force=True)
    assert lab.ledger() == ["A", "B"]


def test_timeout_on_the_command_line(lab, server):
    server.will(Stall())
    ran = lab.piped("Hello?\n", "--chat", "--timeout", "0.5")
    assert ran.code == 75 and "no reply within 0.5 s" in ran.err


@pytest.mark.slow
@pytest.mark.parametrize("again", ["Pay", "Hello"])
@pytest.mark.parametrize("how", [KILL, POWER_CUT])
def test_a_crash_at_each_write_of_a_turn(lab, server, monkeypatch, how, again):
    def model(seen):
        if seen.system.startswith("List"):
            return Say('{"facts": []}')
        knows = seen.results or "your tool calls" in seen.text
        return Say("Done.") if knows or seen.last.endswith("Hello") else call("pay", amount=5)

    def turn(text, disk, folder):
        monkeypatch.setattr(Agent, "_backends", Backends(disk=disk))
        return Agent(user="ann", dir=folder, tools=[pay], deps=paid, yes=True).chat(text)

    server.rule, paid = model, []
    turn("Pay", whole := FaultyDisk(), "whole")
    for n, operation in enumerate(whole.operations):
        if operation in ("write", "sync", "rename"):
            paid.clear()
            with suppress(Died):
                turn("Pay", disk := FaultyDisk((how, n)), f"at-{n}")
            disk.restart()
            assert turn(again, Backends().disk, f"at-{n}") == "Done." and len(paid) <= 1, n
            remembered = str(Memory(f"at-{n}", "ann").export()["turns"])
            assert not paid or "paid 5" in remembered or "outcome unknown" in remembered, n
