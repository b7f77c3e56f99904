"""The journal's events as the entries of each task's transcript."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, islice
from typing import Any, NamedTuple

from agent.errors import no_such_task
from agent.state import events as ev
from agent.state.model import Request
from agent.state.notices import describe
from agent.store.history import events_in_order
from agent.store.layout import Home
from agent.store.recovery import Loaded


class TranscriptEntry(NamedTuple):
    task_id: str | None  # None while planning
    at: datetime
    role: str  # user, assistant, tool, or runner for what Stayer itself did
    content: str
    calls: tuple[dict[str, Any], ...] = ()
    step: str | None = None  # the id of the call whose result it is


def transcript(home: Home, loaded: Loaded, task_id: str) -> Iterator[TranscriptEntry]:
    """Read a task's entries from every attempt and cycle, even after --redo has removed it."""
    entries = _entries(events_in_order(home.journal, loaded.end), task_id)
    first = list(islice(entries, 1))
    if not first and task_id not in loaded.state.tasks:
        raise no_such_task(home.id, task_id)
    return chain(first, entries)


def _entries(events: Iterable[ev.Event], task_id: str) -> Iterator[TranscriptEntry]:
    transcriber = Transcriber()
    for event in events:
        if isinstance(event, ev.Redone) and task_id in (*event.reset, *event.dropped):
            fate = "Reset" if task_id in event.reset else "Removed"
            text = f"{fate} by {event.author}. {event.reason}".strip()
            yield TranscriptEntry(task_id, event.at, "runner", text)
        elif (entry := transcriber.entry(event)) and entry.task_id == task_id:
            yield entry


class Transcriber:
    """Turns events into entries. An answer or a closed job goes to the task that began it."""

    def __init__(self) -> None:
        self._askers: dict[int, Request] = {}
        self._starters: dict[str, str] = {}  # by job name

    def entry(self, event: ev.Event) -> TranscriptEntry | None:
        match event:
            case ev.Prompted() | ev.Compacted() | ev.NotesDelivered():
                return TranscriptEntry(event.task_id, event.at, "user", event.text)
            case ev.Replied(message=message):
                calls = tuple(c.model_dump(include={"name", "arguments"}) for c in message.calls)
                return TranscriptEntry(
                    message.task_id, event.at, "assistant", message.content, calls
                )
            case ev.CallFinished():
                text = "\n".join((event.content, *(f"[image {name}]" for name in event.images)))
                return TranscriptEntry(event.task_id, event.at, "tool", text, step=event.call_id)
            case ev.Looked():
                return TranscriptEntry(None, event.at, "tool", event.content)
            case ev.BackgroundStarted(job=job):
                self._starters[job.name] = event.task_id
                return _by_the_runner(event.task_id, event)
            case ev.BackgroundClosed(names=names):
                starters = [self._starters.pop(name) for name in names if name in self._starters]
                return _by_the_runner(starters[0], event) if starters else None
            case ev.TaskEdited(task=task):
                return _by_the_runner(task.id, event)
            case ev.ApprovalAsked(request=request):
                self._askers[request.number] = request
                return TranscriptEntry(request.task_id, event.at, "runner", request.question)
            case ev.Answered() if event.number in self._askers:
                request = self._askers.pop(event.number)
                answer = f"{'Approved' if event.approved else 'Denied'}. {event.reason}".strip()
                if request.kind == "question" and event.approved:
                    answer = event.reason or "Yes."
                return TranscriptEntry(request.task_id, event.at, "user", answer)
            case ev.TaskEvent() | ev.TaskSkipped() | ev.Masked():
                return _by_the_runner(event.task_id, event)
        return None


def _by_the_runner(task_id: str | None, event: ev.Event) -> TranscriptEntry | None:
    """Describe an event. A transcript also has routine events, and the output of each check."""
    match event:
        case ev.TaskStarted():
            text = "Started."
        case ev.TaskFinished(status=status, result=result):
            text = f"{status.capitalize()}: {result}"
        case ev.Notified(text=message):
            text = f"Message for the user: {message}"
        case ev.Checked(passed=passed, output=output):
            text = f"The check {'passed' if passed else 'failed'}. {output}".strip()
        case ev.CutOff(what=what, repeating=False) | ev.CallAbandoned(name=what, began=True):
            text = f"{what} was cut off."
        case _:
            text = "\n".join(remark.text for remark in describe(event))
    return TranscriptEntry(task_id, event.at, "runner", text) if text else None
