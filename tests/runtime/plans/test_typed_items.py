"""An item reaches its command as it was typed, whatever YAML or JSON would make of it."""

import json

import pytest
from scripted import done

NUMBERS = "1.10 1.1 1e5 1E-3 -0 0.12345678901234567890 12345678901234567890 300".split()
TEXTS = "12e03456 12e-3456 007 0x1F 0o17 1_000 12:30 +1 .5 .inf no True 2026-01-02".split()


def members(lab, plan):
    outcome = lab.run(id="a", plan=lab.write("plan.yaml", plan), parallel=4)
    return {task["id"]: task["result"] for task in outcome.tasks if task["parent"]}


@pytest.mark.parametrize(("item", "field"), [("%s", "{item}"), ("{id: %s}", "{item.id}")])
def test_a_scalar_stays_as_typed(lab, item, field):
    items = ", ".join(item % one for one in NUMBERS + TEXTS)
    found = members(lab, f"- id: s\n  foreach: [{items}]\n  run: echo {field}")
    assert list(found.values()) == NUMBERS + TEXTS and "s:12e03456" in found
    assert ("s:1.10" in found) == (field == "{item}")
    assert lab.resume().exit_code == 0 and "changed" not in lab.said()


def test_in_json_a_number_is_still_a_number_unless_none_can_hold_it(lab):
    lab.write("batch.json", '[{"t": 0.50, "more": [1e-3, true], "hash": 12e03456}]')
    [result] = members(lab, "- foreach: batch.json\n  run: echo {item.t} {item}").values()
    assert result == '0.50 {"t": 0.50, "more": [1e-3, true], "hash": "12e03456"}'
    assert json.loads(result.partition(" ")[2])["t"] == 0.5


@pytest.mark.parametrize("item", ["null", "~"])
def test_an_item_that_yaml_takes_for_nothing_is_refused(lab, item):
    ran = lab.cli("--plan", lab.write("plan.yaml", f"- foreach: [a, {item}]\n  run: echo {{item}}"))
    assert ran.code == 2 and "item 2" in ran.err and "put it in quotes" in ran.err


def test_a_finished_item_does_not_run_again_for_a_number_that_is_equal(lab):
    """Format 1 stored every number in an object by its value."""
    lab.write("items.json", '[{"lr": 0.001}, {"id": 0.1}, {"lr": 5}]')
    plan = "- foreach: items.json\n  run: echo x >>ledger; test -e go || echo {item} | grep -v 5"
    assert lab.run(id="a", plan=lab.write("plan.yaml", plan)).exit_code == 1
    lab.write("items.json", '[{"lr": 1e-3}, {"id": 0.10}, {"lr": 5}]')
    lab.write("go", "")
    assert lab.resume().exit_code == 0 and len(lab.ledger()) == 4


def test_a_model_sees_an_items_numbers_as_typed(lab, server):
    server.will(done())
    members(lab, "- description: Train\n  foreach: [{lr: 1e-3}]")
    assert 'Its item: {"lr": 1e-3}' in server.requests[0].system
