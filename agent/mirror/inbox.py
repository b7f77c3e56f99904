"""Unread inbox messages in the mirror. One stays until the mirror's journal has recorded it.

They are outside the manifest, so that sending one does not need to own the agent.
"""

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass

from agent import threads
from agent.errors import UsageError
from agent.fs import Disk
from agent.mirror.bucket import Bucket, UnreachableError
from agent.mirror.manifest import Remote
from agent.settings import Settings
from agent.state.events import Answered
from agent.state.model import AgentState
from agent.store.history import lines_newest_first
from agent.store.inbox import Inbox, outlasts_a_run
from agent.store.layout import Home
from agent.store.records import Position

SEND_SECONDS = 10
_NAME = re.compile(r"\d+-[0-9a-f]{8}\.json")
_RECORDED = re.compile(rb'"mail_id":"([\w-]+)"')


def mirror_inbox(home: Home, state: AgentState, settings: Settings) -> str | None:
    """Upload the unread messages, if the agent has a mirror. Returns a warning if that fails."""
    if (url := state.options.mirror) is None or url == "off":
        return None
    try:
        remote = Remote(Bucket(url, settings.variables), home.id)
        threads.start(RemoteInbox(home, remote, state.identity.nonce).upload).result(SEND_SECONDS)
    except (UnreachableError, UsageError, OSError) as error:
        cause = str(error) or f"not done after {SEND_SECONDS} s"
        return (
            f"Warning: the mirror {url} may not have this message ({cause}). "
            "It is saved on this machine."
        )
    return None


@dataclass(frozen=True)
class RemoteInbox:
    """An agent's inbox in its mirror. Every method blocks."""

    home: Home
    remote: Remote
    nonce: str  # so that another agent with this id never gets them

    def upload(self) -> None:
        sent = self._names()
        for path, message in Inbox(self.home, Disk()).waiting():
            if message and outlasts_a_run(message) and path.name not in sent:
                with suppress(FileNotFoundError):  # a run has just read it
                    self.remote.bucket.put(self._key(path.name), path.read_bytes())

    def send_answer(self, answer: Answered) -> bool:
        """Send an answer under its request's name. Returns False if another has that name."""
        name = f"{answer.number:019d}-{zlib.crc32(answer.question.encode()):08x}"
        Inbox(self.home, Disk()).send(answer, name)
        data = (self.home.folder / "inbox" / f"{name}.json").read_bytes()
        return self.remote.bucket.create(self._key(f"{name}.json"), data)

    def download(self, disk: Disk, end: Position, *, is_restored: bool) -> None:
        """Fetch the unread messages, under the lease. Drop any that a restored journal has."""
        inbox = Inbox(self.home, disk)
        here = {path.name: path for path, _ in inbox.waiting()}
        missing = self._names() - here.keys()
        read = self._recorded(missing | here.keys() if is_restored else missing, end)
        for name in sorted(missing - read):
            if (data := self.remote.bucket.get(self._key(name))) is not None:
                disk.replace(self.home.folder / "inbox" / name, [data])
        for name in read & here.keys():
            inbox.remove(here[name])

    def delete_read(self, end: Position) -> None:
        """Delete the messages that the mirror's journal, which goes up to `end`, has recorded."""
        self.remote.bucket.delete(map(self._key, self._recorded(self._names(), end)))

    def _names(self) -> set[str]:
        return set(filter(_NAME.fullmatch, self.remote.bucket.keys(self._prefix)))

    @property
    def _prefix(self) -> str:
        return f"{self.home.id}/inbox/{self.nonce}"

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def _recorded(self, names: set[str], end: Position) -> set[str]:
        """Find which of these messages the journal has. The state keeps only the latest ids."""
        unseen, lines = set(names), lines_newest_first(self.home.journal, end)
        while unseen and (line := next(lines, None)):
            unseen -= {f"{found.decode()}.json" for found in _RECORDED.findall(line)}
        return names - unseen
