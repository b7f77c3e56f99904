"""What a tools file and its neighbours keep belongs to one run."""

import asyncio
import gc
import logging
import subprocess
import sys

import pytest
from lab import ROOT
from scripted import call

from agent import Agent, Worker
from agent.testing import ScriptedModel

CART = """
import importlib.util, shop.till
from importlib import import_module
from agent import tool
OWN, basket = [], import_module("basket")
assert importlib.util.find_spec and basket is __import__("basket")

@tool
def add(item: str):
    from shop import shelf
    kept = (OWN, basket.ITEMS, shop.till.ITEMS, shelf.ITEMS)
    for items in kept:
        items.append(item)
    return " ".join(sum(kept, []))
"""


@pytest.fixture
def cart(lab):
    lab.write("own/basket.py", "import logging; logging.getLogger(__name__); ITEMS = []")
    lab.write("own/shop/__init__.py", "")
    lab.write("own/shop/till.py", "from .shelf import ITEMS as _; ITEMS = []")
    lab.write("own/shop/shelf.py", "import basket; ITEMS = []")
    return lab.write("own/cart.py", CART)


async def results_of(tools, *calls):
    model = ScriptedModel([*calls, ("mark_task_complete", {"result": "Done."})])
    await Agent("Shop", model=model, tools=tools, builtins=[], history=False).arun()
    return [one["content"] for one in model.requests[-1]["messages"] if one["role"] == "tool"]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_in_a_worker_they_last_for_one_run(fleet, cart, concurrency):
    for name in ("ann", "bob"):
        fleet.submit(name, [call("add", item=name)] * 2, tools=[cart], user=name)
    assert Worker(concurrency=concurrency, no_wait=True).run() == 0
    last = {seen.task: seen.results for seen in fleet.server.requests}
    assert last == {name: [" ".join([name] * 4), " ".join([name] * 8)] for name in ("ann", "bob")}


def test_a_service_keeps_nothing_of_an_ended_run(cart):
    def kept():
        gc.collect()
        tools = [one for one in gc.get_objects() if type(one) is type(kept)]
        copies = sum(one.__code__.co_filename == str(cart) for one in tools)
        return copies, len(sys.modules), len(sys.path), len(logging.Logger.manager.loggerDict)

    async def serve(*names):
        runs = (results_of(cart, ("add", {"item": name})) for name in names)
        assert await asyncio.gather(*runs) == [[" ".join([name] * 4)] for name in names]

    asyncio.run(serve("ann", "bob"))
    before = kept()
    asyncio.run(serve("cy", "di", "ed"))
    assert kept() == before


def test_two_folders_may_have_neighbours_of_one_name(lab, fleet):
    source = "from agent import tool\n@tool\ndef which():\n    import near\n    return near.NAME"
    for name in ("a", "b"):
        lab.write(f"{name}/near.py", f"NAME = {name!r}")
        fleet.submit(name, [call("which")], tools=[lab.write(f"{name}/own.py", source)])
    assert Worker(no_wait=True).run() == 0
    assert {seen.task: seen.results for seen in fleet.server.requests} == {"a": ["a"], "b": ["b"]}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_pools_and_old_pickles_work_with_a_runs_own_modules(lab, fleet, method):
    lab.write("own/sample.py", "class Sample:\n    mass = 1\ndef weigh(one):\n    return one")
    source = f"""
        import multiprocessing, pickle
        from sample import Sample, weigh
        from agent import tool

        @tool
        def work():
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                [back] = pool.map(weigh, [Sample()])
            return [isinstance(back, Sample), pickle.loads(b"csample\\nSample\\n.").mass]
    """
    for name in ("a", "b"):
        fleet.submit(name, [call("work")], tools=[lab.write("own/pool.py", source)])
    assert lab.cli("--worker", "--no-wait", true_start=True).code == 0
    assert [seen.results for seen in fleet.server.requests if seen.results] == [["[true, 1]"]] * 2


@pytest.mark.slow
def test_a_module_of_the_program_itself_stays_shared(lab, cart, monkeypatch):
    program = """
        import basket
        from agent import Agent
        from agent.testing import ScriptedModel

        for name in ("ann", "bob", "cy"):
            calls = [("add", {"item": name}), ("mark_task_complete", {"result": "r"})]
            model = ScriptedModel(calls)
            Agent("Shop", model=model, tools="own/cart.py").run()
        print(model.requests[-1]["messages"][-1]["content"])
    """
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    printed = subprocess.check_output([sys.executable, lab.write("own/app.py", program)], text=True)
    assert printed.split() == ["cy", "ann", "bob", "cy", "cy", "cy"]
