"""The clock, the disk and the model, injected so that tests can replace them."""

from dataclasses import dataclass, field

from agent.clock import Clock
from agent.fs import Disk
from agent.llm.interface import LanguageModel


@dataclass(frozen=True)
class Backends:
    disk: Disk = field(default_factory=Disk)
    clock: Clock = field(default_factory=Clock)
    model: LanguageModel | None = None  # in place of the provider's
