"""An id is exact, and an abbreviation reaches only its user's agents."""

import pytest

from agent import Agent, UsageError

METHODS = {
    "show": (),
    "diff": (),
    "report": (),
    "undo": (),
    "redo": ("*",),
    "fork": (),
    "preview": (),
    "tell": ("More",),
    "stop": (),
    "delete": (),
    "run": (),
    "submit": (),
}


@pytest.fixture
def make(lab):
    return lambda id, **options: Agent(id=id, plan=lab.plan({"run": "true"}), **options).submit()


def test_no_method_takes_an_id_or_another_users_abbreviation_for_a_longer_id(lab, make):
    make("job-ab", user="ann")
    before = lab.stored()
    ways = [{"id": "job-a", "user": user} for user in ("ann", "bob", None)]
    ways += [{"resume": part, "user": user} for part in ("job-a", "ab") for user in ("bob", None)]
    ways += [{"resume": "job-ab", "user": "bob"}]
    for way in ways:
        for method, arguments in METHODS.items():
            with pytest.raises(UsageError):
                getattr(Agent(**way), method)(*arguments)
    assert lab.stored() == before
    assert Agent(resume="ab", user="ann").show()["id"] == Agent(resume="job-ab").show()["id"]


def test_another_users_agent_makes_no_abbreviation_ambiguous(make):
    make("job-a", user="ann")
    make("job-b", user="bob")
    assert Agent(resume="job", user="bob").run().id == "job-b"


@pytest.mark.slow
def test_in_a_mirror_too(lab, make):
    where = {"mirror": lab.scratch / "mirror"}
    make("job-ab", user="ann", dir=lab.scratch / "other", **where)
    with pytest.raises(UsageError, match="no agent 'job-a'"):
        Agent(resume="job-a", user="bob", **where).run()
    assert Agent(resume="job-a", user="ann", **where).run().id == "job-ab"


@pytest.mark.parametrize(
    ("gone", "left"),
    [("job-1", "job-12"), ("2", "job-12"), ("agent_20270102_160000", "agent_20270102_160000-2")],
)
def test_the_id_of_an_agent_that_is_gone_is_not_taken_for_another(make, gone, left):
    make(left)
    with pytest.raises(UsageError, match="There is no agent"):
        Agent(resume=gone).run()
