"""The text of a question that stands for several requests."""

from typing import Any

from agent.state.words import some_of


def as_one_question(requests: list[dict[str, Any]], text: str | None = None) -> str | None:
    """If all that wait are cut-off members of one sweep, one answer serves for them all.

    It starts with `text`, or else with the first request's question.
    """
    batches = {request["batch"] for request in requests}
    if len(requests) < 2 or len(batches) > 1 or None in batches:
        return None
    names = some_of((request["task_id"] for request in requests), 20)
    return (
        f"{text or requests[0]['question']}\n{len(requests):,} commands of {batches.pop()} were "
        f"cut off, and one answer serves for all: {names}"
    )
