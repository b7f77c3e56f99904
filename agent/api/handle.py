"""Which stored agent an `Agent` object stands for, and how its notices reach the caller."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

from agent import threads
from agent.api.async_forms import on_callers_loop
from agent.api.config import Config
from agent.api.observer import Delivery, announcer
from agent.backends import Backends
from agent.errors import Pause, UsageError
from agent.memory.names import USUAL_CONVERSATION, turn_folder, user_folder, user_name
from agent.state.clean import Cleaner
from agent.state.durations import format_time
from agent.state.model import AgentState
from agent.store import catalog
from agent.store.layout import Home, is_id
from agent.store.recovery import Loaded

if TYPE_CHECKING:
    from agent.api.run import Run
    from agent.manage.mirrored import MirrorCopy

T = TypeVar("T")


class Reached(NamedTuple):
    """An agent's latest records: a temporary `copy` of its mirror's, if Temporal moves it."""

    home: Home
    loaded: Loaded
    temporal: str | None
    copy: "MirrorCopy | None" = None


class AgentLocator:
    """The base of `Agent` that finds the stored agent, in its folder, a mirror or a chat."""

    _backends: ClassVar[Backends] = Backends()

    def __init__(self, config: Config, resume: str | bool) -> None:
        self.id, self.dir = config.id, config.dir
        self._config, self._resume = config, resume
        self._conversation_name = config.id or USUAL_CONVERSATION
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
        if self._user and catalog.known_user_of(home) not in (self._user, None):
            raise catalog.of_another_user(home.id, self._user)
        return home

    def _load(self) -> tuple[Home, Loaded]:
        home, loaded = self._load_local()
        if loaded.state.options.moves_between_machines:
            self._announce(
                f"This is the copy in {self.dir}, as of {format_time(loaded.state.updated_at)}. "
                "It may have gone on elsewhere: --show reads the mirror."
            )
        return home, loaded

    def _load_local(self) -> tuple[Home, Loaded]:
        loaded = catalog.must_load(home := self._find())
        catalog.check_user(loaded.state, self._user)
        return home, loaded

    @contextmanager
    def _reach(self, home: Home | None = None) -> Iterator[Reached]:
        """Open the latest records of this agent, or those in `home`."""
        given, name = self._config.options, self._known_id or self._resume
        temporal, mirror = given.get("temporal", "off"), given.get("mirror", "off")
        if not home and "off" not in (temporal, mirror) and isinstance(name, str) and is_id(name):
            self.id = name  # with both options and its whole id, it needs no copy on this machine
        else:
            home, loaded = (home, catalog.must_load(home)) if home else self._load_local()
            name, stored = home.id, loaded.state.options
            if temporal == "off":
                temporal = stored.temporal
            elif not stored.temporal:
                raise UsageError(f"Temporal does not schedule {name}. Use --queue --temporal.")
            if not stored.moves_between_machines:
                yield Reached(home, loaded, temporal)
                return
            mirror = stored.mirror
        from agent.manage.mirrored import copy_of_mirror

        with copy_of_mirror(name, mirror, self._config.settings) as copy:
            loaded = catalog.must_load(copy.home)
            catalog.check_user(loaded.state, self._user)
            yield Reached(copy.home, loaded, temporal, copy)

    def _check_no_worker_goes_on(self, state: AgentState) -> str | None:
        """Refuse to delete the local copy of an agent that workers would run from its mirror.

        Returns a warning if the mirror cannot tell, since it may be gone for good.
        """
        from agent.manage.mirrored import will_go_on

        id, url = state.identity.id, state.options.mirror
        try:
            if not (url and state.options.temporal and will_go_on(id, url, self._config.settings)):
                return None
        except (Pause, UsageError) as error:
            return f"Warning: {error} If the mirror still has {id}, workers may run it from there."
        raise Pause("held", f"Workers run {id} from its mirror. End it with --stop {id}.")

    def _turn_and_agent(self) -> list[Home]:
        """Return the user's unfinished turn and any agent of this object; with no turn, neither."""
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
        """Return the agent rather than the turn, or None if there is no turn to consider."""
        return next(reversed(self._turn_and_agent()), None)

    def _waiting(self) -> Home | None:
        """Return whichever of the turn and the agent waits for an approval."""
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
            home = catalog.find_by_part(self.dir, self._resume, user_name(self._config.user))
        elif self._resume:
            home = catalog.latest(self.dir, self._user)
        else:
            raise UsageError(f"There is no such agent yet in {self.dir}.")
        if self._resume:
            self.id = home.id
        return home
