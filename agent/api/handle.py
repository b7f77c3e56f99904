"""Which stored agent an `Agent` object stands for, and how its notices reach the caller."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar, TypeVar

from agent import threads
from agent.api.async_forms import on_callers_loop
from agent.api.config import Config
from agent.api.observer import Delivery, announcer
from agent.backends import Backends
from agent.errors import UsageError
from agent.memory.names import USUAL_CONVERSATION, turn_folder, user_folder, user_name
from agent.state.clean import Cleaner
from agent.store import catalog
from agent.store.layout import Home, is_id
from agent.store.recovery import Loaded

if TYPE_CHECKING:
    from agent.api.run import Run

T = TypeVar("T")


class Handle:
    _backends: ClassVar[Backends] = Backends()

    def __init__(self, config: Config, id: str | None, resume: str | bool) -> None:
        self.id, self.dir = id, config.dir
        self._config, self._resume = config, resume
        self._conversation_name = id or USUAL_CONVERSATION
        # `--approve chat` names a conversation as it would an agent.
        self._turn_name = "" if resume is True else resume or self._conversation_name
        self._run: Run | None = None

    @property
    def _known_id(self) -> str | None:
        return self.id or (run.id if (run := self._run) else None)

    @property
    def _user(self) -> str | None:
        return None if self._config.user is None else user_name(self._config.user)

    def _observed(self, work: Callable[[Callable[..., None]], Awaitable[T]]) -> T:
        """Run work that sends notices, and wait until `on_event` has had them."""
        cleaner, observer = self._cleaner(), on_callers_loop(self._config.on_event)

        async def run() -> T:
            delivery = Delivery(observer)
            try:
                return await work(announcer(delivery, cleaner, self._backends.clock))
            finally:
                await delivery.finish()

        return threads.start_loop(run).result()

    def _announce(self, *texts: str) -> None:
        async def work(announce: Callable[[str], None]) -> None:
            for text in texts:
                announce(text)

        self._observed(work)

    def _cleaner(self) -> Cleaner:
        return Cleaner(self._config.settings.secrets)

    def _home(self) -> Home:
        home = self._find()
        running = self._run.state if self._run else None
        if self._user and (state := running or catalog.readable_state(home)):
            catalog.check_user(state, self._user)
        return home

    def _load(self) -> tuple[Home, Loaded]:
        loaded = catalog.must_load(home := self._find())
        catalog.check_user(loaded.state, self._user)
        return home, loaded

    def _turn_and_agent(self) -> list[Home]:
        """Empty unless the user has an unfinished turn. Then that, and any agent of this object."""
        name = self._turn_name
        if not (is_id(name) and (self.dir / "users").is_dir()):
            return []
        with suppress(UsageError):  # no user can have this name
            user = user_name(self._config.user)
            if (turn := Home(turn_folder(user_folder(self.dir, user), name), name)).dir.exists():
                named = self._known_id or self._resume
                home = Home(self.dir, named) if isinstance(named, str) else None
                state = catalog.readable_state(home) if home else None
                return [turn, home] if home and state and state.identity.user == user else [turn]
        return []

    def _agent_or_turn(self) -> Home | None:
        """None where there is no turn to take into account."""
        return next(reversed(self._turn_and_agent()), None)

    def _waiting(self) -> Home | None:
        """Of the same two, the one that a request waits in."""
        homes = self._turn_and_agent()
        waiting = [
            one
            for one in homes
            if catalog.summary_of(one, catalog.must_load(one)).reason == "approval"
        ]
        if len(waiting) > 1:
            raise UsageError(
                f"Both the agent {homes[1].id} and a turn of the chat wait for approval. Use one "
                "Agent object for the chat, and another with `resume` for the agent."
            )
        return next(iter(waiting), homes[-1] if homes else None)

    def _find(self) -> Home:
        if name := self._known_id:
            home = Home(self.dir, name)
        elif isinstance(self._resume, str):
            home = catalog.find(self.dir, self._resume)
        elif self._resume:
            home = catalog.latest(self.dir, self._user)
        else:
            raise UsageError(f"There is no such agent yet in {self.dir}.")
        if self._resume:
            self.id = home.id
        return home
