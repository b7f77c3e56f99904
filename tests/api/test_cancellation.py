"""Cancel work at each step: once, as asyncio does, or again at every await, as anyio does."""

import asyncio
from contextlib import aclosing, suppress

import anyio
import internals
import pytest
from internals import AgentPaths, OpenTurn, holder_of, threads
from lab import TOOLS
from scripted import Say, call

from agent import Agent, Worker
from agent.testing import ScriptedModel

HOWS = ["asyncio", "anyio", "timeout"]
STRIDES = [pytest.param(1, marks=pytest.mark.slow), 10]


@pytest.fixture
def cancelled_at(monkeypatch):
    """Run work, and cancel it at the nth start or end of a job in a thread.

    Returns the work's results, and whether it got as far as that.
    """
    run_in, hooks = threads._run_in, []

    def counted(pool, work):
        future = run_in(pool, work)
        for hook in hooks:
            hook()
            future.add_done_callback(hook)
        return future

    async def cancelled_at(nth, how, work):
        results, left = [], nth

        async def caller():
            nonlocal cancel
            if how == "anyio":
                with anyio.CancelScope() as scope:
                    cancel = scope.cancel
                    results.append(await work())
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(None) as timeout:
                        if how == "timeout":
                            cancel = lambda: timeout.reschedule(0)  # noqa: E731
                        results.append(await work())
            hooks.clear()
            if how != "asyncio":
                await asyncio.sleep(0.001)  # the cancellation must not come back

        def count(*_):
            nonlocal left
            if hooks and (left := left - 1) == 0:
                cancel()

        hooks[:] = [count]
        cancel = (task := asyncio.create_task(caller())).cancel
        await asyncio.wait([task])
        hooks.clear()
        assert (how == "asyncio" and task.cancelled()) or task.result() is None
        return results, left <= 0

    monkeypatch.setattr(threads, "_run_in", counted)
    return cancelled_at


def sweep(attempt, stride):
    async def all_of_them():
        nth = 1
        while await attempt(nth):
            nth += stride
        assert nth > 10

    asyncio.run(all_of_them())


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("method", ["arun", "asubmit"])
def test_a_cancelled_run_frees_its_lease(lab, cancelled_at, method, stride):
    async def attempt(nth):
        def agent():
            model = ScriptedModel([("mark_task_complete", {"result": "r"})])
            return Agent("G", id=f"a{nth}", model=model, history=False)

        _, was_cancelled = await cancelled_at(nth, HOWS[nth % 3], getattr(agent(), method))
        assert not holder_of(AgentPaths(lab.dir, f"a{nth}"))
        assert "crashed" not in [one.status for one in Agent.list()]
        assert (await agent().arun()).status == "completed"
        return was_cancelled

    sweep(attempt, stride)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["achat", "stream", "reply"])
def test_a_cancelled_turn_never_pays_twice(lab, server, cancelled_at, form):
    def reply(seen):
        if not seen.body.get("tools"):
            return Say('{"facts": []}')
        return Say("Paid.") if seen.results else call("pay")

    async def attempt(nth):
        async def pay():
            paid.append(1)

        async def stream():
            async with aclosing(agent.chat_stream("Pay.")) as pieces:
                return "".join([piece async for piece in pieces])

        paid, agent = [], Agent(user=f"u{nth}", tools=[pay])
        async with agent.conversation() as chat:
            forms = {"achat": lambda: agent.achat("Pay."), "reply": lambda: chat.reply("Pay.")}
            replies, was_cancelled = await cancelled_at(nth, HOWS[nth % 3], forms.get(form, stream))
        assert (replies or [await agent.achat("Pay.")]) == ["Paid."] and len(paid) <= 1
        assert not list(lab.dir.glob(f"users/u{nth}/turns/*"))
        return was_cancelled

    server.rule = reply
    sweep(attempt, 4)


@pytest.mark.parametrize("how", HOWS)
def test_a_cancellation_as_a_turn_ends_loses_neither_the_reply_nor_itself(lab, monkeypatch, how):
    async def caller():
        loop, discard = asyncio.get_running_loop(), OpenTurn.discard
        with suppress(TimeoutError), anyio.CancelScope() as scope:
            async with asyncio.timeout(None) as timeout:
                ways = {"anyio": scope.cancel, "timeout": lambda: timeout.reschedule(0)}
                cancel = ways.get(how, asyncio.current_task().cancel)

                def cancel_and_discard(turn):
                    if turn.paths.dir.exists():
                        loop.call_soon_threadsafe(cancel)
                    discard(turn)

                monkeypatch.setattr(OpenTurn, "discard", cancel_and_discard)
                replies.append(await agent.achat("Hello"))
                await asyncio.Event().wait()

    replies, agent = [], Agent(model=ScriptedModel(["Hi."]), tools=lab.write("tools.py", TOOLS))
    with suppress(asyncio.CancelledError):
        asyncio.run(caller())
    assert replies == ["Hi."]


def test_a_stream_that_is_left_unread_keeps_its_reply_and_blocks_nothing(monkeypatch):
    async def pay():
        paid.append(1)

    async def main():
        agent = Agent(model=ScriptedModel([("pay", {}), "Paid."]), tools=[pay])
        async with aclosing(agent.chat_stream("Pay.")) as pieces:
            await anext(pieces)
            assert await agent.achat("Pay.") == "Paid." and paid == [1]

    paid = []
    monkeypatch.setattr(internals.api_agent, "READER_SECONDS", 0)
    asyncio.run(main())


def test_an_anyio_scope_drains_a_worker_without_cutting_its_tools_off(lab):
    async def slow():
        scope.cancel()
        await asyncio.sleep(0.3)
        return "finished"

    async def main():
        nonlocal scope
        with anyio.CancelScope() as scope:
            await Worker(model=model, tools=[slow]).arun()

    scope, model = None, ScriptedModel([("slow", {})])
    Agent("G", id="a", model=model, tools=[slow]).submit()
    asyncio.run(main())
    assert lab.state()["transcript"][-1]["content"] == "finished"
    assert Agent.list()[0].reason == "queued" and not holder_of(AgentPaths(lab.dir, "a"))
