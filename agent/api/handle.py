"""Which stored agent an `Agent` object stands for, and how its notices reach the caller."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar, TypeVar

from agent import threads
from agent.api.config import Config
from agent.api.observer import Delivery, announcer
from agent.backends import Backends
from agent.errors import UsageError
from agent.memory.names import user_name
from agent.state.clean import Cleaner
from agent.store import catalog
from agent.store.layout import Home, is_id
from agent.store.recovery import Loaded

if TYPE_CHECKING:
    from agent.api.run import Run

from agent.api.async_forms import on_callers_loop
from agent.memory.names import USUAL_CONVERSATION, turn_folder, user_folder

T = TypeVar("T")


class Handle:
    _backends: ClassVar[Backends] = Backends()

    def __init__(self, config: Config, id: str | None, resume: str | bool) -> None:
        self.id, self.dir = id, config.dir
        self._config, self._resume = config, resume
        self._conversation_name = id or USUAL_CONVERSATION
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

    def _open_turn(self) -> Home | None:
        """The user's unfinished turn of a chat, if this object names no agent."""
        config = self._config
        name = self._resume if isinstance(self._resume, str) else self._conversation_name
        if self._resume is True or config.goal or "plan" in config.options or not is_id(name):
            return None
        if Home(self.dir, name).folder.exists() or not (self.dir / "users").is_dir():
            return None
        with suppress(UsageError):  # no user can have this name
            folder = turn_folder(user_folder(self.dir, user_name(config.user)), name)
            return Home(folder, name) if folder.exists() else None
        return None

    def _find(self) -> Home:
        if turn := self._open_turn():
            return turn
        if name := self._known_id:
            home = Home(self.dir, name)
        elif isinstance(self._resume, str):
            home = catalog.find(self.dir, self._resume)
        elif self._resume:
            home = catalog.latest(self.dir, self._user)
        else:
            raise UsageError(f"There is no such agent yet in {self.dir}, and no unfinished turn.")
        if self._resume:
            self.id = home.id
        return home
