"""Ask a model behind a server, in any wire format, and learn its traits from the server."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.redaction import Redactor
from agent.llm import chat_completions, messages, responses, retries, schema_calls
from agent.llm.interface import (
    Json,
    Prompt,
    PromptFilteredError,
    Reply,
    Requirement,
    Traits,
    without_thinking,
)
from agent.llm.providers import ANTHROPIC_URL, Choice, fetch_key, is_openai_itself
from agent.llm.retries import RetryPolicy, SharedBackoffs, StatusError, TransientError
from agent.state.model import Message
from agent.state.options import Connection

if TYPE_CHECKING:
    from agent.llm.openai_client import Client

OLLAMA_DEFAULT = 4096
NATIVE_CALLS_FROM = 3.5e9  # parameters; a "3B" model has a little over 3 billion
_WIRES = {"chat": chat_completions, "responses": responses, "messages": messages}
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([MB])")
_TIERS = ("service_tier", "speed")  # as the price table names them
_USUAL_TIERS = ("auto", "default", "standard")
_UNITS = {"M": 1e6, "B": 1e9}


class RemoteModel:
    def __init__(
        self,
        choice: Choice,
        workspace: str,
        policy: RetryPolicy,
        redactor: Redactor,
        deadline: float,
        backoffs: SharedBackoffs | None,
    ) -> None:
        self._connection = connection = choice.connection
        self._policy, self._redactor, self._deadline = policy, redactor, deadline
        self._wire = _WIRES[connection.api]
        self._choice, self._workspace, self._needs_key = choice, workspace, bool(choice.key_command)
        self._connecting, self._logins = asyncio.Lock(), 0
        self._required: set[Requirement] = set()
        self._streams = connection.provider != "first"  # its streams hide the cause of an error
        self._url = connection.base_url + self._wire.PATH
        proxy = choice.network.proxies.for_url(self._url)
        self._route = f" through {proxy}" if proxy else ""
        self._client: Client | None = None
        account = (connection.origin, choice.key, choice.key_command)
        self._backoff = None if backoffs is None else backoffs[account]

    async def ask(self, prompt: Prompt) -> Reply:
        client, body = await self._connect(), self._body(prompt)
        by_schema = prompt.schema_calls and bool(prompt.tools)
        on_text = prompt.on_text if self._streams and not by_schema else None

        async def send() -> Reply:
            nonlocal on_text
            first, on_text = on_text, None  # only the first try is streamed
            streamed = first and await self._stream(client, body, first)
            return streamed or await self._post(client, body)

        attempt = partial(self._backoff.call, send) if self._backoff else send
        try:
            reply: Reply = await self._policy.call(attempt, once=prompt.once)
        except retries.RequirementError as error:
            self._required.add(error.requirement)
            if self._body(prompt) == body:
                raise
            return await self.ask(prompt)
        except retries.MalformedReplyError as error:
            return Reply(malformed=str(error))
        return schema_calls.read(reply) if by_schema else reply

    async def traits(self) -> Traits:
        """Ask the server for its context size, which each kind of server reports differently."""
        client, connection = await self._connect(), self._connection
        if is_openai_itself(connection.base_url) or connection.base_url == ANTHROPIC_URL:
            return Traits()  # they report none, and the price table has it
        try:
            if connection.provider == "ollama":
                return await _of_ollama(client, connection)
            async with asyncio.timeout(5):
                return await _from_model_list(client, connection)
        except TransientError:
            return Traits(was_down=True)
        except StatusError as error:
            is_down = error.status in (502, 503, 504) or retries.AUTH_OUTAGE.search(error.text)
            return Traits(was_down=bool(is_down))
        except (TimeoutError, LookupError, TypeError, ValueError, AttributeError):
            return Traits()  # not every server reports it

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    async def _connect(self) -> "Client":
        async with self._connecting:  # one login serves all the tasks in flight
            if self._client is None:
                self._client = await self._new_client()
            if self._needs_key and (command := self._choice.key_command):
                self._client.log_in(await fetch_key(command, self._workspace, self._redactor))
                self._needs_key, self._logins = False, self._logins + 1
            return self._client

    async def _new_client(self) -> "Client":
        if fault := self._choice.network.certificates.folder_fault():
            self._policy.announce(f"Warning: {fault}")
        try:
            return await threads.run(partial(_client, self._choice, asyncio.get_running_loop()))
        except UsageError as error:
            raise Pause("model", str(error)) from None

    def _body(self, prompt: Prompt) -> Json:
        """Build the request. A user's setting that is an object is merged with ours."""
        if prompt.schema_calls and prompt.tools:
            prompt = schema_calls.rewrite(prompt)
        if required := self._required:
            schema = None if "no schema" in required else prompt.schema  # the prompt says it too
            prompt = replace(prompt, schema=schema, required=required)
        if "reply after a result" in required:
            prompt = replace(prompt, messages=list(_with_acknowledgements(prompt.messages)))
        body, settings = self._wire.request(prompt, self._connection), self._choice.settings
        if "max_completion_tokens" in settings:  # some servers refuse both limits together
            body.pop("max_tokens", None)
        for name, value in settings.items():
            ours = body.get(name)
            are_objects = isinstance(ours, dict) and isinstance(value, dict)
            body[name] = ours | value if are_objects else value
        return messages.with_thinking_budget(body, settings) if self._wire is messages else body

    async def _stream(
        self, client: "Client", body: Json, on_text: Callable[[str], None]
    ) -> Reply | None:
        """Stream a reply, or return None where a plain request may be made at once instead."""
        began, events = time.monotonic(), list[object]()

        def on_event(event: object) -> None:
            events.append(event)
            on_text(self._redactor.without_shapes().text(self._wire.text_in(event)))

        try:
            with suppress(TransientError, TimeoutError, ValueError):
                async with asyncio.timeout(self._deadline):
                    await client.stream(self._url, body | self._wire.STREAMING, on_event)
        except StatusError as error:
            match failure := self._failure(error, body):
                case Pause(reason="safety" | "credit") | PromptFilteredError():
                    raise failure from None
                case TransientError() if failure.retry_after or error.status == 429:
                    raise failure from None
        with suppress(ValueError, TypeError, RecursionError):
            reply = self._read(json.dumps(self._wire.assembled(events)), began)
            if reply.filtered and reply.output_tokens is None:
                reply.output_tokens = sum(bool(self._wire.text_in(one)) for one in events)
            return reply
        return None

    def _read(self, text: str, began: float) -> Reply:
        known = self._redactor.without_shapes()  # a model may make up a token, as for a test
        reply: Reply = self._wire.reply(body := known.value(json.loads(text)), self._connection)
        reply.text = without_thinking(reply.text, is_whole=not reply.cut_off)
        reply.tier = _tier(body, self._choice.settings)
        reply.seconds, reply.secret = time.monotonic() - began, self._redactor.secret_in(text)
        reply.connection = self._connection
        return reply

    async def _post(self, client: "Client", body: Json, *, may_log_in: bool = True) -> Reply:
        began, logins = time.monotonic(), self._logins
        try:
            async with asyncio.timeout(self._deadline):  # a read timeout restarts with each byte
                raw = await client.post(self._url, body)
        except TimeoutError:
            raise TransientError(f"no reply within {self._deadline:g} s{self._route}") from None
        except StatusError as error:
            failure = self._failure(error, body)
            key_is_refused = error.status == 401 and isinstance(failure, Pause)
            if key_is_refused and may_log_in and self._choice.key_command:
                self._needs_key |= logins == self._logins
                return await self._post(await self._connect(), body, may_log_in=False)
            raise failure from None
        text = raw.decode(errors="replace")
        try:
            return self._read(text, began)
        except (ValueError, RecursionError):
            raise self._failure(StatusError(200, f"not a usable reply: {text}", {}), body) from None

    def _failure(self, error: StatusError, body: Json) -> Exception:
        wait = retries.retry_after(error.headers, self._policy.clock.now())
        text = self._redactor.text(error.text)
        return retries.interpret(error.status, text, wait, body, self._route)


