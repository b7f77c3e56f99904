"""What a user's agents know of them. It is never journaled, so that --forget reaches it."""

from agent.errors import UsageError
from agent.memory.briefing import for_an_agent
from agent.memory.store import UserStore
from agent.runtime.session import Session

MOST_CHARACTERS = 4000


def about_the_user(session: Session, task_id: str | None) -> list[str]:
    state, ledger = session.state, session.ledger

    def read() -> list[str]:
        room, user = min(session.context.room // 10, MOST_CHARACTERS), state.identity.user
        try:
            store = UserStore(
                session.home.dir, user, session.backends.disk, ledger.cleaner, ledger.notice
            )
            url = state.connection.base_url if state.connection else ""
            return list(map(ledger.cleaner.text, for_an_agent(store, state.goals[-1], room, url)))
        except (UsageError, OSError) as error:
            ledger.notice(f"Going on without the user's memory: {error}")
            return []

    return session.fixed_for(task_id, "user", read)


def drop_background(session: Session, task_id: str | None) -> bool:
    """Leave it out of this task's prompt, after a filter's refusal. False if there was none."""
    if not (lines := about_the_user(session, task_id)):
        return False
    lines.clear()  # the session's own copy
    session.ledger.notice(
        "A content filter refused the request; asking again without the user's memory, which is "
        "unchanged. --memory shows it, and --forget TEXT removes a part."
    )
    return True
