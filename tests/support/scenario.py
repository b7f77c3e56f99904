"""Short lives, which between them have every kind of event, and the promises that they keep.

The model and the person keep no place of their own: each acts on what it is shown, so a life can
be cut at any point. They cost the sweep a fraction of what one long life would.
"""

import asyncio
import json
import os
import re
import shutil
import subprocess
import time
from collections import Counter
from copy import copy, deepcopy
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

from faulty_disk import FULL, FULL_ONCE, Died
from internals import (
    ORIGIN,
    AgentPaths,
    Backends,
    Disk,
    ImagesRejectedError,
    Inbox,
    RawCall,
    Reply,
    Traits,
    Walk,
    decode,
    holder_of,
    load,
    replay,
)
from internals import events as ev
from lab import tree
from PIL import Image

from agent import Agent, Pause, ToolContext, UsageError, tool

SEND = ("add_task", {"description": "Send", "run": "echo J >> commands"})
SCRIPTS = {
    "Think": [
        [("mark", {"text": "A"}), ("fetch", {"text": "B"})],
        [("remember_finding", {"key": "k", "value": "v"}), ("save_checkpoint", {"reason": "r"})],
        [("run_command", {"command": "echo C >> commands"})],
        [("fetch", {"text": "D"})],
        [("halt", {})],
        [("fetch", {"text": "E"})],
        [("add_task", {"description": "Once", "run": "echo F >> commands"})],
        [("mark_task_complete", {"result": "thought"})],
    ],
    "Ask": [
        [("ask_user", {"question": "Which?"}), ("wait", {"seconds": 3600})],
        [("mark", {"text": "G"})],
        [("mark_task_complete", {"result": "asked"})],
    ],
    "Left": [[("note", {"text": "H"})], [("mark_task_complete", {"result": "left"})]],
    "Right": [[("note", {"text": "I"})], [("mark_task_complete", {"result": "right"})]],
    "Fail": [[SEND], [("mark_task_failed", {"reason": "not yet"})]],
    "Retry": [[SEND], [("mark_task_complete", {"result": "retried"})]],
    "Watch": [
        [("run_command", {"command": "echo L >> commands", "background": True})],
        [("check_command", {"wait": 60}), ("notify_user", {"message": "It has run"})],
        [("view_image", {"path": "dot.png"}), ("fetch", {"text": "M"})],
        [("fetch_url", {"url": "http://0x7f000001/"})],  # granted, and refused as this machine
        [("mark_task_complete", {"result": "watched"})],
    ],
    "Edit": [
        [("write_file", {"path": "new/file", "content": "new"})],
        [
            (
                "run_command",
                {"command": "rm -r old; ln -s new old; echo N >> data; chmod +x data; sleep 1 &"},
            )
        ],
        [("mark_task_complete", {"result": "edited"})],
    ],
    "Err": [
        [
            ("remember_finding", {"key": "k", "value": "wrong"}),
            ("add_task", {"description": "Run", "run": "exit 2"}),
            ("add_task", {"description": "Spare", "run": "echo P >> commands"}),
            ("add_task", {"description": "Doubt"}),
            ("mark_task_complete", {"result": "erred"}),
        ]
    ],
    "Repair": [
        [
            ("edit_task", {"task": "task-2", "run": "echo O >> commands"}),
            ("skip_task", {"task": "task-3", "reason": "spare"}),
            ("forget_finding", {"key": "k", "reason": "wrong"}),
            ("mark_task_complete", {"result": "repaired"}),
        ]
    ],
    "Misspell": [
        [
            ("add_task", {"description": "Run", "run": "cat word >> commands"}),
            ("mark_task_complete", {"result": "misspelt"}),
        ]
    ],
    "Correct": [
        [("write_file", {"path": "word", "content": "R"})],
        [("mark_task_complete", {"result": "corrected"})],
    ],
    "Lead": [
        [
            ("add_task", {"description": "Left", "wait": True}),
            ("add_task", {"description": "Send", "run": "echo T >> commands", "wait": True}),
        ],
        [("wait", {"seconds": 10**7})],
        [("mark_task_complete", {"result": "led"})],
    ],
    "Doubt": [[("redo_task", {"task": "task-2", "reason": "doubted"})]],
    "Review": [[("list_files", {})], [("mark_task_complete", {"result": "reviewed"})]],
    "Rest": [[("mark_task_complete", {"result": "rested"})]],
    "More": [[("mark_task_complete", {"result": "more"})]],
}