def _tier(reply: Json, settings: Json) -> dict[str, str]:
    """Return the tier that is billed: the one that the reply names, or else the one asked for."""
    sources = (reply, reply.get("usage") or {}, settings)
    found = {key: next(filter(None, (one.get(key) for one in sources)), "auto") for key in _TIERS}
    return {key: str(one) for key, one in found.items() if one not in _USUAL_TIERS}


def _client(choice: Choice, loop: asyncio.AbstractEventLoop) -> "Client":
    """Build the provider's client. Its SDK is slow to import, so that is done only now."""
    if choice.connection.provider == "anthropic":
        from agent.llm.anthropic_client import AnthropicClient

        client: Client = AnthropicClient(choice, loop)
    else:
        from agent.llm import openai_client

        client = openai_client.Client(choice, loop)
    client.log_in(choice.key or "none")
    return client


def _with_acknowledgements(sent: Sequence[Message]) -> Iterator[Message]:
    """Put an assistant message, which may not be empty, between a result and a user message."""
    for place, message in enumerate(sent):
        if message.role == "user" and place and sent[place - 1].role == "tool":
            yield Message(task_id=None, role="assistant", content="I have the result.")
        yield message


async def _of_ollama(client: "Client", connection: Connection) -> Traits:
    root = connection.base_url.removesuffix("/v1")
    names = (connection.model, f"{connection.model}:latest")
    async with asyncio.timeout(300):
        await client.get(f"{root}/api/ps")  # fails unless this is Ollama itself
        # Only a loaded model has a size, and a request with no prompt loads it.
        await client.post(f"{root}/api/generate", {"model": connection.model})
        loaded = json.loads(await client.get(f"{root}/api/ps"))
    model: Any = next((one for one in loaded["models"] if one["name"] in names), {})
    size = _SIZE.fullmatch(model.get("details", {}).get("parameter_size", ""))
    parameters = float(size[1]) * _UNITS[size[2]] if size else None
    return Traits(
        int(model.get("context_length", OLLAMA_DEFAULT)),
        small=parameters is not None and parameters < NATIVE_CALLS_FROM,
        parameters=parameters,
        vision=await _ollama_has_vision(client, root, connection.model),
    )


