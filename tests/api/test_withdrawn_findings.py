"""A finding goes with the work that it came from, and does not come back."""

import json
from datetime import timedelta

import pytest
from scripted import call, done

from agent import Agent

SWEEP = {"id": "s", "foreach": "items.json", "description": "Study {item}"}


def item(name, kelvin=300):
    return {"name": name, "kelvin": kelvin}


@pytest.fixture(autouse=True)
def model(server):
    def rule(seen):
        if "Its item: " not in seen.system:
            return done()
        name, kelvin = json.loads(seen.system.partition("Its item: ")[2]).values()
        own = call("remember_finding", key=f"{name}{kelvin}", value=kelvin)
        return own + call("remember_finding", key="last", value=name) + done()

    server.rule = rule


def findings(lab):
    return {key: one["value"] for key, one in lab.state()["findings"].items()}


@pytest.mark.parametrize("inline", [False, True])
def test_redo_stale_withdraws_the_findings_of_items_that_changed_or_left(lab, inline):
    def list_items(*items):
        lab.write("items.json", json.dumps(items))
        return lab.plan(SWEEP | ({"foreach": items} if inline else {}))

    lab.run(id="a", plan=list_items(item("Pd"), item("Ni"), item("Pt")))
    list_items(item("Pd"), item("Pt", 400))
    redone = Agent(resume="a").redo("@stale")
    assert set(redone.withdrawn) == {"Ni300", "Pt300", "last"} and redone.dropped == ("s:Ni",)
    assert findings(lab) == {"Pd300": 300, "last": "Pd"}
    assert lab.resume().findings == {"Pd300": 300, "Pt400": 400, "last": "Pt"}
    list_items(item("Pd"), item("Pt", 400), item("Ni"))
    Agent(resume="a").redo("@stale")
    assert lab.resume().findings["Ni300"] == 300


def test_a_changed_item_loses_its_finding_when_the_sweep_is_listed_again(lab):
    lab.run(id="a", plan=lab.plan(SWEEP | {"foreach": [item("Ni"), item("Pt")]}))
    lab.plan(SWEEP | {"foreach": [item("Pt", 400)]})
    resumed = lab.cli("--resume")
    assert "Withdrew the findings of changed items: Pt300, last" in resumed.err
    assert findings(lab) == {"Ni300": 300, "Pt400": 400, "last": "Pt"}
    Agent(resume="a").redo("s:Pt")
    assert findings(lab) == {"Ni300": 300}


def test_a_finding_that_an_earlier_cycle_withdrew_stays_withdrawn(lab, server, clock):
    def cycle(value):
        server.will(call("remember_finding", key="k", value=value) + done() if value else done())
        lab.run(id="a", plan=lab.plan({"id": "t", "description": "Look"}), every="1d", no_wait=True)

    cycle("first")
    clock.time += timedelta(days=1)
    cycle("wrong")
    Agent(resume="a").redo("t")
    cycle(None)
    clock.time += timedelta(days=1)
    cycle("third")
    Agent(resume="a").redo("t")
    assert findings(lab) == {"k": "first"}