class Life:
    tasks, options, findings, results = (), (), (), ()
    marked, fetched, models_at_once, folder = 0, 0, 1, ""

    def __init__(self, root, disk, clock):
        self.root, self.disk, self.clock = root, disk, clock
        self.paths = AgentPaths(root / "checkpoints", "a")
        self.marks, self.fetches, self.asked, self.announced = [], [], [], []
        self.halted, self.cancelled, self.told, self.agent = False, False, [], None
        root.mkdir()
        (root / "plan.json").write_text(json.dumps({"goal": "First", "tasks": self.tasks}))

    async def ask(self, ask):
        said = " ".join(message.content for message in ask.messages)
        step = max(map(int, re.findall(r"step-(\d+)", said)), default=0)
        if ask.task == "More" and not self.cancelled:
            self.cancelled = True
            self.agent.interrupt()
            await asyncio.Event().wait()
        self.asked.append((ask.purpose, ask.task, step))
        if ask.purpose == "plan":
            return Reply('{"tasks": ["More"]}')
        if ask.purpose == "summary":
            return Reply(f"step-{step}")
        calls = [RawCall(name, json.dumps(given)) for name, given in SCRIPTS[ask.task][step]]
        return Reply(f"step-{step + 1}", calls)

    async def traits(self):
        return Traits(4300)

    async def close(self):
        pass

    def tools(self):
        def mark(text: str):
            assert self.disk.failing is None or self.disk.failing == FULL_ONCE
            self.marks.append(text)

        @tool(repeatable=True)
        def fetch(text: str, context: ToolContext):
            self.fetches.append((text, context.idempotency_key))
            return text * 5000

        @tool(repeatable=True)
        def halt():
            if not self.halted:
                self.halted = True
                (self.paths.folder / "inbox").mkdir(exist_ok=True)
                (self.paths.folder / "inbox" / "0.json").write_text("garbled")
                Inbox(self.paths, Disk()).send(ev.StopAsked(holder=holder_of(self.paths).token))
                time.sleep(5)

        async def note(text: str):
            self.marks.append(text)
            await asyncio.sleep(0.005)  # so that other tasks write while it is at work

        return [mark, fetch, halt, note]

    def live(self, between_turns=lambda life: None):
        Agent._backends = Backends(self.disk, self.clock, self)
        for _ in range(30):
            self.disk.restart()
            between_turns(self)
            self.clock.time += timedelta(days=2)
            try:
                if self.take_a_turn():
                    return self
            except Died:
                assert self.disk.failing
            except (UsageError, OSError) as error:
                assert self.disk.failing in (FULL, FULL_ONCE) and "No space left" in str(error)
        raise AssertionError("it never finishes")

    def copy(self):
        """All but its files. The disk's copy knows, as this one does, what is not yet synced."""
        twin = copy(self)
        vars(twin).update({k: list(v) for k, v in vars(self).items() if isinstance(v, list)})
        twin.disk = deepcopy(self.disk)
        return twin

    @property
    def has_a_command_running(self):
        return not all(
            (job / "exit.json").exists() or job.with_suffix(".done").exists()
            for job in self.paths.folder.glob("jobs/*/")
        )

    def take_a_turn(self):
        loaded = load(self.paths)
        failed = loaded and any(task.status == "failed" for task in loaded.state.tasks.values())
        is_held = failed or (loaded and loaded.state.stop and loaded.state.stop.reason == "stopped")
        start = {"resume": "a"} if is_held else {"id": "a", "plan": self.root / "plan.json"}
        where = {"dir": self.paths.dir, "workspace": self.root / self.folder}
        start |= {"review": 0, **dict(self.options)}
        agent = Agent(**start, **where, keep=1, tools=self.tools(), on_event=self.observe)
        self.agent = agent
        outcome = agent.run()
        assert outcome.exit_code in (0, 1, 3, 75, 130), outcome
        if self.disk.failing == FULL_ONCE and (history := self.history()):
            assert replay(history[0].state, history) == self.state
        if outcome.status == "paused" and outcome.exit_code == 75:
            assert outcome.reason == "disk" and str(self.root) in outcome.detail, outcome
        elif outcome.reason == "question":
            agent.tell("That one")
        elif outcome.reason in ("protected", "unverified"):
            self.options += (("accept_changes", True),)
        elif outcome.exit_code == 3:
            self.answer(agent, outcome)
        elif outcome.reason == "stopped":
            self.tell(agent, "Take care")
        return self.is_over(outcome) and not self.disk.failing

    def answer(self, agent, outcome):
        assert re.search(r"Run (this command|it again)\?", outcome.detail), outcome
        agent.approve()

    def observe(self, event):
        self.announced.append(event.model_copy(update={"seq": 0}))  # as the journal has it

    def is_over(self, outcome):
        return outcome.status == "completed"

    def lines(self, name):
        return (self.root / name).read_text().split()

    def tell(self, agent, text):
        agent.tell(text)
        self.told.append(text)

    @property
    def state(self):
        return load(self.paths).state

    def history(self):
        return [event for line in Walk(self.paths.journal, ORIGIN) for event in decode(line)]

    def assert_the_promises(self):
        state, history = self.state, self.history()
        assert [one.faults for one in Agent.health(self.paths.dir)] == [()]
        assert [(task.status, task.result) for task in state.tasks.values()] == [
            ("skipped" if result == "spare" else "completed", result) for result in self.results
        ]
        assert [(key, one.value) for key, one in state.findings.items()] == list(self.findings)

        # Nothing finished is lost.
        assert history and replay(history[0].state, history) == state
        stored = iter(history)
        assert all(e in stored for e in self.announced if not isinstance(e, ev.Notice))
        heard = Counter([*state.goals[1:], *state.directions])
        assert set(heard.values()) <= {1} and set(self.told) <= set(heard)
        assert len(self.asked) - len(set(self.asked)) <= self.disk.struck * self.models_at_once

        # Nothing is repeated silently, or left out silently.
        unknown = [e for e in history if isinstance(e, ev.CallFinished) and e.outcome == "unknown"]
        assert len(self.marks) == len(set(self.marks)) >= self.marked - len(unknown)
        reruns = [e for e in history if isinstance(e, ev.CutOff) and e.what == "fetch"]
        assert len(set(self.fetches)) == self.fetched >= len(self.fetches) - len(reruns)
        self.assert_its_effects()


