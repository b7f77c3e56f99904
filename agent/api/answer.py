"""`on_request`: the caller answers a request while the run goes on."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from agent import threads
from agent.state.events import Answered
from agent.state.model import Request
from agent.tools.containment import contained, start_contained


@dataclass(frozen=True)
class Answer:
    approved: bool
    reason: str = ""  # for the model. To a question, this is the answer
    always: bool = False  # with `approved`, also allow all that is in the request's scope


OnRequest = Callable[[dict[str, Any]], Answer | Awaitable[Answer | None] | None]


async def ask(
    on_request: OnRequest, warn: Callable[..., None], request: Request
) -> Answered | None:
    """None if the callback gives no answer or fails, which leaves the request waiting."""
    call = contained()(partial(on_request, request.shown | {"scope": request.scope}))
    try:
        result = call() if inspect.iscoroutinefunction(on_request) else await threads.run(call)
        answer = await start_contained(result) if inspect.isawaitable(result) else result
        if answer is None:
            return None
        return Answered(
            number=request.number,
            question=request.question,
            subject=request.subject,
            approved=answer.approved,
            reason=answer.reason,
            always=answer.always and answer.approved,
        )
    except (Exception, asyncio.CancelledError):
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        warn("on_request_failed", exc_info=True)
        return None
