"""A turn that may call tools is an agent of one task, kept in the user's folder until it ends.

Then its calls and its reply go into the memory, and its journal is deleted, so that `forget`
has one place to reach.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from agent import threads
from agent.errors import Pause, UsageError
from agent.fs import Disk
from agent.jobs.runner import cancel_all
from agent.lock import EMPTY_SECONDS, Lock
from agent.memory.forgetting import Forgetting
from agent.memory.history import ASSISTANT, MOST_CHARACTERS, TOOLS, Turn
from agent.memory.names import TURNS_FOLDER
from agent.memory.store import UserStore
from agent.state import events as ev
from agent.state.attempt import Idle, InJob, InTool
from agent.state.clean import as_text, one_line, shorten
from agent.state.model import ENDING_TOOLS, AgentState
from agent.state.queries import is_finished, last_result, live_jobs, open_calls
from agent.store.catalog import load_if_readable, readable_state
from agent.store.history import events_in_order
from agent.store.layout import Home
from agent.store.recovery import Loaded, load

LOCK_SECONDS = 10
UNKNOWN = "was cut off: outcome unknown. Find out what it did before it is repeated"
NOT_MADE = "was not made"
DAMAGED = "The record of this turn is damaged, so tools may have run: outcome unknown"


@dataclass(frozen=True)
class TurnRecord:
    """What a turn has done, with a line for each call."""

    at: datetime
    unfinished: Sequence[str] = ()
    finished: Sequence[str] = ()
    reply: str = ""
    requests_made: int = 0

    def turns(self) -> list[Turn]:
        texts = {TOOLS: "\n".join((*self.unfinished, *self.finished)), ASSISTANT: self.reply}
        said = (
            (speaker, shorten(text, MOST_CHARACTERS)) for speaker, text in texts.items() if text
        )
        return [Turn(at=self.at, speaker=speaker, text=text) for speaker, text in said]

    def report(self, announce: Callable[[str], None]) -> None:
        for line in self.unfinished:
            announce(f"In the unfinished turn: {line}.")


@dataclass(frozen=True)
class OpenTurn:
    """Every method blocks. Those that change the turn need its `lock`."""

    home: Home
    store: UserStore
    disk: Disk

    @staticmethod
    def all_of(store: UserStore, disk: Disk) -> list["OpenTurn"]:
        folders = sorted((store.folder / TURNS_FOLDER).glob("*"))
        names = dict.fromkeys(path.name.partition(".")[0] for path in folders)
        return [OpenTurn(Home(store.folder / TURNS_FOLDER / n, n), store, disk) for n in names if n]

    def lock(self) -> Lock:
        self.disk.make_folder(self.home.dir.parent)
        return Lock(self.home.dir.with_suffix(".lock"), LOCK_SECONDS)

    def held(self) -> AbstractContextManager[None]:
        """Take its lock for the block, or raise Pause if the turn is running."""
        busy = Pause("held", f"A turn of {self.store.user}'s chat is running. Try again.")
        return self.lock().held(2 * EMPTY_SECONDS, busy)

    def mentions(self, forgetting: Forgetting) -> bool:
        """Return whether the turn has the text, or cannot be loaded and so may have it."""
        if not (loaded := load_if_readable(self.home)):
            return True
        events = events_in_order(self.home.journal, loaded.end)
        return any(forgetting.is_in(event.model_dump_json().encode()) for event in events)

    def state(self) -> AgentState | None:
        return readable_state(self.home)

    def record(self, now: datetime) -> TurnRecord:
        try:
            loaded = load(self.home)
        except UsageError:
            return TurnRecord(now.astimezone(), [DAMAGED])
        if not loaded:
            return TurnRecord(now.astimezone())
        state, calls = loaded.state, _calls(self.home, loaded)
        at = state.updated_at.astimezone()
        return TurnRecord(at, *calls, reply_of(state), state.requests_made)

    def save(self, now: datetime) -> TurnRecord:
        """Save the turn in the memory, with the state's own time, so that it is added once."""
        record = self.record(now)
        for turn in record.turns():
            self.store.add_reply(turn)
        self.store.amend(
            lambda n: replace(n, requests_made=max(n.requests_made, record.requests_made))
        )
        return record

    def cancel_commands(self) -> None:
        if (state := self.state()) and (jobs := live_jobs(state)):
            threads.start_loop(partial(cancel_all, self.home.folder, jobs)).result()

    def end(self, now: datetime) -> TurnRecord:
        """End the turn where it stands, and keep in the memory what it has done."""
        self.cancel_commands()
        record = self.save(now)
        self.discard()
        return record

    def discard(self) -> None:
        """Delete the turn by way of a rename, so that a crash leaves all of the turn or none."""
        ended = self.home.dir.with_suffix(".ended")
        shutil.rmtree(ended, ignore_errors=True)
        if self.home.dir.exists():
            self.disk.move(self.home.dir, ended)
            shutil.rmtree(ended)


def reply_of(state: AgentState | None) -> str:
    """Return the reply, or "". A model that calls tools by a schema may reply with a failure."""
    if state and (is_finished(state) or state.tasks.count("failed")):
        return last_result(state) or ""
    return ""


def _calls(home: Home, loaded: Loaded) -> tuple[list[str], list[str]]:
    made: dict[str, str] = {}
    finished = []
    for event in events_in_order(home.journal, loaded.end):
        if isinstance(event, ev.Replied):
            for call in (one for one in event.message.calls if one.name not in ENDING_TOOLS):
                made[call.id] = f"{call.name}({one_line(as_text(call.arguments), 500)})"
        elif isinstance(event, ev.CallFinished) and event.call_id in made:
            finished.append(f"{made[event.call_id]} gave: {one_line(event.content, 500)}")
    return list(_unfinished(loaded, made)), finished


def _unfinished(loaded: Loaded, made: dict[str, str]) -> Iterator[str]:
    if loaded.problems.unrecorded:
        yield DAMAGED
    for task in loaded.state.tasks.in_progress():
        has_begun = isinstance(task.phase, InTool | InJob) or task.phase == Idle(repeating=True)
        for place, call in enumerate(open_calls(loaded.state, task.id)):
            if call.id in made:
                yield f"{made[call.id]} {UNKNOWN if has_begun and not place else NOT_MADE}"
