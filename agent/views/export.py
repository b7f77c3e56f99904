"""All that is stored of an agent, as JSON data."""

from typing import Any

from agent.store.history import events_in_order
from agent.store.layout import Home
from agent.store.recovery import Loaded


def exported(home: Home, loaded: Loaded | None) -> dict[str, Any]:
    """Dump an agent. `files` names what is left out: commands' output, images, file history."""
    texts = [path for path in home.folder.glob("outputs/*") if path.suffix in (".txt", ".json")]
    events = events_in_order(home.journal, loaded.end) if loaded else ()
    others = {path for path in home.folder.rglob("*") if path.is_file()} - set(texts)
    return {
        "id": home.id,
        "state": loaded and loaded.state.model_dump(mode="json"),
        "events": [event.model_dump(mode="json") for event in events],
        "outputs": {path.name: path.read_text(errors="replace") for path in sorted(texts)},
        "files": [
            str(path) for path in sorted(others) if not (loaded and path.parent == home.journal)
        ],
    }
