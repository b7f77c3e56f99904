"""Reach an object store or a folder through obstore. Every call here blocks."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from agent.common.errors import Pause, UsageError, missing_extra
from agent.common.fs import PathLike
from agent.common.network import Network, Proxy
from agent.common.text import one_line

# In seconds. obstore's read timeout also runs while a request's body is sent, so it cannot tell a
# slow upload from a stalled one. A large upload goes in parts instead, each with its own deadline.
STALL_SECONDS = 30
PART_SECONDS = 600
DOWNLOAD_SECONDS = 86_400
SMALL_BYTES = 256_000  # what is sent within STALL_SECONDS on any link that sends a part in time
_Use = Literal["small", "download", "upload"]
# obstore reads the environment itself; these are passed on so that `.env` can hold them too.
_SETTINGS = {
    "s3": "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_REGION AWS_DEFAULT_REGION "
    "AWS_ENDPOINT AWS_ENDPOINT_URL",
    "gs": "GOOGLE_SERVICE_ACCOUNT GOOGLE_SERVICE_ACCOUNT_KEY GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_SAS_KEY",
}
_URL = re.compile(r"(\w+)://(.*)", re.DOTALL)
_REFUSAL = re.compile(r"status code: (40[134] [A-Za-z ]+)")  # a listing raises only GenericError
_UNUSED_PROXY = "http://unused.invalid"


class UnreachableError(Exception):
    """A request to the mirror failed."""


class _UnusableError(UnreachableError):
    """The place or the keys are wrong, which waiting does not mend."""


class Bucket:
    def __init__(self, url: str, variables: Mapping[str, str], *, make: bool = False) -> None:
        try:
            from obstore import exceptions, store
        except ModuleNotFoundError:
            raise missing_extra("--mirror", "mirror") from None
        self.url, self._variables, self._make = url, variables, make
        self._obstore, self._errors = store, exceptions
        self._network = Network.of(variables)
        self._proxy: Proxy | None = None
        self._stores: dict[_Use, Any] = {}

    def get(self, key: str) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError, self._errors.NotFoundError):
            return bytes(self._store("download").get(key).bytes())
        return None

    def download(self, key: str) -> Iterator[bytes]:
        with self._reaching():
            yield from map(bytes, self._store("download").get(key).stream(SMALL_BYTES))

    def put(self, key: str, data: bytes | Path) -> None:
        with self._reaching():
            size = len(data) if isinstance(data, bytes) else data.stat().st_size
            store = self._to_write(key, "upload" if size > SMALL_BYTES else "small")
            store.put(key, data, max_concurrency=1)  # so that a part has the link to itself

    def create(self, key: str, data: bytes) -> bool:
        """Write a key only if it is free. Return False if it is taken."""
        with self._reaching(), suppress(self._errors.AlreadyExistsError):
            self._to_write(key, "small").put(key, data, mode="create")
            return True
        return False

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._reaching(), suppress(FileNotFoundError, self._errors.NotFoundError):
                self._store().delete(key)

    def keys(self, prefix: str) -> list[str]:
        """List the keys under a prefix, relative to it."""
        with self._reaching():
            found = (one["path"] for batch in self._store().list(prefix) for one in batch)
            return [key.removeprefix(f"{prefix}/") for key in found]

    def folders(self) -> list[str]:
        with self._reaching():
            return list(self._store().list_with_delimiter()["common_prefixes"])

    def _to_write(self, key: str, use: _Use) -> Any:
        """Return the store for a write. In a folder, an agent's part is first made private."""
        store = self._store(use)
        if not _URL.fullmatch(self.url):
            Path(self.url, key.partition("/")[0]).mkdir(mode=0o700, parents=True, exist_ok=True)
        return store

    def _store(self, use: _Use = "small") -> Any:
        try:
            if use not in self._stores:
                self._stores[use] = self._open(use)
            return self._stores[use]
        except (self._errors.BaseError, OSError, ValueError) as error:
            raise _UnusableError(self._explain(error)) from None

    def _open(self, use: _Use) -> Any:
        url, variables = self.url, self._variables
        if not (parts := _URL.fullmatch(url)):
            if self._make:
                Path(url).mkdir(mode=0o700, parents=True, exist_ok=True)
            if not Path(url).is_dir():
                raise ValueError("there is no such folder")
            return self._obstore.LocalStore(url)
        names = set(_SETTINGS[parts[1]].split()) - os.environ.keys()
        config: Any = {name: variables[name] for name in names if name in variables}
        endpoint = variables.get("AWS_ENDPOINT_URL") or variables.get("AWS_ENDPOINT", "")
        seconds = {"small": STALL_SECONDS, "upload": PART_SECONDS, "download": DOWNLOAD_SECONDS}
        client: Any = {"connect_timeout": "5s", "timeout": timedelta(seconds=seconds[use])}
        client |= {"allow_http": endpoint.startswith("http://"), **self._proxy_options()}
        if pem := self._network.certificates.pem():
            client["root_certificate"] = pem
        if use == "download":
            client["read_timeout"] = timedelta(seconds=STALL_SECONDS)
        # A long transfer is worth a retry late in its course. obstore advises under five minutes.
        retry_within = timedelta(seconds=10 if use == "small" else 240)
        retry: Any = {"max_retries": 2, "retry_timeout": retry_within}
        return self._obstore.from_url(url, config=config, client_options=client, retry_config=retry)

    def _proxy_options(self) -> dict[str, str]:
        """Return obstore's options for the site's proxy. Raise ValueError if it is unusable."""
        proxies, parts = self._network.proxies, urlsplit(_endpoint(self.url, self._variables))
        if not (listed := proxies.for_scheme(parts.scheme)):
            return {}
        try:
            proxy = proxies.for_url(parts.geturl())
        except UsageError as error:
            raise ValueError(str(error).rstrip(".")) from None
        if proxy and proxy.scheme == "socks5h":
            raise ValueError(
                f"a mirror cannot go through SOCKS, as in {proxy}; set an HTTP proxy in "
                f"{parts.scheme.upper()}_PROXY, or add {parts.hostname} to NO_PROXY"
            )
        self._proxy = proxy
        # Only with a `proxy_url` does obstore leave the environment's proxies alone. It may still
        # need that proxy to fetch credentials.
        exempt = proxies.exemptions() + ([] if proxy else [parts.hostname or ""])
        url = _UNUSED_PROXY if listed.fault else listed.url
        return {"proxy_url": url, "proxy_excludes": ",".join(exempt)}

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (self._errors.BaseError, OSError) as error:
            if refusal := _REFUSAL.search(str(error)):
                code = re.search(r"<Code>(\w+)</Code>", str(error))
                cause = self._explain(error, f"the server says {code[1] if code else refusal[1]}")
                raise _UnusableError(f"{cause}; check the bucket's name and the keys") from None
            raise UnreachableError(self._explain(error)) from None

    def _explain(self, error: Exception, cause: str = "") -> str:
        """Describe an error, with the proxy or the certificates behind it, which obstore omits."""
        cause = cause or one_line(str(error).partition("\n\nDebug source")[0], 300)
        if self._proxy:
            cause += f", through {self._proxy}"
        if "InvalidCertificate" in str(error) or "No CA certificates" in str(error):
            advice = self._network.certificates.advice().rstrip(".")
            cause += f". The server's certificate cannot be verified. {advice}"
        return cause


