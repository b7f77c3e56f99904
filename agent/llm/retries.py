"""Classify a server's errors, and retry those that may pass.

A provider's error is retried, changes the request or pauses the run. It never fails a task.
"""

import asyncio
import math
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import TypeVar, cast

import tenacity
from tenacity import AsyncRetrying, RetryCallState

from agent.common.errors import Pause
from agent.common.text import one_line
from agent.common.threads import Clock
from agent.llm.interface import (
    ContextOverflowError,
    ImagesRejectedError,
    PromptFilteredError,
    ReasoningRejectedError,
    RefusedError,
    Requirement,
    ToolsRejectedError,
)

T = TypeVar("T")
LONGEST_BACKOFF = 60
LONGEST_WAIT = 900  # seconds, unless the server asks for more
SHORT_RETRY_AFTER = 5
LONGEST_RETRY_AFTER = 30 * 86400
FIRST_CONTACT_TRIES = 3
# A wait doubles from one second. One half of it is fixed, and the other is random.
_HALF = (0.5, LONGEST_BACKOFF / 2)
_BACKOFF = tenacity.wait_exponential(*_HALF) + tenacity.wait_random_exponential(*_HALF)
_MALFORMED = re.compile(
    r"error parsing tool call"  # Ollama
    r'|tool_use_failed|"failed_generation"'  # Groq
    r"|Failed to parse tool call arguments"  # llama.cpp
)
_FILTERED = re.compile(
    r"\bcode\W+content_(filter|policy_violation)\b"  # Azure
    r"|content management policy|ContentPolicyViolationError"  # gateways replace that code
    r"|Content violates usage guidelines"  # xAI
    r"|blocked by content filtering policy"  # Anthropic
    r"|flagged_input|(input|prompt) was flagged"  # OpenRouter, OpenAI
    r"|\bcode\W+(bio|cyber)_policy\b"  # OpenAI
)
_SAFETY_STOP = re.compile(r"\bcode\W+misalignment_policy_violation\b")  # OpenAI
_NO_MODEL = re.compile(r"\bcode\W+model_(not_found|decommissioned)\b")  # OpenAI, Groq
# OpenAI gives these in a response that has failed, whose status is 200.
_NOT_WORTH_A_RETRY = re.compile(
    r'"code": ?"(invalid_prompt|data_residency_mismatch|(invalid|unsupported|empty)_\w*image\w*'
    r'|image_(\w*too_\w+|parse_error|content_policy_violation))"'
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|(spend|usage)_limit_exceeded"  # OpenAI
    r"|credit balance is too low|billing_error|reached your specified .{0,20}limits"  # Anthropic
    r"|enforced_spend_limit_reached"  # Anthropic's monthly cap, which is a 429
    r"|used all available credits"  # xAI
)
# ALCF answers 401 when any of its three calls to Globus fails, whatever the token.
AUTH_OUTAGE = re.compile(
    r"Could not (introspect token|recover (dependent access token|user group memberships))"
)
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|context (is )?too long"
    r"|exceeds the (\w+ )?context|maximum (context|model|prompt) length"
    r"|exceed context limit|prompt is too long"  # Anthropic
    r"|input token count ((\(\d+\) )?exceeds|is \d+ but)"  # Gemini
    r"|tokens to keep|trying to keep the first|cannot truncate prompt"  # LM Studio
    r"|request too large for .* tokens per min",  # a 429, but no wait makes it fit
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r"(?:maximum (?:context|model|prompt) length (?:is|of) |\bn_ctx\W+|\(TPM\): Limit "
    r"|number of tokens allowed \(?|context length of only |only supports up to |tokens > )(\d+)"
)
_NO_TOOLS = re.compile(
    r"not support(ed)?\W+(\w+\W+)?(tool|function)|enable-auto-tool-choice|requires --jinja"
    r"|(tool|function)[\w ]{0,14}\W+((is|are) )?(not supported|unsupported)"
    r"|(unsupported|unknown|unrecognized)[\w ]*\W+tools\b",
    re.IGNORECASE,
)
_NO_IMAGES = re.compile(
    r"image input is not supported|missing data required for image input"  # llama.cpp, Ollama
    r"|image_url is only supported by|is not a multimodal model"  # OpenAI, vLLM
    r"|unknown variant\W+image_url"  # DeepSeek
    r"|support (image input|images\b)",  # OpenRouter, LM Studio
    re.IGNORECASE,
)
_NO_SCHEMA = re.compile(r"response_format|json.schema|output_config\.format|output format", re.I)
_BAD_REASONING = re.compile(
    r"invalid_encrypted_content"  # OpenAI
    r"|Invalid \W*(signature|data)\W* in \W*(redacted_)?thinking"  # Anthropic
    r"|thinking\W* blocks in the latest assistant message cannot be modified"
    r"|Corrupted thought signature"  # Gemini
)
_FORMATS = ("response_format", "text", "output_config")  # where a request has its reply's schema
_REQUIREMENTS: dict[Requirement, str] = {
    "reply after a result": r"Unexpected role\W+user\W+after role\W+tool",  # Mistral
    "signatures": r"missing a \W*thought_signature",  # Gemini
    "reasoning": r"reasoning_content\W.{0,30}(must be passed back|is missing)",  # DeepSeek, Kimi
}
# ALCF's Sophia passes on vLLM's refusals inside a 500.
_WRAPPED = re.compile(r"API request failed with status code: (\d{3})")


