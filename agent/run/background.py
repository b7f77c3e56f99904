"""What a user's agents know of them. It is never journaled, so that --forget reaches it."""

from agent.errors import UsageError
from agent.memory.briefing import for_an_agent
from agent.memory.store import UserStore
from agent.run.session import Session

MOST_CHARACTERS = 4000


def about_the_user(session: Session, task_id: str | None) -> list[str]:
    state, ledger = session.state, session.ledger

    def read() -> list[str]:
        room, user = min(session.context.room // 10, MOST_CHARACTERS), state.identity.user
        try:
            store = UserStore(
                session.home.dir, user, session.world.disk, ledger.cleaner, ledger.notice
            )
            return list(map(ledger.cleaner.text, for_an_agent(store, state.goals[-1], room)))
        except (UsageError, OSError) as error:
            ledger.notice(f"Going on without the user's memory: {error}")
            return []

    return session.fixed_for(task_id, "user", read)
