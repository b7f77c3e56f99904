"""The clock, the disk and the model, injected so that tests can replace them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from agent.clock import Clock
from agent.fs import Disk
from agent.llm.interface import LanguageModel

if TYPE_CHECKING:
    from agent.llm.shared_backoff import SharedBackoffs


@dataclass(frozen=True)
class Backends:
    disk: Disk = field(default_factory=Disk)
    clock: Clock = field(default_factory=Clock)
    model: LanguageModel | None = None  # in place of the provider's
    backoffs: "SharedBackoffs | None" = None  # a worker's
