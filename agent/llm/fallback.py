"""Several models behind one interface: fallbacks for an outage, and a model for summaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

from agent.llm.interface import LanguageModel, Prompt, Reply, Traits
from agent.llm.retries import LONGEST_RETRY_AFTER, OutageError, RetryPolicy
from agent.state.durations import format_duration

SECONDS_BEFORE_FALLBACK = 2  # of retries, so that one failed request changes no model
SECONDS_BEFORE_RETURN = 60


@dataclass(frozen=True)
class Member:
    place: int
    name: str
    model: LanguageModel


class ModelGroup:
    """Each member gives up quickly. `retries` applies when none of them answers.

    `down_until` has a member's place from its failure until it answers again.
    """

    def __init__(
        self,
        chain: Sequence[Member],
        summary: Member | None,
        retries: RetryPolicy,
        down_until: dict[int, datetime],
    ) -> None:
        self._chain, self._retries, self._down_until = chain, retries, down_until
        self._for_summaries = [summary, *chain] if summary else chain

    async def ask(self, prompt: Prompt) -> Reply:
        members = self._for_summaries if prompt.purpose in ("summary", "facts") else self._chain
        return await self._retries.call(partial(self._ask_each, members, prompt), once=prompt.once)

    async def traits(self) -> Traits:
        return await self._chain[0].model.traits()

    async def close(self) -> None:
        for member in self._for_summaries:
            await member.model.close()

    async def _ask_each(self, members: Sequence[Member], prompt: Prompt) -> Reply:
        now, failures = self._retries.clock.now(), []
        ordered = sorted(members, key=lambda one: self._down_until.get(one.place, now) > now)
        for member, following in zip(ordered, [*ordered[1:], None], strict=True):
            try:
                once = prompt.once or member.place in self._down_until
                reply = await member.model.ask(replace(prompt, once=once))
            except OutageError as outage:
                failures.append(outage.failure)
                self._mark_as_down(member, outage, following)
            else:
                if self._down_until.pop(member.place, None):
                    self._retries.announce(f"{member.name} answers again, and is used.")
                return reply
        raise min(failures, key=lambda failure: (failure.retry_after, failure.unreachable))

    def _mark_as_down(self, member: Member, outage: OutageError, following: Member | None) -> None:
        seconds = min(max(SECONDS_BEFORE_RETURN, outage.failure.retry_after), LONGEST_RETRY_AFTER)
        if following and member.place not in self._down_until:
            self._retries.announce(
                f"{member.name} is not answering ({outage.failure}). Falling back to "
                f"{following.name}; {member.name} is tried again in {format_duration(seconds)}."
            )
        self._down_until[member.place] = self._retries.clock.now() + timedelta(seconds=seconds)