class Snapshot:
    """A life between two turns, from which any number of lives can go on, one at a time."""

    def __init__(self, life, folder):
        self.life, self.time = life.copy(), life.clock.time
        self.files = shutil.copytree(life.root, folder, symlinks=True, dirs_exist_ok=True)

    def restore(self, faults):
        life = self.life.copy()
        life.disk.faults, life.clock.time = faults, self.time
        shutil.copytree(self.files, life.root, symlinks=True)
        return life


class Working(Life):
    """Tools, commands, approvals, compaction and a stop."""

    tasks = ({"id": "think", "description": "Think", "check": "true"},)
    findings, results = (("k", "v"),), ("thought", "")
    marked, fetched = 1, 3

    def assert_its_effects(self):
        assert self.lines("commands") == ["C", "F"]


class Recurring(Life):
    """A command that fails twice, so that it is retried and then resumed, in two cycles."""

    tasks = ({"run": "echo x >> tries; [ $(wc -l < tries) -ge 3 ]", "retries": 1},)
    options, results = (("every", "1d"), ("no_wait", True)), ("",)

    def take_a_turn(self):
        loaded = load(self.paths)
        cycle = loaded and loaded.state.cycle
        if cycle and cycle.number == 2:
            self.options = (("every", "off"),)
        elif cycle and not all(task.done for task in loaded.state.tasks.values()):
            self.clock.time = loaded.state.updated_at  # the person comes before the next cycle
        return super().take_a_turn()

    def assert_its_effects(self):
        assert self.lines("tries") == ["x"] * 4