@contextmanager
def must_reach(url: str) -> Iterator[None]:
    """End the run at a failure of the mirror: with a pause, or an error if it is unusable."""
    try:
        yield
    except _UnusableError as error:
        raise UsageError(f"Cannot use the mirror {url}: {error}.") from None
    except UnreachableError as error:
        raise Pause("mirror", f"Cannot reach the mirror {url}: {error}") from None


def mirror_url(given: PathLike) -> str:
    """Check a mirror's URL and return its stored form, in which a folder's path is absolute."""
    text = os.fspath(given).strip()
    url = _URL.fullmatch(text)
    if text == "off":
        return text
    if not url or url[1] == "file":
        return str(Path(url[2] if url else text).expanduser().resolve())
    if url[1] not in _SETTINGS or not url[2] or re.search("[@?]", url[2]):
        raise UsageError(
            "--mirror takes s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or a folder. "
            "Keys go in the environment or .env, and not in the URL."
        )
    return text.rstrip("/")


def _endpoint(url: str, variables: Mapping[str, str]) -> str:
    def first(*names: str, default: str = "") -> str:
        return next((variables[name] for name in names if name in variables), default)

    if url.startswith("gs:"):
        return "https://storage.googleapis.com"
    if url.startswith("az:"):
        usual = f"https://{first('AZURE_STORAGE_ACCOUNT_NAME')}.blob.core.windows.net"
        return first("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", default=usual)
    region = first("AWS_REGION", "AWS_DEFAULT_REGION", default="us-east-1")
    usual = f"https://s3.{region}.amazonaws.com"
    return first("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", default=usual)
