"""For any events and any text, a checkpoint and the journal after it equal the whole journal."""

import asyncio
import inspect
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from internals import (
    AgentPaths,
    Clock,
    Connection,
    Definition,
    Disk,
    EventLog,
    Evidence,
    Frozen,
    Job,
    Lease,
    Options,
    Problems,
    Quirks,
    Redactor,
    Task,
    Tasks,
    Writer,
    for_new_agent,
    load,
    model,
)
from internals import events as ev
from pydantic import BaseModel

SECRET = 'made-up "secret"'
NOW = datetime(2027, 1, 4, tzinfo=UTC)

# All of Unicode, lone surrogates included, and what the journal's own format is made of.
texts = st.text(st.characters(exclude_categories=()), max_size=20) | st.sampled_from(
    [SECRET, "\n", "\r", "\0", "\u2028", ',"sum":"00000000"}\n', "\ud83d", "😀"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
task_ids, small = st.sampled_from(["t1", "t2"]), st.integers(1, 3)


def some(strategy):
    return st.lists(strategy, max_size=2).map(tuple)


def anything(kind):
    """An instance that has passed no check, as if a model or a tool had made it."""
    if kind is model.AgentState:
        return st.builds(newborn, texts)
    if issubclass(kind, BaseModel):
        make = kind.model_construct
        required = {name: field.is_required() for name, field in kind.model_fields.items()}
    else:
        make, parameters = kind, inspect.signature(kind).parameters
        required = {name: one.default is one.empty for name, one in parameters.items()}
    hints = get_type_hints(kind)
    fields = {
        name: of_field(kind, name, hints[name])
        for name in required
        if name not in ("type", "at") and (required[name] or name in BY_NAME)
    }
    return st.fixed_dictionaries(fields).map(lambda given: make(**given))


def of_field(kind, name, hint):
    special = BY_NAME.get((kind, name), BY_NAME.get(name))
    return of_type(hint) if special is None else special


def of_type(hint):
    if isinstance(hint, type) and issubclass(hint, BaseModel | Frozen):
        return anything(hint)
    if getattr(hint, "__origin__", None) is tuple:
        return some(of_type(get_args(hint)[0]))
    return texts if hint is str else small if hint is int else st.from_type(hint)


BY_NAME = {
    "task_id": task_ids,
    "task_ids": some(task_ids),
    (Definition, "id"): task_ids,
    "source": st.just("plan"),
    (ev.FindingStored, "source"): st.none() | st.deferred(lambda: anything(Evidence)),
    (model.Finding, "source"): st.none(),
    (ev.TaskEdited, "changed"): some(st.sampled_from(["description", "run"])),
    "by": st.none() | task_ids,
    (ev.TaskEdited, "by"): task_ids,
    (ev.Redone, "reset"): st.lists(task_ids, min_size=1, unique=True).map(tuple),
    "answer": texts,
    "warnings": some(texts),
    (ev.PlanRead, "source"): st.deferred(lambda: anything(model.PlanSource)),
    (ev.PlanRead, "tasks"): st.just(
        tuple(Definition(id=name, description="d", source="plan") for name in ("t1", "t2"))
    ),
    (Job, "name"): st.just("1-job"),
    "items": st.dictionaries(st.sampled_from(["t1:a", "t1:b"]), values),
    "dropped": st.just(()),
    (ev.Compacted, "dropped"): small,
    "causes": st.dictionaries(task_ids, texts),
    "withdrawn": st.dictionaries(texts, st.none(), max_size=2),
    "head": st.just("00000001-0123abcd.pack"),
    "value": values,
    "arguments": st.dictionaries(texts, values, max_size=2),
    "calls": some(st.deferred(lambda: anything(model.Call))),
    "call_id": texts,
    "mail_id": texts,
    "seconds": st.floats(0, 1e9),
    "connection": st.none() | st.builds(Connection, provider=st.just("mock"), model=st.text()),
    "quirks": st.builds(Quirks, answered=st.booleans()),
    "until": st.floats(0, 1e9),
    "wake_at": st.just(NOW),
    "next_at": st.just(NOW),
}


def newborn(goal):
    state = model.AgentState(
        identity=model.Identity(id="a", user="u", created_at=NOW, nonce="n"),
        updated_at=NOW,
        goals=("g",),
        tasks=Tasks(Task(Definition(id=n, description=n, source="plan")) for n in ("t1", "t2")),
        findings={},
        options=Options(workspace="."),
        transcript=(),
    )
    return replace(state, goals=(goal,))


events = st.one_of([anything(kind) for kind in get_args(get_args(ev.Journaled)[0])])


class QuickDisk(Disk):
    def sync(self, descriptor):
        pass

    def sync_folder(self, folder):
        pass


@pytest.mark.slow
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(
        st.tuples(events, st.sampled_from(["hold", "sync", "checkpoint", "restart"])),
        min_size=5,
        max_size=30,
    )
)
def test_checkpoint_plus_tail_equals_full_replay(steps):
    def open_log(loaded):
        writer = Writer(home, QuickDisk(), Lease(home, 30), loaded)
        return EventLog(loaded.state, writer, Clock(), Redactor({SECRET: "A_KEY"}))

    async def record_all():
        log = open_log(for_new_agent(home, newborn("g")))
        log.record(ev.StateSnapshot(state=log.state))
        await log.checkpoint()
        for event, then in steps:
            log.record(event)
            if then != "hold":
                await (log.checkpoint() if then == "checkpoint" else log.sync())
            if then == "restart":
                log.writer.close()
                log = open_log(load(home))
        await log.sync()
        log.writer.close()
        return log.state

    with tempfile.TemporaryDirectory() as folder:
        home = AgentPaths(Path(folder), "a")
        state, from_checkpoint = asyncio.run(record_all()), load(home)
        assert from_checkpoint.problems == Problems()
        for path in home.dir.glob("*.json"):
            assert b"made-up" not in path.read_bytes()
            path.unlink()
        assert from_checkpoint.state == load(home).state == state
        assert list(from_checkpoint.state.findings) == list(state.findings)
