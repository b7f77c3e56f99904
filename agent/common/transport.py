"""Send httpx2's requests as a `Network` says. Import and build this in a thread: both are slow."""

import os
import re
import socket
import ssl
from contextlib import suppress
from functools import lru_cache

import httpx2

from agent.common.errors import UsageError
from agent.common.network import Certificates, Network, Proxy

# A NAT forgets a connection that is silent while a model thinks, so it is probed each minute.
_IDLE = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", 0)  # Linux, macOS
_KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, _IDLE, 60),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 60),
]
# httpcore2 gives a refused login no type of its own.
_LOGIN_REFUSED = re.compile(r"407 |Invalid username/password|Requested .* from proxy server")


class ProxyLoginError(httpx2.ProxyError):
    pass


class Transport(httpx2.AsyncBaseTransport):
    """Sends each request by its proxy, which errors name. A bad setting raises UsageError."""

    def __init__(self, network: Network, limits: httpx2.Limits | None = None) -> None:
        self._network, self._limits = network, limits or httpx2.Limits()
        self._tls = tls_context(network.certificates)
        self._route(None)  # imports httpcore2 here, and not on the loop
        self._routes: dict[Proxy | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        proxies = self._network.proxies
        proxy = proxies.for_url(str(request.url)) if proxies.listed else None
        if proxy not in self._routes:
            self._routes[proxy] = self._route(proxy)
        try:
            response = await self._routes[proxy].handle_async_request(request)
        except httpx2.TransportError as error:
            raise self._explained(error, proxy) from None
        except Exception as error:
            if not (proxy and proxy.scheme == "socks5h") or isinstance(error, ssl.SSLError):
                raise
            # httpcore2 lets the errors of its SOCKS parser through.
            raise httpx2.ProxyError(f"{proxy} gave no SOCKS5 answer ({error})") from None
        if proxy and response.status_code == 407:
            await response.aclose()
            raise self._explained(httpx2.ProxyError(f"407 {response.reason_phrase}"), proxy)
        return response

    async def aclose(self) -> None:
        for route in self.take_routes():
            await route.aclose()

    def take_routes(self) -> list[httpx2.AsyncHTTPTransport]:
        """Hand over the open connections, to be closed. A later request opens new ones."""
        routes, self._routes = self._routes, {}
        return list(routes.values())

    def _route(self, proxy: Proxy | None) -> httpx2.AsyncHTTPTransport:
        through = None
        if proxy:
            tls = self._tls if proxy.scheme == "https" else None
            try:
                through = httpx2.Proxy(proxy.url, ssl_context=tls)
            except httpx2.InvalidURL:
                raise UsageError(f"Cannot use {proxy}: its address is not valid.") from None
        return httpx2.AsyncHTTPTransport(
            verify=self._tls, limits=self._limits, proxy=through, socket_options=_KEEP_ALIVE
        )

    def _explained(self, error: httpx2.TransportError, proxy: Proxy | None) -> Exception:
        cause = str(error) or type(error).__name__
        if proxy and isinstance(error, httpx2.ProxyError) and _LOGIN_REFUSED.match(cause):
            return ProxyLoginError(
                f"The login was refused by {proxy}: {cause.rstrip('.')}. "
                "Give it in the proxy's URL, as USER:PASSWORD@HOST."
            )
        cause += f", through {proxy}" if proxy else ""
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            cause += f". {self._network.certificates.advice().rstrip('.')}"
        return type(error)(cause)


def tls_context(certificates: Certificates) -> ssl.SSLContext:
    changed_at = None
    with suppress(OSError):
        changed_at = certificates.file and certificates.file.stat().st_mtime_ns
    try:
        return _load(certificates, changed_at, os.environ.get("SSLKEYLOGFILE"))
    except ssl.SSLError as error:
        raise UsageError(
            f"SSL_CERT_FILE names {certificates.file}, which holds a damaged certificate "
            f"({error.reason or error})."
        ) from None
    except OSError as error:
        fault = certificates.file_fault() or f"Cannot write to SSLKEYLOGFILE: {error.strerror}."
        raise UsageError(fault) from None


@lru_cache(4)
def _load(certificates: Certificates, *_cache_key: object) -> ssl.SSLContext:
    if certificates == Certificates():
        return httpx2.create_ssl_context(trust_env=False)
    folders = os.pathsep.join(map(str, certificates.folders)) or None
    file = certificates.file and str(certificates.file)
    return ssl.create_default_context(cafile=file, capath=folders)
