"""Put events and requests into words, so that every display says the same."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from agent.common.text import as_text, counted, one_line, some_of
from agent.state import events as ev
from agent.state.attempt import handle_of
from agent.state.model import ENDING_TOOLS, LIMITED

ANSWER_TITLES = {  # by the reason of a stop. Any other has no answer to show
    "done": "Answer",
    "unverified": "Answer, unverified",
    **dict.fromkeys(LIMITED, "Where things stand"),
}


class Remark(NamedTuple):
    text: str
    style: str = ""  # on a terminal
    longest: int | None = 300  # None if it is never cut

    @property
    def brief(self) -> str:
        return one_line(self.text, self.longest) if self.longest else self.text


def describe(event: ev.Event, *, looking_on: bool = False) -> Iterator[Remark]:
    """Say what happened, without naming the task. Routine events are silent.

    A reader who is `looking_on` is also told what a run's own notices and prompts say.
    """
    match event:
        case ev.Replied(message=message):
            for call in message.calls:
                if call.name not in ENDING_TOOLS:  # the task's result is shown instead
                    yield Remark(call_line(call.name, call.arguments), "dim")
        case ev.CallFinished(outcome=outcome, content=content) if outcome != "ok":
            yield Remark(content, "yellow")
        case ev.CallFinished(name=name, images=images) if images:
            yield Remark(f"{name} returned {counted(len(images), 'image')}.", "dim")
        case ev.CutOff(what=what, repeating=True):
            yield Remark(f"{what} was cut off; running it again.", "yellow", None)
        case ev.CutOff(what=what) | ev.CallAbandoned(name=what, began=True) if looking_on:
            yield Remark(f"{what} was cut off.", "yellow", None)
        case ev.Answered(mail_id=sent) if sent or looking_on:
            answer = answer_in(event, to_a_question=bool(event.reason))
            yield Remark(f"{one_line(event.subject or event.question, 100)}: {answer}", "bold", 400)
        case ev.ApprovalAsked(request=request) if looking_on:
            yield Remark(f"Waiting for you: {request.question}", "yellow")
        case ev.JobStarted(job=job):
            yield Remark(f"$ {job.command}", "dim", 200)
        case ev.JobClaimed(native_id=native_id) if native_id:
            yield Remark(f"Submitted as job {native_id}.", "dim")
        case ev.BackgroundStarted(job=job):
            yield Remark(f"In the background as {handle_of(job)}.", "dim")
        case ev.BackgroundClosed(note=note) if note:
            yield Remark(note, "yellow", 600)
        case ev.Notified(text=text):
            yield Remark(f"Message for the user: {text}", "bold yellow", None)
        case ev.Checked(command=command, passed=True):
            yield Remark(f"The check `{one_line(command, 80)}` passed.", "dim")
        case ev.Checked(command=command, output=output):
            yield Remark(f"The check `{one_line(command, 80)}` failed: {output}", "yellow")
        case ev.Compacted(dropped=count):
            yield Remark(f"Compacted {count} messages to make room.", "dim")
        case ev.Masked(results=results, unseen=True):
            yield Remark(f"Cut {counted(len(results), 'new result')} to fit the window.", "dim")
        case ev.Masked(results=results) if results:
            yield Remark(f"Masked {counted(len(results), 'old result')} in the prompt.", "dim")
        case ev.TaskStarted(dropped=names) if names:
            yield Remark(f"Removed what the last attempt added: {some_of(names, 10)}", "yellow")
        case ev.TaskRetried(result=result):
            yield Remark(f"Failed, and will be retried: {result}", "yellow")
        case ev.Swept(items=items, withdrawn=keys):
            yield Remark(f"Listed {counted(len(items), 'item')}.", "dim")
            if keys:
                text = f"Withdrew the findings of changed items: {some_of(keys, 10)}"
                yield Remark(text, "yellow", None)
        case ev.TaskEdited() | ev.TaskSkipped() | ev.Redone() | ev.FindingForgotten():
            yield Remark(event.account, "yellow", 600)
        case ev.Planned(tasks=tasks):
            yield Remark(f"Planned {counted(len(tasks), 'task')}.")
        case ev.TasksReopened(task_ids=names, revised=False):
            yield Remark(f"Retrying what failed: {some_of(names, 10)}", "yellow", None)
        case ev.CycleEnded(fault=fault, doubts=doubts):
            colour = "red" if fault else "yellow" if doubts else "green"
            yield Remark(" ".join(("The cycle has ended.", *doubts, fault)).strip(), colour, None)
        case ev.Told(text=text):
            yield Remark(f"Told: {text}", "bold")
        case ev.Untold(text=text):
            yield Remark(f"Withdrawn: {text}", "bold")


def answer_in(event: ev.Answered, *, to_a_question: bool) -> str:
    if to_a_question and event.approved:
        return event.reason or "Yes."
    return f"{'Approved' if event.approved else 'Denied'}. {event.reason}".strip()


def notice_in(event: ev.Event) -> str:
    """Return the warning that is shown even where no progress is, or the empty string."""
    match event:
        case ev.Notice(text=note) | ev.Repaired(note=note) | ev.QuirksLearnt(note=note):
            return note
        case ev.CheckScriptsChanged(first=changes):
            return "\n".join(f"Warning: {one.warning}" for one in changes)
    return ""


def worker_notice_in(event: ev.Event) -> str:
    """Return what a worker, which shows no progress, says of an event, or the empty string."""
    if isinstance(event, ev.RunStarted):
        return one_line(" ".join(event.changes), 1000)
    if isinstance(event, ev.CallFinished) and event.outcome == "unknown":
        return f"{event.name} was cut off: outcome unknown."
    if isinstance(event, ev.Notified | ev.CutOff):
        return " ".join(remark.brief for remark in describe(event))
    return notice_in(event)


def with_calls(content: str, calls: Iterable[dict[str, Any]]) -> str:
    """Return the text of a transcript's entry, followed by each of its calls in full."""
    lines = (f"{call['name']}({as_text(call['arguments'])})" for call in calls)
    return "\n".join(filter(None, (content, *lines)))


def call_line(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({one_line(', '.join(map(as_text, arguments.values())), 90)})"


def as_one_question(requests: list[dict[str, Any]], text: str | None = None) -> str | None:
    """Return one question for several requests of one sweep, or None if they are not such.

    The question starts with `text`, or else with the first request's question.
    """
    batches = {request["batch"] for request in requests}
    if len(requests) < 2 or len(batches) > 1 or None in batches:
        return None
    names = some_of((request["task_id"] for request in requests), 20)
    fate = "were cut off" if requests[0]["kind"] == "rerun" else "wait"
    return (
        f"{text or requests[0]['question']}\n{len(requests):,} commands of {batches.pop()} "
        f"{fate}, and one answer serves for all: {names}"
    )


def is_among(number: int, given: int | Collection[int] | None) -> bool:
    """Return whether a request is one that `--request` names. Without that flag, any is."""
    return number in given if isinstance(given, Collection) else given in (None, number)
