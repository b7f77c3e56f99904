import pytest
from scripted import call, done


@pytest.fixture
def results(lab, server):
    """Run an agent that makes the calls, and give their results.

    A function stands for a call that depends on the last result; it is asked until it gives None.
    """

    def run(*calls, **options):
        waiting, got = list(calls), []

        def reply(seen):
            if len(server.requests) > 1:
                got.append(seen.results[-1])
            while waiting and callable(waiting[0]):
                if following := waiting[0](got[-1]):
                    return following
                waiting.pop(0)
            return waiting.pop(0) if waiting else done()

        server.rule = reply
        plan = lab.scratch / "plan.json"
        plan.write_text('{"goal": "G", "tasks": ["Do it"]}')
        outcome = lab.run(plan=plan, **{"dir": lab.scratch / "agents"} | options)
        assert outcome.status == "completed", outcome
        return got

    return run


@pytest.fixture
def read_on():
    """Makes the call that ends a result, as a model would copy it."""

    def following(result):
        for name in ("read_file", "list_files"):
            if (start := result.rfind(f"{name}(")) >= 0 and result.endswith(")]"):
                return call(name, **eval(result[start:-1], {name: dict}))

    return following
