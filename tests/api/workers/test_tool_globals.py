"""What a tools file and its neighbours keep belongs to one user."""

import asyncio
import gc
import json
import logging
import subprocess
import sys

import pytest
from internals import MOST_IDLE
from lab import ROOT, TOOLS, until
from scripted import call

from agent import Agent, UsageError, Worker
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


async def results_of(tools, *calls, user=None):
    model = ScriptedModel([*calls, ("mark_task_complete", {"result": "Done."})])
    await Agent("Shop", model=model, tools=tools, user=user, builtins=[], history=False).arun()
    return [one["content"] for one in model.requests[-1]["messages"] if one["role"] == "tool"]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_in_a_worker_they_stay_with_their_user(fleet, cart, concurrency):
    for name in ("ann", "bob"):
        fleet.submit(name, [call("add", item=name)] * 2, tools=[cart], user=name)
    assert Worker(concurrency=concurrency, no_wait=True).run() == 0
    last = {seen.task: seen.results for seen in fleet.server.requests}
    assert last == {name: [" ".join([name] * 4), " ".join([name] * 8)] for name in ("ann", "bob")}


@pytest.mark.slow
def test_a_service_keeps_the_copies_of_only_so_many_users(cart):
    def kept():
        gc.collect()
        tools = [one for one in gc.get_objects() if type(one) is type(kept)]
        copies = sum(one.__code__.co_filename == str(cart) for one in tools)
        return copies, len(sys.modules), len(sys.path), len(logging.Logger.manager.loggerDict)

    async def serve(first, count):
        for pair in ([f"u{n}", f"v{n}"] for n in range(first, first + count // 2)):
            runs = (results_of(cart, ("add", {"item": name}), user=name) for name in pair)
            assert await asyncio.gather(*runs) == [[" ".join([name] * 4)] for name in pair]

    asyncio.run(serve(0, 2 * MOST_IDLE))
    before = kept()
    asyncio.run(serve(100, MOST_IDLE))
    assert kept() == before and before[0] <= MOST_IDLE


PICKLES = """
import os, pickle, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from agent import tool
HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "{folder}"))
import weights

def load():
    return pickle.loads(b"cweights\\nModel\\n)R.")

@tool
def use(name: str, meet: int = 1):
    weights.SEEN.append(name)
    Path(name + ".here").touch()
    while len(list(Path().glob("*.here"))) < meet:
        time.sleep(0.01)
    Path(name + ".pkl").write_bytes(pickle.dumps(weights.Model()))
    models = [load(), ThreadPoolExecutor().submit(load).result()]
    return [[isinstance(model, weights.Model), *model.seen()] for model in models]
"""


def with_weights(lab, name, folder="."):
    source = f"SEEN = []\nclass Model:\n    def seen(self): return [{name!r}, *SEEN]"
    lab.write(f"{name}/{folder}/weights.py", source)
    return lab.write(f"{name}/own.py", PICKLES.format(folder=folder))


def results_by_task(fleet):
    return {seen.task: json.loads(seen.last) for seen in fleet.server.requests if seen.results}


@pytest.mark.parametrize("folder", [".", "lib"])
def test_each_user_unpickles_with_their_own_module(lab, fleet, folder):
    for name in ("ann", "bob"):
        tools = [with_weights(lab, name, folder)]
        fleet.submit(name, [call("use", name=name)], tools=tools, user=name)
    assert Worker(concurrency=1, no_wait=True).run() == 0
    assert results_by_task(fleet) == {name: [[True, name, name]] * 2 for name in ("ann", "bob")}
    script = f"import pickle; print(pickle.load(open('{lab.root}/bob.pkl', 'rb')).seen())"
    printed = subprocess.check_output([sys.executable, "-Sc", script], cwd=f"bob/{folder}")
    assert printed == b"['bob']\n"


def test_users_of_one_file_unpickle_with_their_own_copies_at_once(lab, fleet):
    tools = [with_weights(lab, "all", "../lib")]
    for name in ("ann", "bob"):
        fleet.submit(name, [call("use", name=name, meet=2)], tools=tools, user=name)
    assert Worker(no_wait=True).run() == 0
    assert results_by_task(fleet) == {name: [[True, "all", name]] * 2 for name in ("ann", "bob")}


@pytest.mark.parametrize("has_his_own", [True, False])
def test_a_name_that_another_users_run_has_is_refused_until_it_ends(lab, has_his_own):
    def run(name, **arguments):
        return results_of(f"{name}/own.py", ("use", {"name": name, **arguments}), user=name)

    async def both():
        ann = asyncio.create_task(run("ann", meet=2))
        await asyncio.to_thread(until, (lab.root / "ann.here").exists)
        try:
            with pytest.raises(UsageError, match=r"Another user's run .* named weights"):
                await run("bob")
        finally:
            lab.write("nobody.here", "")
            await ann

    with_weights(lab, "ann")
    with_weights(lab, "bob")
    if not has_his_own:
        (lab.root / "bob/weights.py").unlink()
    asyncio.run(both())
    with_weights(lab, "bob")
    assert json.loads(asyncio.run(run("bob"))[0]) == [[True, "bob", "bob"]] * 2


def test_a_run_from_the_command_line_pickles_as_a_script_does(lab, fleet):
    plan, tools = fleet.plan("a", [call("use", name="ann")]), with_weights(lab, "ann")
    lab.write("ann/own.py", tools.read_text() + "assert sys.modules['weights'] is weights")
    assert lab.cli("--plan", plan, "--tools", tools).code == 0
    assert results_by_task(fleet) == {"a": [[True, "ann", "ann"]] * 2}
    assert b"agent" not in (lab.root / "ann.pkl").read_bytes()


@pytest.mark.slow
def test_a_worker_sets_a_file_up_once_for_a_user_and_says_why_not_for_another(lab, fleet):
    source = "import multiprocessing; multiprocessing.set_start_method('spawn')\n" + TOOLS
    for name, user in (("a", "ann"), ("b", "ann"), ("c", "bob")):
        fleet.submit(name, [call("mark", text=name)], user=user)
    lab.write("tools.py", source)
    ran = lab.cli("--worker", "--no-wait", "--concurrency", "1", true_start=True)
    assert lab.ledger() == ["a", "b"] and "The file runs once for each user" in ran.err


def test_a_module_that_replaces_itself_is_not_shared(lab, fleet):
    tools = [with_weights(lab, "all")]
    swap = "\nimport sys, types\nsys.modules[__name__] = types.SimpleNamespace(**globals())"
    lab.write("all/weights.py", (lab.root / "all/weights.py").read_text() + swap)
    for name in ("ann", "bob"):
        fleet.submit(name, [call("use", name=name)], tools=tools, user=name)
    assert Worker(concurrency=1, no_wait=True).run() == 0
    assert results_by_task(fleet) == {name: [[True, "all", name]] * 2 for name in ("ann", "bob")}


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
        fleet.submit(name, [call("work")], tools=[lab.write("own/pool.py", source)], user=name)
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
            Agent("Shop", model=model, tools="own/cart.py", user=name).run()
        print(model.requests[-1]["messages"][-1]["content"])
    """
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    printed = subprocess.check_output([sys.executable, lab.write("own/app.py", program)], text=True)
    assert printed.split() == ["cy", "ann", "bob", "cy", "cy", "cy"]
