"""Send the notifications of `--notify` through Apprise. One that fails never harms the run."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

from agent.api.callbacks import Observer
from agent.api.results import Outcome
from agent.common import threads
from agent.common.errors import Pause, UntrustedError, UsageError, missing_extra
from agent.common.fs import PathLike
from agent.common.network import Certificates, Network
from agent.common.redaction import Redactor
from agent.common.settings import readable_settings
from agent.common.text import counted, one_line, shorten
from agent.state import events as ev
from agent.state.conclusion import failures
from agent.state.model import LIMITED, AgentState

DEADLINE = 20
PROCESS_DEADLINE = 120
NOT_SENT = "A notification could not be sent."
REPEAT_SECONDS = 86_400
_SEND = """
import apprise, json, sys
url, message = json.load(sys.stdin)
sys.exit(not apprise.Apprise(url).notify(**message))
"""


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
        """Wait for the notifications that are being sent, and return whether all have arrived."""
        wait(self._sending, DEADLINE)
        if not (arrived := all(map(_arrived, self._sending))):
            on_notice(" ".join([NOT_SENT, *self._likely_causes()]))
        self._sending = []
        return arrived

    def _deliver(self, message: dict[str, Any]) -> bool:
        """Send a message, and return whether it arrived.

        Apprise takes proxies and certificates from the environment alone, which belongs to the
        program that embeds Stayer. So with either, it runs in a process of its own.
        """
        if self._network == Network():
            return bool(self._targets.notify(**message))
        proxies = self._network.proxies
        env = {key: text for key, text in os.environ.items() if not key.lower().endswith("_proxy")}
        if "*" not in proxies.no_proxy:
            env |= {f"{proxy.kind}_proxy": proxy.url for proxy in proxies.listed}
        env["no_proxy"] = ",".join(self._direct_hosts() + proxies.exemptions())
        with tempfile.NamedTemporaryFile(suffix=".pem") as bundle:
            if pem := self._network.certificates.pem():
                bundle.write(_usual_authorities() + b"\n" + pem)
                bundle.flush()
                env["REQUESTS_CA_BUNDLE"] = env["SSL_CERT_FILE"] = bundle.name
            sent = subprocess.run(
                [sys.executable, "-P", "-c", _SEND],  # -P: nothing is imported from the workspace
                input=json.dumps([self._url, message]).encode(),  # `ps` would show an argument
                env=env,
                capture_output=True,
                timeout=PROCESS_DEADLINE,
                start_new_session=True,  # Ctrl+C is for the run
            )
        return sent.returncode == 0

    def _direct_hosts(self) -> list[str]:
        exempts = self._network.proxies.exempts
        return [one.host.strip("[]") for one in self._targets if exempts(one.host or "", one.port)]

    def _likely_causes(self) -> Iterator[str]:
        """Guess why sending failed. Apprise says so only in a log, whose lines may hold the URL."""
        if len(self._direct_hosts()) < len(self._targets):
            for proxy in self._network.proxies.listed:
                yield proxy.fault or f"Check {proxy}."
        if fault := self._network.certificates.fault():
            yield fault


class RunNotifier:
    """This hands a run's events to the observer, and notifies of those that matter to a person."""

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
            if outcome.reason in LIMITED:
                text = f"{text}\n\n{outcome.answer or ''}"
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


class FailureNotifier:
    """This notifies of a call that failed before it had an agent to record that in.

    A schedule repeats such a call every few minutes, so what was sent is noted in the user's state
    folder, and the same failure is sent once a day.
    """

    def __init__(self, url: str | None, dir: PathLike | None, name: str | None) -> None:
        self._url, self._name = url, name or "a run"
        self._call = (os.path.realpath(os.curdir if dir is None else dir), name)

    def send(self, ending: str, detail: str, on_notice: Callable[[str], object]) -> None:
        settings = readable_settings()
        if not (url := self._url or settings.stayer_notify):
            return
        title, secrets = f"{self._name} {ending}", settings.secrets
        text = f"{detail}\n\nFolder: {self._call[0]}"
        body = Redactor(secrets | {url: "STAYER_NOTIFY"}).text(text)
        digest = _digest(url, title, body)
        with suppress(OSError, ValueError):
            age = time.time() - self._record.stat().st_mtime
            if abs(age) < REPEAT_SECONDS and self._record.read_text() == digest:
                return
        try:
            notifier = Notifier(url)
        except NotifierError:
            on_notice(NOT_SENT)
            return
        notifier.send(Redactor(secrets).text(title), body)
        if notifier.finish(on_notice):
            with suppress(OSError):  # then it is sent again, which is better than never
                self._record.parent.mkdir(parents=True, exist_ok=True)
                self._record.write_text(digest)

    def send_error(self, error: Exception, on_notice: Callable[[str], object]) -> None:
        if isinstance(error, NotifierError):  # the caller reports it, and it cannot be sent
            return
        if isinstance(error, UntrustedError) and os.isatty(0):  # a person is about to be asked
            return
        is_expected = isinstance(error, UsageError | Pause | OSError)
        self.send("could not run", str(error) if is_expected else repr(error), on_notice)

    def clear(self) -> None:
        """Forget the last failure once the call has worked, so that the next is sent at once."""
        with suppress(OSError):
            self._record.unlink()

    @property
    def _record(self) -> Path:
        return platformdirs.user_state_path("stayer") / "notified" / _digest(*self._call)


def _should_notify(outcome: Outcome, earlier: AgentState | None, state: AgentState) -> bool:
    """Return whether an end is news: not a pause reported before, or a stop that was asked for."""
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


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _usual_authorities() -> bytes:
    """Return the certificates that Apprise trusts by default, which a public service needs."""
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    path = Path(named or DEFAULT_CA_BUNDLE_PATH)
    return Certificates(path, (path,)).pem()  # a file or a folder
