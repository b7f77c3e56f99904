"""`--notify`, through Apprise. A notification that fails never harms the run."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from agent import threads
from agent.api.notify_process import send_from_process
from agent.api.observer import Observer
from agent.api.outcome import Outcome
from agent.errors import UsageError, missing_extra
from agent.network import Network
from agent.settings import readable_settings
from agent.state import events as ev
from agent.state.answer import failures
from agent.state.clean import one_line, shorten
from agent.state.model import AgentState
from agent.state.words import counted

DEADLINE = 20
NOT_SENT = "A notification could not be sent."


class NotifierError(UsageError):
    """No notification can be sent: the URL is not valid, or Apprise is not installed."""


class Notifier:
    def __init__(self, url: str) -> None:
        try:
            import apprise
        except ModuleNotFoundError:
            raise NotifierError(*missing_extra("--notify", "notify").args) from None
        self._url, self._targets = url, apprise.Apprise()
        self._network = Network.of(readable_settings().variables)
        self._sending: list[Future[bool]] = []
        if not self._targets.add(url):  # it is not shown, since it may hold a token
            raise NotifierError(
                "The --notify URL is not one that Apprise knows, such as ntfy://topic."
            )

    def send(self, title: str, body: str) -> None:
        text = shorten(body or title, 1500)
        # Stating the format makes Apprise escape it for a service that takes markup.
        message = {"body": text, "title": f"Stayer: {title}", "body_format": "text"}
        self._sending = [one for one in self._sending if not _arrived(one)]
        self._sending.append(threads.start(partial(self._deliver, message)))

    def finish(self, on_notice: Callable[[str], object]) -> bool:
        """Returns whether all have arrived."""
        wait(self._sending, DEADLINE)
        if not (arrived := all(map(_arrived, self._sending))):
            on_notice(" ".join([NOT_SENT, *self._likely_causes()]))
        self._sending = []
        return arrived

    def _deliver(self, message: dict[str, Any]) -> bool:
        if self._network == Network():
            return bool(self._targets.notify(**message))
        return send_from_process(self._url, message, self._network, self._direct_hosts())

    def _direct_hosts(self) -> list[str]:
        exempts = self._network.proxies.exempts
        return [one.host.strip("[]") for one in self._targets if exempts(one.host or "", one.port)]

    def _likely_causes(self) -> Iterator[str]:
        """Apprise gives no cause but in a log, whose lines may hold the URL."""
        if len(self._direct_hosts()) < len(self._targets):
            for proxy in self._network.proxies.listed:
                yield proxy.fault or f"Check {proxy}."
        if fault := self._network.certificates.fault():
            yield fault


class RunNotifier:
    """Hands a run's events on to the observer, and notifies of those that a person would want."""

    def __init__(
        self, observer: Observer, state: Callable[[], AgentState | None], interactive: bool
    ) -> None:
        self.sender: Notifier | None = None  # set if the run has --notify
        self._observer, self._state, self._interactive = observer, state, interactive

    def __call__(self, event: ev.Event) -> None:
        if self.sender and (state := self._state()):
            match event:
                case ev.CycleEnded(fault=fault) if fault:
                    self.sender.send(f"a cycle of {state.identity.id} failed", fault)
                case ev.CycleEnded(doubts=doubts) if doubts:
                    title = f"a cycle of {state.identity.id} is unverified"
                    self.sender.send(title, " ".join(doubts))
                case ev.ApprovalAsked(request=request) if self._interactive:  # so it does not pause
                    self.sender.send(f"{state.identity.id} is asking", request.question)
                case ev.Notified(text=text):
                    self.sender.send(f"a message from {state.identity.id}", text)
                case ev.Alert(text=text):
                    self.sender.send(f"{state.identity.id} needs you", text)
        self._observer(event)

    async def close(self, outcome: Outcome, earlier: AgentState | None) -> None:
        if not (self.sender and (state := self._state())):
            return
        if _should_notify(outcome, earlier, state):
            text = outcome.answer if outcome.status == "completed" else outcome.detail
            if outcome.status == "failed" and (failed := failures(state)):
                text = f"{text} {one_line((failed[0].result or '')[-300:], 300)}"
            warnings = [f"Warning: {one_line(one, 200)}" for one in outcome.warnings[:3]]
            if (more := len(outcome.warnings) - len(warnings)) > 0:
                warnings.append(f"--show has {counted(more, 'more warning')}.")
            goal = f"Goal: {one_line(state.goals[-1], 200)}"
            title = f"{outcome.id} {outcome.status} ({outcome.reason})"
            body = "\n\n".join([shorten(text or "", 600), *warnings, goal])
            self.sender.send(title, body.strip())
        notices: list[str] = []
        await threads.run(partial(self.sender.finish, notices.append))
        for text in notices:
            self._observer(ev.Notice(text=text, at=state.updated_at))


def _should_notify(outcome: Outcome, earlier: AgentState | None, state: AgentState) -> bool:
    """Not for a pause that was reported before, or a stop that the user asked for."""
    if outcome.status == "crashed":
        return True
    if outcome.reason == "queued":
        return False
    if outcome.status != "paused":  # a failed cycle has been reported already
        return outcome.status not in ("sleeping", "interrupted") and not state.cycle.next_at
    return not earlier or _pause_key(earlier) != _pause_key(state)


def _pause_key(state: AgentState) -> object:
    return state.stop and state.stop.reason, state.usage.steps, state.requests_made


def _arrived(sending: "Future[bool]") -> bool:
    return sending.done() and not sending.exception() and sending.result()
