"""Memory search through the public class: recall on LoCoMo, and cost at 100,000 turns.

    python benchmarks/memory.py recall LOCOMO.json
    python benchmarks/memory.py semantic LOCOMO.json
    python benchmarks/memory.py scale LOCOMO.json

The file is a list of {turns: [{speaker, at, text}], questions: [{question, evidence}]}, where
evidence holds indexes into turns. LoCoMo's licence keeps it out of this project.
"""

import json
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import mean, median, quantiles

from rig import rig

from agent import Memory

SMALL, LARGE = 100, 100_000


def recall(conversations, semantic=False):
    every, seconds = [], []
    for number, conversation in enumerate(conversations, 1):
        turns, shares = conversation["turns"], []
        said = [(t["speaker"], datetime.fromisoformat(t["at"]), t["text"]) for t in turns]
        with tempfile.TemporaryDirectory() as folder:
            memory = Memory(folder, "reader", semantic=semantic)
            for speaker, at, text in said:
                memory.add(text, speaker=speaker, at=at)
            for asked in conversation["questions"]:
                began = time.perf_counter()
                hits = {(h.speaker, h.at, h.text) for h in memory.search(asked["question"], k=10)}
                seconds.append(time.perf_counter() - began)
                shares.append(mean(said[place] in hits for place in asked["evidence"]))
        print(f"conversation {number}: {mean(shares):.3f}")
        every += shares
    print(f"recall@10 over {len(every)} questions: {mean(every):.3f}")
    first, *later = seconds
    slow = quantiles(later, n=100)[98]
    print(
        f"a query: median {median(later):.3f} s, 99th percentile {slow:.3f} s; first {first:.1f} s"
    )


def timed(action, *args):
    began = time.perf_counter()
    action(*args)
    return (time.perf_counter() - began) * 1000


def endless(conversations):
    """The conversations over and over, a year later each time."""
    for years in count():
        for turn in (turn for one in conversations for turn in one["turns"]):
            at = datetime.fromisoformat(turn["at"]) + timedelta(days=365 * years)
            yield turn["text"], turn["speaker"], at


def until_the_prompt(lab):
    import pexpect
    from rig import MAIN

    command = [*MAIN[1:], "--chat", "--user", "large"]
    chat = pexpect.spawn(MAIN[0], command, cwd=lab.root, env=lab.env | {"TERM": "xterm"})
    chat.expect("you>")
    return chat


def scale(conversations):
    with rig() as lab:
        folder, turns = lab.root / "checkpoints", endless(conversations)
        large = Memory(folder, "large")
        for turn in islice(turns, LARGE):
            large.add(*turn)
        saves = []
        for number in range(10):  # in turns, so that both meet the same disk
            small = Memory(folder, f"small-{number}")
            for turn in islice(turns, SMALL):
                small.add(*turn)
            saves += [(timed(small.add, *t), timed(large.add, *t)) for t in islice(turns, SMALL)]
        for name, average in (("median", median), ("mean", mean)):
            few, many = map(average, zip(*saves, strict=True))
            print(f"save, {name}: {many:.2f} ms, {many / few:.2f} times that at {SMALL} turns")
        questions = [asked["question"] for one in conversations for asked in one["questions"]]
        searches = [timed(large.search, question) for question in questions]
        print(
            f"search: median {median(searches):.1f} ms, 99th percentile "
            f"{quantiles(searches, n=100)[98]:.1f} ms, worst {max(searches):.1f} ms"
        )
        chats = []
        starts = [timed(lambda: chats.append(until_the_prompt(lab))) for _ in range(5)]
        bare = timed(subprocess.run, [sys.executable, "-c", "pass"])
        print(f"start to prompt: median {median(starts):.0f} ms (Python alone: {bare:.0f} ms)")


if __name__ == "__main__":
    actions = {"recall": recall, "semantic": partial(recall, semantic=True), "scale": scale}
    actions[sys.argv[1]](json.loads(Path(sys.argv[2]).read_bytes()))