class StatusError(Exception):
    def __init__(self, status: int, text: str, headers: Mapping[str, str]) -> None:
        self.status, self.text, self.headers = status, text, headers


class TransientError(Exception):
    """A request failed in a way that may pass. `unreachable` means that no connection was made."""

    def __init__(
        self, detail: str, retry_after: float = 0, *, unreachable: bool = False, status: int = 0
    ) -> None:
        super().__init__(detail)
        self.retry_after, self.unreachable = retry_after, unreachable
        # Any other failure, such as a 500 or a timeout, may be due to the one request.
        self.affects_others = unreachable or status in (429, 503, 529)


class OutageError(Pause):
    def __init__(self, failure: TransientError) -> None:
        super().__init__("provider", f"The provider is not answering ({failure}).")
        self.failure = failure


class RequirementError(RefusedError):
    """The server would take the request in another form."""

    def __init__(self, detail: str, requirement: Requirement) -> None:
        super().__init__(detail)
        self.requirement = requirement


class ModelNotFoundError(Pause):
    def __init__(self, detail: str) -> None:
        super().__init__("model", f"The model or URL was not found ({detail}). Check --model.")
        self.said = detail  # by the server


class MalformedReplyError(Exception):
    """The server could not parse what its model wrote."""


def interpret(
    status: int, text: str, retry_after: float, body: Mapping[str, object], route: str
) -> Exception:
    """Turn a server's answer into an error. `route` names any proxy, whose answer it may be."""
    if wrapped := _WRAPPED.search(text):
        status = int(wrapped[1])
    detail = f"{status}{route}: {one_line(text, 400)}"
    # These come first: they quote the model or the prompt, which may hold any of the phrases.
    if _MALFORMED.search(text):
        return MalformedReplyError(detail)
    if _SAFETY_STOP.search(text):
        advice = "Before you resume, compare --diff and --report with what you asked for."
        return Pause("safety", f"The provider's monitor stopped this agent ({detail}). {advice}")
    if _FILTERED.search(text):
        return PromptFilteredError(detail)
    if status == 402 or _NO_CREDIT.search(text):
        return Pause("credit", f"The account has no credit left ({detail}). Top it up.")
    if AUTH_OUTAGE.search(text):
        return TransientError(detail, retry_after)
    if 400 <= status < 500 and _NO_MODEL.search(text):
        return ModelNotFoundError(detail)
    if status == 403 and route:
        return Pause("login", f"Access was refused ({detail}). Check the key and the proxy.")
    if status in (401, 403):
        return Pause("login", f"The key was refused ({detail}). Log in again, or set a new key.")
    if status == 413 or _OVERFLOW.search(text):
        window = _WINDOW.search(text)
        return ContextOverflowError(int(window[1]) if window else None)
    if _BAD_REASONING.search(text):
        return ReasoningRejectedError(detail)
    for requirement, pattern in _REQUIREMENTS.items():
        if re.search(pattern, text):
            return RequirementError(detail, requirement)
    if "reasoning_effort" in text and status == 400:
        return Pause("model", f"The request was refused ({detail}). Try --api responses.")
    if _NO_IMAGES.search(text):  # llama.cpp and Ollama say it with a 500
        return ImagesRejectedError(detail)
    if "tools" in body and _NO_TOOLS.search(text):
        return ToolsRejectedError()
    has_a_schema = any("json_schema" in str(body.get(key)) for key in _FORMATS)
    if has_a_schema and status != 200 and _NO_SCHEMA.search(text):
        return RequirementError(detail, "no schema")  # Ollama says it with a 500
    may_pass = status == 200 and not _NOT_WORTH_A_RETRY.search(text)
    if may_pass or status in (408, 409, 425, 429) or status >= 500:
        return TransientError(detail, retry_after, status=status)
    return ModelNotFoundError(detail) if status in (404, 410) else RefusedError(detail)


def retry_after(headers: Mapping[str, str], now: datetime) -> float:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,9}(\.\d+)?", given := headers.get(name, "")):
            return float(given) / per_second
    with suppress(ValueError, TypeError, OverflowError):
        return max((parsedate_to_datetime(given) - now).total_seconds(), 0)
    return 0