class Talking(Life):
    """A question, a wait, a cancelled model call, and a goal that comes as the last task ends."""

    tasks = ("Ask", {"run": "true"})
    results, marked = ("asked", "", "more"), 1

    def observe(self, event):
        super().observe(event)
        if isinstance(event, ev.JobStarted):
            self.add_a_goal()

    def is_over(self, outcome):
        if outcome.status == "completed":
            self.add_a_goal()  # if a crash kept the start of the command from being announced
        return outcome.result == "more" and outcome.status == "completed"

    def add_a_goal(self):
        if not self.told:
            Inbox(self.paths, Disk()).send(ev.Told(text="Second"))
            self.told.append("Second")

    def assert_its_effects(self):
        assert self.state.goals == ("First", "Second") and len(self.state.directions) == 1


class Sweeping(Life):
    """Two commands and two model tasks in flight at once; then an input changes, and is redone."""

    tasks = (
        {
            "id": "s",
            "foreach": ["x", "y"],
            "run": "echo {item} >> commands",
            "inputs": ["{item}.in"],
        },
        {"description": "Left", "after": []},
        {"description": "Right", "after": []},
    )
    options, results = (("parallel", 4),), ("2 items: 2 completed.", "", "", "left", "right")
    marked = models_at_once = 2

    def take_a_turn(self):
        if self.paths.checkpoint.exists() and self.state.stop and self.state.stop.exit_code == 0:
            (self.root / "x.in").touch()
            Agent(resume="a", dir=self.paths.dir).redo("@stale")
        return super().take_a_turn()

    def is_over(self, outcome):
        return outcome.status == "completed" and outcome.tasks[1]["attempts"] == 2

    def assert_its_effects(self):
        assert sorted(self.lines("commands")) == ["x", "x", "y"]


class Retrying(Life):
    """A failed attempt's task is dropped, a `once` command is killed, and each crash is stopped."""

    killed_once = "echo K >> commands; [ -e killed ] || { touch killed; kill -9 $$; }"
    tasks = ({"description": "Fail", "retries": 1}, {"run": killed_once, "once": True})
    options, results = (("yes", True),), ("retried", "", "")

    async def ask(self, ask):
        is_retry = "An earlier attempt" in ask.messages[0].content
        return await super().ask(replace(ask, task="Retry") if is_retry else ask)

    def take_a_turn(self):
        loaded = load(self.paths)
        if loaded and loaded.state.stop is None and not self.has_a_command_running:
            assert Agent(resume="a", dir=self.paths.dir).stop() and self.state.stop
        return super().take_a_turn()

    def assert_its_effects(self):
        assert self.lines("commands") == ["J", "K", "K"]
        asked = [e.request for e in self.history() if isinstance(e, ev.ApprovalAsked)]
        assert [request.kind for request in asked] == ["rerun"]


class Watching(Life):
    """A planner that looks, a background command, a notification, and a refused image."""

    options, results, fetched = (("yes", True), ("plan", None), ("goal", "First")), ("watched",), 1

    def __init__(self, root, disk, clock):
        super().__init__(root, disk, clock)
        Image.new("RGB", (1, 1)).save(root / "dot.png")

    async def traits(self):
        return Traits(16_000)

    async def ask(self, ask):
        if ask.images:
            raise ImagesRejectedError("no images")
        if ask.purpose != "plan":
            return await super().ask(ask)
        if len(ask.messages) == 1:
            return Reply("", [RawCall("list_files", "{}")])
        return Reply('{"tasks": ["Watch"]}')

    def assert_its_effects(self):
        assert self.lines("commands") == ["L"] and not self.state.background
        assert [one.text for one in self.state.notifications] == ["It has run"]
        assert self.state.granted_hosts == ("0x7f000001",)
        results = (e for e in self.history() if isinstance(e, ev.CallFinished))
        [viewed] = (e.content for e in results if e.name == "view_image")
        stored = list(self.paths.folder.glob("outputs/*.png"))
        assert len(stored) == 1 or (viewed.startswith("Error") and "No space left" in viewed)


