"""`Agent` inside a service: on its loop, with its context variables and its async callbacks."""

import asyncio
import sys
from contextvars import ContextVar

import internals
import pytest
from lab import until
from scripted import Say, Stall, call, done

from agent import Agent, UsageError

TENANT = ContextVar("tenant", default=None)


@pytest.fixture(params=["run", "arun"])
def run(request):
    return lambda agent: agent.run() if request.param == "run" else asyncio.run(agent.arun())


@pytest.fixture
def make(lab):
    plan = lab.plan({"id": "t", "description": "Do it"})
    return lambda **options: Agent(**{"id": "a", "plan": plan} | options)


@pytest.mark.parametrize("is_async", [False, True])
def test_tools_and_observers_see_the_callers_context(server, make, run, is_async):
    def plain():
        seen = TENANT.get()
        TENANT.set("leaked")  # the thread is used again
        return seen

    async def awaited():
        return plain()

    def observe(_):
        observed.add(TENANT.get())

    async def observe_later(event):
        observe(event)

    for tenant in ("ada", "bob"):
        TENANT.set(tenant)
        observed = set()
        server.will(call("plain"), call("awaited"), call("plain"), done())
        observer = observe_later if is_async else observe
        run(make(id=tenant, tools=[plain, awaited], on_event=observer))
        assert (server.requests[-1].results, observed) == ([tenant] * 3, {tenant})


def test_a_chats_notices_reach_an_async_observer_in_the_callers_context(server):
    async def observe(event):
        await asyncio.sleep(0.05)
        seen.append((TENANT.get(), event.text))
        sys.exit(1)

    seen, server.rule = [], Say("Hello")
    TENANT.set("ada")
    assert Agent(on_event=observe).chat("My name is Ada.") == "Hello"
    assert seen and all(tenant == "ada" and "no usable" in text for tenant, text in seen)


def test_an_async_tool_runs_on_the_callers_loop_and_leaves_it_as_it_was(server, make):
    async def service():
        loop, made = asyncio.get_running_loop(), []

        def factory(loop, work, **options):
            made.append(asyncio.Task(work, loop=loop, **options))
            return made[-1]

        async def where():
            return asyncio.get_running_loop() is loop and asyncio.current_task() in made

        loop.set_task_factory(factory)
        await make(tools=[where]).arun()
        assert loop.get_task_factory() is factory

    server.will(call("where"), done())
    asyncio.run(service())
    assert server.requests[1].results == ["true"]


def test_an_async_observer_gets_every_event_in_order(server, make, run):
    async def observe(event):
        seen.append(event.type)
        await asyncio.sleep(0.02 * (len(seen) % 3))
        seen.append(event.type)

    seen, expected = [], []
    server.will(*[call("get_progress"), done()] * 2)
    run(make(id="b", on_event=lambda event: expected.extend([event.type] * 2)))
    run(make(on_event=observe))
    assert seen == expected and seen[-1] == "stopped"


def test_an_async_observer_hears_of_a_cancellation(server, make):
    async def observe(event):
        await asyncio.sleep(0.01)
        seen.append(event)

    async def service():
        running = asyncio.create_task(make(on_event=observe).arun())
        await asyncio.to_thread(until, lambda: server.requests)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert seen[-1].stop.reason == "cancelled"

    seen, server.rule = [], Stall()
    asyncio.run(service())


def test_an_interrupt_ends_the_wait_for_an_observer_that_hangs(lab, server, make, run):
    async def observe(event):
        if event.type == "stopped":
            await asyncio.to_thread(until, lambda: not (lab.dir / "a/lease").exists())
            while True:
                agent.interrupt()
                await asyncio.sleep(0.05)

    server.will(done())
    agent = make(on_event=observe)
    assert run(agent).status == "completed"
    assert "observer_interrupted" in (lab.dir / "a/log.jsonl").read_text()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error", [ValueError, SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError]
)
def test_an_observer_may_raise_anything(lab, server, make, run, error, is_async):
    def observe(event):
        seen.append(event.type)
        raise error

    async def observe_later(event):
        observe(event)

    seen = []
    server.will(done())
    assert run(make(on_event=observe_later if is_async else observe)).status == "completed"
    assert seen[-1] == "stopped"
    assert (lab.dir / "a/log.jsonl").read_text().count("observer_failed") == len(seen)


@pytest.mark.parametrize("caller", ["observer", "tool"])
def test_a_second_object_stops_the_run_from_its_loop(server, make, run, monkeypatch, caller):
    monkeypatch.setattr(internals.steering, "STOP_SECONDS", 10_000)  # blocking would hang

    def observe(event):
        if caller == "observer" and event.type == "call_started":
            answers.append(Agent(resume="a").stop())

    async def work():
        if caller == "tool":
            answers.append(Agent(resume="a").stop())
        await asyncio.Event().wait()

    answers = []
    server.will(call("work"))
    assert (run(make(tools=[work], on_event=observe)).reason, answers) == ("stopped", [False])


def test_on_a_shared_loop_only_the_named_agent_stops_and_a_thread_can_wait(server, make):
    async def service():
        a, b = (asyncio.create_task(make(id=name).arun()) for name in "ab")
        await asyncio.to_thread(until, lambda: len(server.requests) == 2)
        with pytest.raises(UsageError, match="would block"):
            next(Agent(resume="a").follow())
        assert Agent(resume="a").stop() is False
        assert (await a).reason == "stopped" and not b.done()
        assert await asyncio.to_thread(Agent(resume="b").stop) is True
        assert (await b).reason == "stopped"

    server.rule = Stall()
    asyncio.run(service())


@pytest.mark.parametrize("how", ["stop", "cancel"])
def test_an_observer_that_hangs_does_not_keep_a_stopped_run(server, make, monkeypatch, how):
    monkeypatch.setattr(internals.callbacks, "GRACE_SECONDS", 0.1)

    async def service():
        agent = make(on_event=lambda _: asyncio.Event().wait())
        running = asyncio.create_task(agent.arun())
        await asyncio.to_thread(until, lambda: server.requests)
        agent.stop() if how == "stop" else running.cancel()
        assert (await asyncio.wait([running], timeout=60))[0]

    server.rule = Stall()
    asyncio.run(service())
