"""One call of `Agent.arun`: choose the agent, launch it, and send the notifications."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from agent import threads
from agent.api.answer import ask
from agent.api.config import Config
from agent.api.notify import Notifier, RunNotifier
from agent.api.notify_failure import FailureNotifier
from agent.api.observer import Delivery
from agent.api.outcome import Outcome, outcome_of
from agent.api.resuming import which_to_resume
from agent.api.setup import prepare
from agent.backends import Backends
from agent.runtime import EventLog, Launch
from agent.state.clean import Cleaner
from agent.state.events import Notice
from agent.state.model import AgentState
from agent.state.options import Options
from agent.stopping import StopRequest


class Run:
    def __init__(
        self,
        config: Config,
        backends: Backends,
        stop: StopRequest,
        failures: FailureNotifier,
        dir: Path | None = None,
    ) -> None:
        """`dir` is for a turn of a chat, which is kept apart from the agents."""
        self._dir = dir or config.dir
        self._config, self._backends, self._stop, self._failures = config, backends, stop, failures
        self._delivery = Delivery(config.on_event, lambda: self._events and self._events.logger)
        self._launch: Launch | None = None

    @property
    def id(self) -> str | None:
        return self._launch.id if self._launch else None

    @property
    def state(self) -> AgentState | None:
        """None until the agent is opened for writing, which may never happen."""
        return events.state if (events := self._events) else None

    @property
    def is_unchanged(self) -> bool:
        """Whether it ended with the agent's last stop, which still holds."""
        return bool(self._launch and self._launch.is_unchanged)

    @property
    def options(self) -> Options | None:
        return self._launch.setup.options if self._launch and self._launch.setup else None

    @property
    def _events(self) -> EventLog | None:
        return self._launch.log if self._launch else None

    async def run(self, id: str | None, resume: str | bool) -> Outcome:
        self._stop.note_start()
        return await threads.cancelled_once(self._run_and_notify(id, resume))

    async def _run_and_notify(self, id: str | None, resume: str | bool) -> Outcome:
        try:
            outcome = await self._run(id, resume)
        except Exception as error:
            await self._notify(self._failures.send_error, error)
            raise
        else:
            await self._notify_if_unrecorded(outcome)
            return outcome
        finally:
            await self._delivery.finish(self._stop)

    async def _run(self, id: str | None, resume: str | bool) -> Outcome:
        config, self._stop.is_a_resume = self._config, bool(resume)
        if resume and not id:
            where = (config.dir, config.options.get("mirror"), config.settings)
            chosen = await threads.run(partial(which_to_resume, resume, *where, user=config.user))
            if isinstance(chosen, Outcome):
                return chosen
            id = chosen
        asker = partial(ask, config.on_request, self._delivery.warn) if config.on_request else None
        # In a thread, since importing Apprise is slow.
        sender = await threads.run(partial(Notifier, config.notify)) if config.notify else None
        notifier = RunNotifier(sender, self._delivery, lambda: self.state, bool(asker))
        self._launch = launch = Launch(
            dir=self._dir,
            id=id,
            prepare=partial(prepare, config, self._backends.clock),
            mirror_url=config.options.get("mirror"),
            given=config.options,
            retry_failed=bool(resume),
            settings=config.settings,
            backends=self._backends,
            stop=self._stop,
            observer=notifier,
            asker=asker,
            role=config.role,
        )
        stop, home, state = await launch.run()
        output_type = launch.setup.output_type if launch.setup else None
        outcome = await threads.run(partial(outcome_of, stop, home, state, output_type))
        await notifier.close(outcome, launch.earlier)
        return outcome

    async def _notify_if_unrecorded(self, outcome: Outcome) -> None:
        """`RunNotifier` reports only the stops that are in the agent's journal."""
        last_stop = self._launch and self._launch.earlier and self._launch.earlier.stop
        if self.state or (last_stop and last_stop.reason == outcome.reason):
            if self._config.notify:
                await threads.run(self._failures.clear)
        elif outcome.status == "paused" and outcome.reason not in ("held", "queued"):
            await self._notify(self._failures.send, f"paused ({outcome.reason})", outcome.detail)

    async def _notify(self, send: Callable[..., None], *arguments: object) -> None:
        notices: list[str] = []
        if self._config.notify:
            await threads.run(partial(send, *arguments, notices.append))
        for text in notices:
            cleaned = Cleaner(self._config.settings.secrets).text(text)
            self._delivery(Notice(text=cleaned, at=self._backends.clock.now()))