class Undoing(Life):
    """A task changes files in several ways, and is undone."""

    tasks, options, results = ("Edit",), (("yes", True),), ("rested",)

    def __init__(self, root, disk, clock):
        super().__init__(root, disk, clock)
        (root / "old").mkdir()
        for name in ("old/file", "data"):
            (root / name).write_text(name)
        self.before = tree(root)

    async def ask(self, ask):
        return await super().ask(replace(ask, task="Rest") if self.has_undone else ask)

    @property
    def has_undone(self):
        return any(isinstance(event, ev.UndoFinished) for event in self.history())

    def take_a_turn(self):
        stop = (loaded := load(self.paths)) and loaded.state.stop
        if stop and stop.reason in ("done", "undo") and not self.has_undone:
            undone = Agent(resume="a", dir=self.paths.dir).undo()
            assert not undone.left, undone
            return False
        return super().take_a_turn()

    def is_over(self, outcome):
        return outcome.result == "rested" and outcome.status == "completed"

    def assert_its_effects(self):
        assert tree(self.root) == self.before
        [saved] = self.paths.undone.iterdir()
        assert (saved / "data").read_text() == "dataN\n" and (saved / "old").is_symlink()


class Cheating(Life):
    """A command changes a check's script, and the check changes a protected file."""

    tasks = ({"run": "echo 'echo x > gold' > check.sh", "check": "sh check.sh"},)
    options, results = (("protect", "gold"),), ("",)

    def assert_its_effects(self):
        assert ("accept_changes", True) in self.options
        kinds = [type(event) for event in self.history()]
        assert ev.FilesAccepted in kinds[: kinds.index(ev.Checked)]


class Repairing(Life):
    """A repair revises the plan, a command is redone, a direction is taken back, and a review."""

    tasks, options = ("Err",), (("yes", True), ("review", 1))
    results = ("erred", "", "spare", "rested", "repaired", "reviewed")
    has_told = False

    async def ask(self, ask):
        is_redone = ask.task == "Doubt" and self.lines("commands") == ["O", "O"]
        return await super().ask(replace(ask, task="Rest" if is_redone else ask.task.split()[0]))

    def take_a_turn(self):
        loaded = load(self.paths)
        if loaded and loaded.state.requests and not self.has_told:
            self.has_told = True
            Agent(resume="a", dir=self.paths.dir).tell("Hurry")
        if loaded and (agent := Agent(resume="a", dir=self.paths.dir)).show()["directions"]:
            agent.untell("Hurry")
        return super().take_a_turn()

    def assert_its_effects(self):
        assert self.lines("commands") == ["O", "O"] and not self.state.directions
        asked = [e.request for e in self.history() if isinstance(e, ev.ApprovalAsked)]
        assert [request.kind for request in asked] == ["rerun"]


class Correcting(Life):
    """A repair only writes a file, and the failed command then runs again."""

    tasks, options = ("Misspell",), (("yes", True), ("review", 0), ("history", False))
    results = ("misspelt", "", "corrected")

    async def ask(self, ask):
        return await super().ask(replace(ask, task=ask.task if ask.task in SCRIPTS else "Correct"))

    def assert_its_effects(self):
        edits = [event for event in self.history() if isinstance(event, ev.TaskEdited)]
        assert self.lines("commands") == ["R"] and len(edits) == 1


