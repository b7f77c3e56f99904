"""`on_request`: the caller answers a request while the run goes on."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from agent.api.observer import logging_failure
from agent.state.events import Answered
from agent.state.model import Request
from agent.tools.containment import call_back


@dataclass(frozen=True)
class Answer:
    approved: bool
    reason: str = ""  # for the model. To a question, this is the answer
    always: bool = False  # with `approved`, also allow all that is in the request's scope


OnRequest = Callable[[dict[str, Any]], Answer | Awaitable[Answer | None] | None]


async def ask(
    on_request: OnRequest, warn: Callable[..., None], request: Request
) -> Answered | None:
    """Ask the callback. If it gives no answer or fails, return None: the request stays open."""
    with logging_failure("on_request_failed", warn):
        shown = request.shown | {"scope": request.scope}
        if (answer := await call_back(on_request, shown, may_block=True)) is not None:
            return Answered(
                number=request.number,
                question=request.question,
                subject=request.subject,
                approved=answer.approved,
                reason=answer.reason,
                always=answer.always and answer.approved,
            )
    return None
