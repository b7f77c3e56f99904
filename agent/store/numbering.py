"""An event's `seq` is its place in the journal. So it needs no storing, and can be looked up."""

from collections.abc import Iterable

from agent.state.events import Event

PER_RECORD = 1_000_000  # far more events than a record can have


def numbered(events: Iterable[Event], record: int) -> list[Event]:
    places = enumerate(events, record * PER_RECORD)
    return [event.model_copy(update={"seq": seq}) for seq, event in places]