class Guarding(Life):
    """An overwrite is approved, a command is denied at first, and stale work is accepted."""

    tasks = (
        "Correct",
        {"run": "cat word >> commands", "inputs": ["later"]},
        {"run": "echo S >> commands", "approval": True},
    )
    options, results = (("history_file_mb", 0.001),), ("corrected", "", "")
    has_denied = False

    def __init__(self, root, disk, clock):
        super().__init__(root, disk, clock)
        (root / "word").write_text("large" * 1000)

    def take_a_turn(self):
        with patch.dict(os.environ):
            del os.environ["STAYER_SANDBOX"]  # so that the plan's own commands are guarded
            return super().take_a_turn()

    def answer(self, agent, outcome):
        if "echo S" in outcome.detail and not self.has_denied:
            (self.root / "later").touch()
            agent.deny()
            self.has_denied = True
        else:
            assert "echo S" in outcome.detail or self.lines("word") == ["large" * 1000], outcome
            agent.approve()

    def assert_its_effects(self):
        assert self.lines("commands") == ["RS"]
        assert ("accept_changes", True) in self.options
        assert any(isinstance(e, ev.TaskFinished) and e.denied for e in self.history())


class Delegating(Life):
    """A task delegates twice in one reply, and then sleeps until the deadline stops it."""

    tasks, options, results, marked = ("Lead",), (("yes", True),), ("led", "left", ""), 1

    async def ask(self, ask):
        return Reply("Asleep.") if ask.purpose == "account" else await super().ask(ask)

    def take_a_turn(self):
        stops = [e.stop.reason for e in self.history() if isinstance(e, ev.Stopped)]
        self.options = (("yes", True), ("until", "off" if "deadline" in stops else "1d"))
        return super().take_a_turn()

    def answer(self, agent, outcome):
        assert (outcome.reason, outcome.answer) == ("deadline", "Asleep.")

    def assert_its_effects(self):
        finished = (e for e in self.history() if isinstance(e, ev.CallFinished))
        assert [e.content for e in finished if e.name == "add_task"] == [
            "left",
            "It printed nothing.",
        ]
        assert self.lines("commands") == ["T"]


class Queueing(Life):
    """It is queued, stopped while it waits for a worker, queued again, and run."""

    tasks, results = ({"run": "echo Q >> commands", "retries": 1},), ("",)

    def take_a_turn(self):
        stops = [e.stop.reason for e in self.history() if isinstance(e, ev.Stopped)]
        start = {"id": "a", "plan": self.root / "plan.json"}
        start = {"resume": "a"} if "stopped" in stops else start
        agent = Agent(**start, dir=self.paths.dir, workspace=self.root, keep=1)
        try:
            agent.submit()
            if "stopped" not in stops:
                agent.stop()
                return False
        except Pause as pause:
            assert pause.reason == "disk", pause
            return False
        return super().take_a_turn()

    def assert_its_effects(self):
        assert self.lines("commands") == ["Q"]


class Committing(Life):
    """Each of two commands gets a commit on the agent's branch."""

    tasks = ({"run": "echo A >> commands"}, {"run": "echo B >> commands"})
    options, results = (("worktree", True),), ("", "")
    folder = "checkout"

    def __init__(self, root, disk, clock):
        super().__init__(root, disk, clock)
        (root / self.folder).mkdir()
        self.git("init", "-q")
        self.git(
            "-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "--allow-empty", "-m."
        )

    def take_a_turn(self):
        with patch.dict(os.environ, XDG_DATA_HOME=str(self.root)):  # so that snapshots have it
            return super().take_a_turn()

    def git(self, *words):
        return subprocess.check_output(["git", *words], cwd=self.root / self.folder, text=True)

    def assert_its_effects(self):
        added = re.findall(
            r"^(echo .|\+\w)", self.git("log", "-p", "--format=%s", "..stayer/a"), re.M
        )
        assert added == ["echo B", "+B", "echo A", "+A"], added


LIVES = (
    Working,
    Recurring,
    Talking,
    Sweeping,
    Retrying,
    Watching,
    Undoing,
    Cheating,
    Repairing,
    Correcting,
    Queueing,
    Guarding,
    Delegating,
    Committing,
)
