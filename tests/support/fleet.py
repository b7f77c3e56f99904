"""Many agents on one scripted server. Each has one task, whose id is its own."""

import json

from lab import TOOLS, until
from scripted import done

from agent import Agent


class Fleet:
    def __init__(self, lab, server):
        self.lab, self.server, self.scripts = lab, server, {}
        server.rule = self._reply
        lab.write("tools.py", TOOLS)

    def _reply(self, seen):
        script, step = self.scripts[seen.task], len(seen.results)
        if callable(script):
            return script(seen)
        return script[step] if step < len(script) else done(f"{seen.task} is done")

    def plan(self, name, script):
        """`script` is the replies before the last, or a function of the request."""
        self.scripts[name] = script
        plan = {"goal": f"The goal of {name}", "tasks": [{"id": name, "description": "Do it"}]}
        return self.lab.write(f"plans/{name}.json", json.dumps(plan))

    def agent(self, name, script=(), **options):
        options = {"tools": ["tools.py"], "history": False} | options
        return Agent(id=name, plan=self.plan(name, script), **options)

    def submit(self, name, script=(), **options):
        return self.agent(name, script, **options).submit()

    def listed(self, **where):
        return {one.id: one for one in Agent.list(**where)}

    def states(self, **where):
        return {name: (one.status, one.reason) for name, one in self.listed(**where).items()}

    def until(self, name, reason, **where):
        until(lambda: (one := self.listed(**where).get(name)) and one.reason == reason, 90)

    def worker(self, *flags, **options):
        process = self.lab.start("--worker", *flags, **options)
        until(lambda: "Running the agents" in process.err or process.poll() is not None)
        return process

    def work(self, *flags):
        """One worker, until nothing is ready."""
        return self.lab.cli("--worker", "--no-wait", *flags)
