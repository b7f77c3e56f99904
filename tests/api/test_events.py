"""`events(after=)`, and the async forms of the methods."""

import asyncio
import inspect
import threading
from contextlib import suppress

import internals
import pytest
from lab import HELD, until

from agent import Agent, Conversation, Event, Memory, UsageError, events
from agent.testing import ScriptedModel


def stream(**options):
    return Agent(resume="a").events(**options)


def test_any_seq_continues_without_a_gap_over_segments_and_runs(lab, monkeypatch):
    monkeypatch.setattr(internals.journal, "SEGMENT_BYTES", 5000)
    lab.plan({"id": "s", "run": "echo {item}", "foreach": list(range(8))})
    lab.run(id="a", plan="plan.json", max_jobs=4)
    observed = lab.events.copy()
    lab.resume(max_jobs=9)
    every = list(stream())
    assert every == [one for one in (*observed, *lab.events) if not isinstance(one, events.Notice)]
    assert [one.seq for one in every] == sorted({one.seq for one in every}) and every[0].seq > 0
    assert len(list(lab.dir.glob("a/journal/*.gz"))) > 1 and 'Z","seq"' not in lab.journal()
    for place, event in enumerate(every, 1):
        assert list(stream(after=event.seq)) == every[place:]
    assert isinstance(every[-1], events.Stopped) and isinstance(every[0], Event)
    assert every[-1].model_dump()["seq"] == every[-1].seq


@pytest.mark.slow
def test_from_another_process_over_a_kill(lab):
    lab.plan({"run": HELD})
    running = lab.start("--id", "a", "--plan", "plan.json")
    until(lab.ledger)
    reader, patient = stream(), stream(wait=True)
    seen = [next(reader), next(patient)][:1]
    running.signal(9).finish()
    seen += reader
    assert "stopped" not in [one.type for one in seen]
    running = lab.start("--resume", "a")
    lab.release()
    rest = list(patient)
    assert running.finish().code == 0 and rest[-1].stop.status == "completed"
    assert seen + list(stream(after=seen[-1].seq)) == [seen[0], *rest]


def test_live_from_the_start_and_a_reader_that_stops_reading_holds_nothing_up(lab):
    async def main():
        agent = Agent(plan="plan.json", id="a")
        run, idle, reader, seen = (
            asyncio.create_task(agent.arun()),
            agent.events(),
            agent.events(),
            [],
        )
        await anext(idle)
        with pytest.raises(UsageError, match="async for"):
            list(agent.events())
        with suppress(StopAsyncIteration):
            while True:
                with suppress(TimeoutError):  # as a server does, to send a heartbeat
                    seen.append(await asyncio.wait_for(anext(reader), 0.0005))
                if "job_started" in [one.type for one in seen[-1:]]:
                    lab.release()
        return await run, seen, [one async for one in idle]

    lab.plan({"run": HELD})
    outcome, seen, late = asyncio.run(main())
    assert outcome.exit_code == 0 and seen == list(stream()) and late == seen[1:]


def test_a_run_in_a_thread(lab):
    agent = Agent("G", mock_delay=0)
    (thread := threading.Thread(target=agent.run)).start()
    assert list(agent.events())[-1].stop.status == "completed"
    thread.join()


def test_another_users_agent_or_a_seq_from_elsewhere_is_refused(lab):
    lab.run("G", id="a", user="ann", mock_delay=0)
    with pytest.raises(UsageError, match="another user"):
        next(Agent(id="a", user="bob").events())
    with pytest.raises(UsageError, match="past the last"):
        next(stream(after=10**12))


def test_every_blocking_method_has_an_async_form():
    immediate = {
        "interrupt",
        "has_abandoned_calls",
        "serve_one_user",
        "events",
        "follow",
        "chat_stream",
    }
    for kind in (Agent, Memory, Conversation):
        public = {n: m for n, m in inspect.getmembers(kind, inspect.isroutine) if n[0] != "_"}
        awaitable = {name for name, one in public.items() if inspect.iscoroutinefunction(one)}
        assert {f"a{name}" for name in public.keys() - awaitable - immediate} <= awaitable


def test_the_async_forms_steer_a_run_on_the_same_loop(lab):
    async def main():
        async def note(event):
            loops.add(asyncio.get_running_loop())

        model = ScriptedModel([("run_command", {"command": HELD})])
        agent = Agent("G", id="a", model=model)
        [request] = (await agent.arun()).requests
        assert (request["tool"], request["arguments"]) == ("run_command", {"command": HELD})
        await agent.aapprove()
        run = asyncio.create_task(agent.arun())
        await asyncio.to_thread(until, lab.ledger)
        assert [one.status for one in await Agent.alist()] == ["running"]
        assert await Agent(resume="a").astop() and (await run).reason == "stopped"
        assert (await agent.atranscript("task-1")) and not (await Agent.ahealth())[0].faults
        await Agent(resume="a", on_event=note).adiff()
        assert loops == {asyncio.get_running_loop()}

    loops = set()
    lab.write(".venv/pyvenv.cfg", "")  # which the history leaves out, and says so
    asyncio.run(main())