@dataclass
class RetryPolicy:
    seconds: float
    clock: Clock
    announce: Callable[[str], None]
    has_answered: Callable[[], bool]
    held_until: Callable[[datetime], Awaitable[None]] | None = None  # stores a long Retry-After
    overrun: float = math.inf  # how long after `seconds` a Retry-After may end, and be waited for

    async def call(self, attempt: Callable[[], Awaitable[T]], *, once: bool = False) -> T:
        began = self.clock.now()
        try:
            return await attempt()  # without tenacity, which is slow to set up for each step
        except TransientError as failure:
            earlier = [failure]

        async def replay_and_retry() -> T:
            if earlier:
                raise earlier.pop()
            return await attempt()

        def spent() -> float:
            return (self.clock.now() - began).total_seconds()

        retrying = AsyncRetrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=lambda state: once or self._gives_up(state, spent()),
            wait=lambda state: self._seconds_to_wait(state, spent()),
            before_sleep=self._report,
            sleep=self._sleep,
            reraise=True,
        )
        try:
            return await retrying(replay_and_retry)
        except TransientError as failure:
            raise OutageError(failure) from None

    def _gives_up(self, state: RetryCallState, spent: float) -> bool:
        failure = _failure(state)
        if spent + failure.retry_after >= self.seconds + self.overrun:
            return True
        # A server that has never answered is more likely a wrong address than an outage.
        if failure.unreachable and not self.has_answered():
            return state.attempt_number >= FIRST_CONTACT_TRIES
        return spent >= self.seconds

    def _seconds_to_wait(self, state: RetryCallState, spent: float) -> float:
        seconds = _backoff(failure := _failure(state), state)
        left = max(self.seconds - spent, failure.retry_after)
        return seconds if math.isinf(self.overrun) else min(seconds, left)

    async def _report(self, state: RetryCallState) -> None:
        failure, seconds = _failure(state), state.upcoming_sleep
        if failure.retry_after > SHORT_RETRY_AFTER and self.held_until:
            await self.held_until(self.clock.now() + timedelta(seconds=seconds))
        self.announce(f"The provider failed ({failure}). Trying again in {seconds:.1f} s.")

    async def _sleep(self, seconds: float) -> None:
        due = self.clock.now() + timedelta(seconds=seconds)
        while (left := (due - self.clock.now()).total_seconds()) > 0:
            await self.clock.sleep_briefly(left)


class SharedBackoff:
    """Holds back all of a worker's agents that use the same model with the same key.

    After a rate limit or an outage none of them sends a request until the wait is over. Then one
    does, and one more may be in flight for each that succeeds and for each second that passes.
    """

    def __init__(self) -> None:
        self._until = self._failing_since = -math.inf  # by the wall clock, as agents' waits are
        self._waits = 0  # so that requests that failed together count as one failure
        self._failures = self._successes = self._in_flight = 0

    async def call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        await self._wait_for_a_turn()
        waits = self._waits
        self._in_flight += 1
        try:
            result = await attempt()
        except TransientError as failure:
            if failure.affects_others:
                self._back_off(failure, is_new=waits == self._waits)
            raise
        finally:
            self._in_flight -= 1
        if waits == self._waits:
            self._failures, self._successes = 0, self._successes + 1
        return result

    async def _wait_for_a_turn(self) -> None:
        """Wait out a short delay. Raise for a long one, so the agent unloads or falls back."""
        while (elapsed := time.time() - self._until) < 0 or (
            self._in_flight > self._successes + elapsed
        ):
            if -elapsed > SHORT_RETRY_AFTER:
                # Without the server's text, which may quote another agent's request.
                raise TransientError("it refused this worker's last request", -elapsed)
            await asyncio.sleep(0.05)

    def _back_off(self, failure: TransientError, *, is_new: bool) -> None:
        if is_new:
            self._waits += 1
            self._failures += 1
            if self._failures == 1:
                self._failing_since = time.time()
        # Each wait costs every agent a few records, so they grow with a long outage.
        outage = time.time() - self._failing_since if self._failures else 0
        by_outage = min(outage / 10, LONGEST_WAIT)
        state = RetryCallState(AsyncRetrying(), None, (), {})  # the failures are of many calls
        state.attempt_number = max(self._failures, 1)
        seconds = max(_backoff(failure, state), by_outage)
        self._until, self._successes = max(self._until, time.time() + seconds), 0


# By the server, the model and the login.
SharedBackoffs = defaultdict[object, SharedBackoff]


def _backoff(failure: TransientError, state: RetryCallState) -> float:
    return max(_BACKOFF(state), min(failure.retry_after, LONGEST_RETRY_AFTER))


def _failure(state: RetryCallState) -> TransientError:
    return cast(TransientError, state.outcome and state.outcome.exception())