async def _ollama_has_vision(client: "Client", root: str, model: str) -> bool | None:
    """Ask whether the model takes images, since some versions would drop one in silence."""
    try:
        async with asyncio.timeout(30):
            shown = await client.post(f"{root}/api/show", {"model": model})
        return "vision" in json.loads(shown)["capabilities"]
    except (StatusError, TimeoutError, LookupError, TypeError, ValueError):
        return None


async def _from_model_list(client: "Client", connection: Connection) -> Traits:
    url = f"{connection.base_url}/v1" if connection.provider == "anthropic" else connection.base_url
    if connection.provider == "first":  # .../{cluster}/{framework}/v1 has no list of its own
        url = url.rsplit("/", 2)[0] if "/resource_server/" in url else url
    listing = json.loads(await client.get(f"{url}/models"))
    models = listing["data"] if isinstance(listing, dict) else listing
    by_id = {model.get("id"): model for model in models}
    # OpenRouter does not list routing variants such as `:nitro`.
    model = by_id.get(connection.model) or by_id.get(connection.model.rpartition(":")[0], {})
    model = models[0] if len(models) == 1 else model
    meta = model.get("meta") or {}  # llama.cpp's
    size = (
        model.get("max_model_len")
        or meta.get("n_ctx")
        or model.get("context_length")
        or model.get("max_input_tokens")
        or (model.get("capabilities") or {}).get("context_window_tokens")
    )
    return Traits(int(size) if size else None, parameters=float(meta.get("n_params") or 0) or None)
