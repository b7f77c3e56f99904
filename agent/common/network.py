"""Read a site's proxies and certificates, with one meaning for every HTTP client in Stayer.

httpx2's own rules cannot serve. They read only the real environment, send loopback through the
proxy, and know neither spaces nor patterns such as `gpu-*` in NO_PROXY.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit

from agent.common.errors import UsageError

_LOOPBACK = ("localhost", "127.0.0.0/8", "::1", "0.0.0.0", "::")
_KINDS = ("http", "https", "all", "no")
# GNOME writes socks://. The proxy always resolves names, as it may be alone in knowing them.
_SCHEMES = {"http": "http", "https": "https"} | dict.fromkeys(
    ("socks", "socks5", "socks5h"), "socks5h"
)
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d{1,5})")
LARGEST_BUNDLE = 10_000_000
_PEM = re.compile(rb"-----BEGIN ((?:TRUSTED |X509 )?CERTIFICATE)-----[^-]+-----END \1-----")


@dataclass(frozen=True)
class Proxy:
    """Holds one proxy variable, whose value is checked only once a URL needs it."""

    kind: str  # "http", "https" or "all"
    value: str = field(repr=False)  # it may hold a password
    variable: str  # as the user spelt it

    def __str__(self) -> str:
        return f"the proxy {self._written_scheme}://{self._address} ({self.variable})"

    @property
    def scheme(self) -> str:
        return _SCHEMES.get(self._written_scheme, self._written_scheme)

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.value.split('://', 1)[-1]}"

    @property
    def _written_scheme(self) -> str:
        return found[1].lower() if (found := re.match(r"(\w+)://", self.value)) else "http"

    @property
    def _address(self) -> str:
        return self.value.rpartition("@")[2].split("://", 1)[-1].rstrip("/")

    @property
    def fault(self) -> str | None:
        if self._written_scheme not in _SCHEMES:
            return (
                f"Cannot use {self}: only http, https and socks5 proxies are supported. "
                "Change it, or add the server to NO_PROXY."
            )
        with suppress(ValueError):
            parts = urlsplit(self.url)
            is_login_split = "@" in parts.path + parts.query + parts.fragment
            is_one_word = self.value.isprintable() and " " not in self._address
            if parts.hostname and parts.port != 0 and is_one_word and not is_login_split:
                parts.hostname.encode("idna")
                return None
        return (  # the value is not shown: it is unclear which part is the password
            f"{self.variable} is not a usable URL. Write it as http://HOST:PORT or "
            "http://USER:PASSWORD@HOST:PORT, with any / ? or # in the login percent-encoded."
        )


@dataclass(frozen=True)
class Proxies:
    listed: tuple[Proxy, ...] = ()  # ALL_PROXY is last
    no_proxy: tuple[str, ...] = ()

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "Proxies":
        from urllib.request import getproxies, getproxies_environment  # slow to import

        names = {kind: f"{kind.upper()}_PROXY" for kind in _KINDS}
        from_files = {
            kind: variables[name]
            for kind, name in names.items()
            if name in variables and not os.environ.get(name) and name.lower() not in os.environ
        }
        found = (from_files | getproxies_environment()) or getproxies()  # then macOS's own
        values = {kind: found.get(kind, "").strip() for kind in _KINDS}
        no_proxy = tuple(re.findall(r"[^,;\s]+", values.pop("no").lower()))
        names |= {kind: name.lower() for kind, name in names.items() if os.getenv(name.lower())}
        listed = (Proxy(kind, value, names[kind]) for kind, value in values.items() if value)
        return cls(tuple(listed), no_proxy)

    def for_url(self, url: str) -> Proxy | None:
        """Return the proxy for a URL, or raise UsageError if that proxy cannot be used."""
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        proxy = self.for_scheme(parts.scheme)
        if proxy is None or self.exempts(parts.hostname or "", port):
            return None
        if fault := proxy.fault:
            raise UsageError(fault)
        return proxy

    def for_scheme(self, scheme: str) -> Proxy | None:
        return next((proxy for proxy in self.listed if proxy.kind in (scheme, "all")), None)

    def exempts(self, host: str, port: int | None) -> bool:
        """Return whether a host is reached directly, as loopback always is."""
        host = host.lower().strip("[]").rstrip(".")
        return any(_covers(entry, host, port) for entry in (*_LOOPBACK, *self.no_proxy))

    def exemptions(self) -> list[str]:
        """List the exempt hosts for a library that reads NO_PROXY itself, and knows no `*.`."""
        return [*_LOOPBACK, *(entry.removeprefix("*.") for entry in self.no_proxy)]


@dataclass(frozen=True)
class Certificates:
    """Holds the certificate authorities that SSL_CERT_FILE and SSL_CERT_DIR name."""

    file: Path | None = None
    folders: tuple[Path, ...] = ()

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "Certificates":
        file, folders = variables.get("SSL_CERT_FILE"), variables.get("SSL_CERT_DIR", "")
        listed = filter(None, folders.split(os.pathsep))  # as OpenSSL reads it
        return cls(_path(file) if file else None, tuple(map(_path, listed)))

    def fault(self) -> str | None:
        return self.file_fault() or self.folder_fault()

    def folder_fault(self) -> str | None:
        if not self.folders or any(map(os.path.isdir, self.folders)):
            return None
        named = os.pathsep.join(map(str, self.folders))
        return f"SSL_CERT_DIR names {named}, which is not a folder. Correct it, or unset it."

    def advice(self) -> str:
        """Say what to do when a server's certificate could not be verified."""
        if fault := self.fault():
            return fault
        if self.file:
            return f"Check that SSL_CERT_FILE ({self.file}) holds the authority that signed it."
        if self.folders:
            return "Check that SSL_CERT_DIR holds its authority, and run `openssl rehash` there."
        return "If your site has its own certificate authority, name its file in SSL_CERT_FILE."

    def pem(self) -> bytes:
        """Join every certificate that can be read, for a library that takes one bundle."""
        paths = [self.file] if self.file else []
        for folder in self.folders:
            with suppress(OSError):
                paths += filter(Path.is_file, folder.iterdir())
        found: dict[bytes, None] = {}
        for path in paths:
            with suppress(OSError):
                found |= dict.fromkeys(_certificates_in(path))
        return b"".join(found)

    def file_fault(self) -> str | None:
        if not self.file:
            return None
        named = f"SSL_CERT_FILE names {self.file}"
        try:
            if _certificates_in(self.file):
                return None
        except IsADirectoryError:
            return f"{named}, which is a folder. Name a folder in SSL_CERT_DIR."
        except OSError as error:
            return f"{named}, which cannot be read ({error.strerror}). Correct it, or unset it."
        return (
            f"{named}, which holds no certificate in PEM form. "
            "To convert one from DER, use `openssl x509 -inform der`."
        )


