"""Give one goal to mini-swe-agent 2.4, for judged_goals.py, and print how it ended.

It has its own prompts for a model with no tool calls, and the model that OLLAMA_MODEL names. Its
commands run in bubblewrap. Its answer is its last reply, with whatever it has submitted.
"""

import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it is downloaded
with redirect_stdout(sys.stderr):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_textbased_model import LitellmTextbasedModel


class Confined(LocalEnvironment):
    def execute(self, action, *args, **options):
        words = "bwrap --unshare-all --ro-bind / / --dev /dev --tmpfs /tmp --bind".split()
        words += [str(Path.cwd()), str(Path.cwd()), "bash", "-c", action["command"]]
        return super().execute({"command": shlex.join(words)}, *args, **options)


def run(goal, steps):
    config = get_config_from_spec("mini_textbased.yaml")
    server = f"http://{os.environ.get('OLLAMA_HOST', '127.0.0.1:11434')}/v1"
    config["model"]["model_kwargs"] |= {"api_base": server, "api_key": "none", "max_tokens": 2048}
    name = f"openai/{os.environ['OLLAMA_MODEL']}"
    model = LitellmTextbasedModel(model_name=name, cost_tracking="ignore_errors", **config["model"])
    environment = Confined(**config["environment"])
    agent = DefaultAgent(model, environment, **config["agent"] | {"step_limit": steps})
    ended = agent.run(goal)
    print(*(f"{one['role']}: {one['content']}" for one in agent.messages[2:]), sep="\n")
    replies = [one["content"] for one in agent.messages if one["role"] == "assistant"]
    answer = "\n".join([*replies[-1:], ended["submission"]])
    code = int(ended["exit_status"] != "Submitted")
    return {"exit_code": code, "reason": ended["exit_status"], "answer": answer}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        outcome = run(sys.argv[1], int(sys.argv[2]))
    print(json.dumps(outcome))
