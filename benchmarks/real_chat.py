"""Chat across restarts, on whatever model the environment names. It prints what is said.

OLLAMA_MODEL=smollm2:1.7b python benchmarks/real_chat.py
"""

import subprocess
import tempfile
from datetime import datetime, timedelta

from rig import MAIN

from agent import Agent, Memory


def stayer(root, *args, said=""):
    ran = subprocess.run([*MAIN, *args], cwd=root, input=said, text=True, capture_output=True)
    print(
        f"$ {' '.join(args)}\n{said}\n{ran.stdout}{ran.stderr}exit {ran.returncode}\n", flush=True
    )


with tempfile.TemporaryDirectory() as root:
    told = "My name is Jordan. I'm working on Project Phoenix. The deadline is March 15th."
    asked = "What's my name?\nWhat project am I working on?\nWhen is the deadline?"
    stayer(root, "--chat", "--user", "one", said=told)
    stayer(root, "--chat", "--user", "one", said=asked)
    stayer(root, "--memory", "--user", "one")

    dir, last_week = f"{root}/checkpoints", datetime.now().astimezone() - timedelta(days=7)
    trip = Memory(dir, "two")
    trip.add("I'm planning a ten-day trip to Japan, starting in Tokyo.", at=last_week)
    trip.add("Good choice. Which season?", speaker="assistant", at=last_week)
    unfinished = {"provider": "mock", "max_steps": 1, "dir": dir, "workspace": root}
    Agent("Compare rail passes", id="rail", user="two", **unfinished).run()
    stayer(root, "--chat", "--user", "two", said="Continue where we left off.")
