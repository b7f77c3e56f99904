"""What needs a person's yes, and waiting for it. Requests and answers are stored state."""

import asyncio
from typing import Any

from agent.errors import Pause
from agent.run.session import Session
from agent.state import events as ev
from agent.state.model import AgentState, Request
from agent.state.queries import unanswered
from agent.tools.patterns import is_allowed, scope_of

MOST_CRASHES = 3


def asking(state: AgentState, **fields: Any) -> ev.ApprovalAsked:
    return ev.ApprovalAsked(request=Request(number=state.requests_made + 1, **fields))


def is_permitted(state: AgentState, scope: str) -> bool:
    return state.options.yes or scope in state.always_allowed


def command_request(state: AgentState, command: str) -> dict[str, str] | None:
    """The question and scope to ask with, unless the command is permitted already."""
    scope = scope_of(command)
    if is_permitted(state, scope) or is_allowed(command, state.options.allow):
        return None
    return {"question": f"Run this command?\n{command}", "scope": scope}


async def wait_for_answer(session: Session, request: Request) -> None:
    session.ledger.sync()
    unattended = Pause("question" if request.kind == "question" else "approval", request.question)
    if session.asker is None:
        raise unattended
    typed = asyncio.ensure_future(session.asker(request))
    try:
        while request in unanswered(session.state):  # or it may come from another terminal
            await session.attend(asyncio.wait([typed], timeout=0.2))
            session.read_mail()
            if typed.done():
                if (answer := typed.result()) is None:
                    raise unattended
                session.record(answer)
    finally:
        typed.cancel()
        await asyncio.wait([typed])  # so that its prompt is gone before anything more is drawn