@dataclass(frozen=True)
class Network:
    proxies: Proxies = field(default_factory=Proxies)
    certificates: Certificates = field(default_factory=Certificates)

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "Network":
        """Read the settings from the variables of the environment and of `.env`."""
        return cls(Proxies.of(variables), Certificates.of(variables))

    def check(self, url: str) -> None:
        """Raise UsageError for a setting that would fail every request to this URL."""
        proxy = self.proxies.for_url(url)
        uses_tls = url.lower().startswith("https:") or (proxy and proxy.scheme == "https")
        own = self.certificates
        # A missing folder matters only if there is nothing else to verify the server with.
        if fault := own.file_fault() if own.file else uses_tls and own.folder_fault():
            raise UsageError(fault)


def _covers(entry: str, host: str, port: int | None) -> bool:
    entry = entry.split("://", 1)[-1].rstrip("/")
    if with_port := _WITH_PORT.fullmatch(entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    entry = entry.replace("[", "").replace("]", "").removeprefix("*.").strip(".")
    if "*" in entry:
        return fnmatchcase(host, entry)
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host}".endswith(f".{entry}")
    with suppress(ValueError):
        return (getattr(address, "ipv4_mapped", None) or address) in ip_network(entry, strict=False)
    return False


def _path(text: str) -> Path:
    """Make a path absolute. A `~` is expanded here, since no shell has read `.env`."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def _certificates_in(path: Path) -> list[bytes]:
    with path.open("rb") as file:
        return [found[0] + b"\n" for found in _PEM.finditer(file.read(LARGEST_BUNDLE))]
