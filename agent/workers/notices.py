"""The events of an agent that a worker passes on: trouble, repeats, and the model's messages."""

from agent.state import events as ev
from agent.state.clean import one_line


def notice_of(event: ev.Event) -> str:
    match event:
        case ev.Notice(text=text) | ev.Repaired(note=text) | ev.QuirksLearnt(note=text):
            return text
        case ev.Notified(text=text):
            return f"Message from the model: {text}"
        case ev.CutOff(what=what, repeating=True):
            return f"{what} was cut off; running it again."
        case ev.CallFinished(outcome="unknown", name=name):
            return f"{name} was cut off: outcome unknown."
        case ev.RunStarted(changes=changes):
            return one_line(" ".join(changes), 1000)
    return ""
