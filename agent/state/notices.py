"""The events that a person should see, as text."""

from agent.state import events as ev
from agent.state.clean import one_line


def notice_in(event: ev.Event) -> str:
    """A warning or a remark, or the empty string."""
    match event:
        case ev.Notice(text=note) | ev.Repaired(note=note) | ev.QuirksLearnt(note=note):
            return note
        case ev.CheckScriptsChanged(first=changes):
            return "\n".join(f"Warning: {one.warning}" for one in changes)
    return ""


def worker_notice_in(event: ev.Event) -> str:
    """A worker shows no progress, so it also passes on repeats and the model's messages."""
    match event:
        case ev.Notified(text=text):
            return f"Message from the model: {text}"
        case ev.CutOff(what=what, repeating=True):
            return f"{what} was cut off; running it again."
        case ev.CallFinished(outcome="unknown", name=name):
            return f"{name} was cut off: outcome unknown."
        case ev.RunStarted(changes=changes):
            return one_line(" ".join(changes), 1000)
    return notice_in(event)
