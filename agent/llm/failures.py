"""Classify a server's error: retry, shrink the context, call tools another way, or pause."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime

from agent.errors import Pause
from agent.llm.interface import (
    ContextOverflowError,
    ImagesRejectedError,
    PromptFilteredError,
    ReasoningRejectedError,
    RefusedError,
    ToolsRejectedError,
)
from agent.state.clean import one_line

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
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|(spend|usage)_limit_exceeded"  # OpenAI
    r"|credit balance is too low|billing_error|reached your specified .{0,20}limits"  # Anthropic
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
)
_FORMATS = ("response_format", "text", "output_config")  # where a request has its reply's schema
_ROLE_ORDER = re.compile(r"Unexpected role\W+user\W+after role\W+tool")  # Mistral
# ALCF's Sophia passes on vLLM's refusals inside a 500.
_WRAPPED = re.compile(r"API request failed with status code: (\d{3})")


class StatusError(Exception):
    def __init__(self, status: int, text: str, headers: Mapping[str, str]) -> None:
        self.status, self.text, self.headers = status, text, headers


class TransientError(Exception):
    """A failure that may pass. `unreachable` means that no connection was made."""

    def __init__(
        self, detail: str, retry_after: float = 0, *, unreachable: bool = False, status: int = 0
    ) -> None:
        super().__init__(detail)
        self.retry_after, self.unreachable = retry_after, unreachable
        # Any other failure, such as a 500 or a timeout, may be due to the one request.
        self.affects_others = unreachable or status in (429, 503, 529)


class SchemaRejectedError(Exception):
    """The server cannot constrain its output; the prompt asks for the same JSON in words."""


class MalformedReplyError(Exception):
    """The server could not parse what its model wrote."""


class RoleOrderError(RefusedError):
    """The server takes no user message straight after a tool result."""


def interpret(
    status: int, text: str, retry_after: float, body: Mapping[str, object], route: str
) -> Exception:
    """Turn a server's answer into an error. `route` names any proxy, whose answer it may be."""
    if wrapped := _WRAPPED.search(text):
        status = int(wrapped[1])
    detail = f"{status}{route}: {one_line(text, 400)}"
    # These two come first: they quote the model or the prompt, which may hold any of the phrases.
    if _MALFORMED.search(text):
        return MalformedReplyError(detail)
    if _FILTERED.search(text):
        return PromptFilteredError(detail)
    if status == 402 or _NO_CREDIT.search(text):
        return Pause("credit", f"The account has no credit left ({detail}). Top it up.")
    if AUTH_OUTAGE.search(text):
        return TransientError(detail, retry_after)
    if status == 403 and route:
        return Pause("login", f"Access was refused ({detail}). Check the key and the proxy.")
    if status in (401, 403):
        return Pause("login", f"The key was refused ({detail}). Log in again, or set a new key.")
    if status == 413 or _OVERFLOW.search(text):
        window = _WINDOW.search(text)
        return ContextOverflowError(int(window[1]) if window else None)
    if _BAD_REASONING.search(text):
        return ReasoningRejectedError(detail)
    if _ROLE_ORDER.search(text):
        return RoleOrderError(detail)
    if "reasoning_effort" in text and status == 400:
        return Pause("model", f"The request was refused ({detail}). Try --api responses.")
    if _NO_IMAGES.search(text):  # llama.cpp and Ollama say it with a 500
        return ImagesRejectedError(detail)
    if "tools" in body and _NO_TOOLS.search(text):
        return ToolsRejectedError()
    has_a_schema = any("json_schema" in str(body.get(key)) for key in _FORMATS)
    if has_a_schema and status != 200 and _NO_SCHEMA.search(text):
        return SchemaRejectedError()  # Ollama says it with a 500
    if status in (200, 408, 409, 425, 429) or status >= 500:
        return TransientError(detail, retry_after, status=status)
    if status == 404:
        return Pause("model", f"The model or URL was not found ({detail}). Check --model.")
    return RefusedError(detail)


def retry_after(headers: Mapping[str, str], now: datetime) -> float:
    given = headers.get("retry-after", "")
    if re.fullmatch(r"\d{1,9}(\.\d+)?", given):
        return float(given)
    with suppress(ValueError, TypeError):
        return max((parsedate_to_datetime(given) - now).total_seconds(), 0)
    return 0
