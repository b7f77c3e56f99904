"""Carry a sandboxed command's HTTP and HTTPS to the listed hosts, and note what was refused.

The proxy is a few threads of the command's supervisor, so it too outlives the runner and uses the
standard library alone. It listens inside the sandbox's network, and connects from outside it.
"""

import base64
import ctypes
import fcntl
import json
import os
import re
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from io import BufferedReader
from threading import Thread
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from agent.common import hosts
from agent.jobs.bubblewrap import NS_GET_USERNS

SITE_PROXIES = "STAYER_SITE_PROXIES"  # a variable, since a cluster job's order may hold no password
PORT = 61080  # above those that the kernel hands out
CONNECT_SECONDS = 30
BLOCK = 1 << 20
LONGEST_HEAD = 1 << 18
MOST_NAMED = 10  # hosts in a note
_OWN_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_IP_FREEBIND = 15  # the sandbox's loopback may not be up yet
_PROXY_VARIABLE = re.compile(rf"(?i)(\w+_)?(https?|ftp|all|no|config|pip)_proxy|{SITE_PROXIES}")
_OF_ONE_HOP = ("connection:", "keep-alive:", "proxy-", "host:")


class Proxy:
    """Serves one command. Commands share a network, so each proxy has an address of its own."""

    def __init__(self, listed: Sequence[str], env: Mapping[str, str]) -> None:
        self._listed, self._site_proxies = listed, env.get(SITE_PROXIES)
        self._address = socket.inet_ntoa((0x7F800000 + os.getpid()).to_bytes(4))
        self._failures: dict[str, str] = {}  # the cause for each host, or "" if it is not listed
        self._opened = ExitStack()
        # A loopback address that is listed has to come here, and its other ports are sent back.
        names = {hosts.split(host)[0] for host in listed}
        own = ",".join(name for name in _OWN_HOSTS if name not in names)
        url = f"http://{self._address}:{PORT}"
        ours = {"http_proxy": url, "https_proxy": url, "no_proxy": own}
        kept = {n: v for n, v in env.items() if not _PROXY_VARIABLE.fullmatch(n)}
        self.env = kept | ours | {name.upper(): value for name, value in ours.items()}

    def listen(self, pid: int) -> None:
        """Start to serve the network that this process is in."""
        try:
            self._network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            self._opened.callback(os.close, self._network)
            listener = self._opened.enter_context(_socket_in(self._network, socket.AF_INET))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)
            # On loopback, pacing and a long queue of data only waste the processor.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 1 << 17)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            listener.bind((self._address, PORT))
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            self._failures |= dict.fromkeys(self._listed, f"its proxy did not start ({error})")
            return
        accepting = Thread(target=self._accept, args=[listener], daemon=True)
        accepting.start()
        self._opened.callback(accepting.join)
        self._opened.callback(listener.shutdown, socket.SHUT_RDWR)

    def close(self) -> None:
        self._opened.close()

    def note(self) -> str:
        """Say which hosts the command could not reach, and what to do about it."""
        failures = self._failures.copy()
        named = list(failures.items())[:MOST_NAMED]
        said = [f"The sandbox did not reach {host}: {cause}." for host, cause in named if cause]
        if unlisted := sorted({hosts.to_list(host) for host, cause in named if not cause}):
            said.append(
                f"The sandbox refused {', '.join(unlisted)}. Use `hosts` to ask the person, as in "
                f"run_command(hosts={json.dumps(unlisted)}), or they can give --network."
            )
        return " ".join([*said, "More hosts failed."] if len(failures) > MOST_NAMED else said)

    def _accept(self, listener: socket.socket) -> None:
        while listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            with suppress(OSError):
                Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        """Serve one tunnel or one request. Any failure resets the connection, as a firewall does.

        An error page would pass for the download, and a refused CONNECT keeps Hugging Face's
        library from using its cache.
        """
        with client, client.makefile("rb") as asked:
            try:
                first, *headers = _read_head(asked)
                method, target, version = first.split(" ")
                if is_tunnel := method == "CONNECT":
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                url = urlsplit(f"https://{target}" if is_tunnel else target)
                server, login = self._connect(url, is_tunnel)
                with server, server.makefile("rb") as answered:
                    server.settimeout(None)
                    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    if not is_tunnel:
                        host = url.netloc.rpartition("@")[2]
                        path = target.partition(url.netloc)[2].removeprefix("/")
                        line = f"{method} {'' if login is None else f'http://{host}'}/{path}"
                        own = f"Host: {host}", *(login or ())
                        server.sendall(_last_head(f"{line} {version}", headers, *own))
                    _exchange(client, asked, server, answered, None if is_tunnel else headers)
            except (OSError, ValueError):
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def _connect(self, url: SplitResult, is_tunnel: bool) -> tuple[socket.socket, list[str] | None]:
        """Connect to a host. If that is by a site's proxy, also return the headers for that."""
        host = hosts.host_of(url.geturl())
        (name, port), cause = hosts.split(host), ""
        address = hosts.address_of("127.0.0.1" if name == "localhost" else name)
        is_listed = hosts.is_listed(host, self._listed)
        self._failures.pop(host, None)
        if address and address.is_loopback and not (is_listed and name != "localhost"):
            own = _socket_in(self._network, socket.AF_INET6 if ":" in name else socket.AF_INET)
            if not own.connect_ex((str(address), port)):
                return own, None
            own.close()
        try:
            if is_listed and (site := self._site_proxy(f"{url.scheme}://{host}")):
                return _through(site, host, is_tunnel)
            if is_listed:
                return _first_to_answer(hosts.resolve(host), port), None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        self._failures[host] = cause
        raise ConnectionError

    def _site_proxy(self, url: str) -> SplitResult | None:
        if not self._site_proxies:
            return None
        from agent.common import errors, network  # slow to import, so only where they are needed

        listed, exempt = json.loads(self._site_proxies)
        try:
            site = network.Proxies(tuple(network.Proxy(*one) for one in listed), exempt).for_url(
                url
            )
        except errors.UsageError as error:
            raise ValueError(error) from None
        if site and site.scheme != "http":
            raise ValueError(f"it can use only an http:// proxy, and not {site}")
        return urlsplit(site.url) if site else None


def _socket_in(network: int, family: int) -> socket.socket:
    """Make a socket in a sandbox's network. A child does it, since no process can come back out."""
    ours, theirs = socket.socketpair()
    setns = ctypes.CDLL(None).setns
    with ours:
        with theirs:
            if not (child := os.fork()):
                try:
                    if not (setns(fcntl.ioctl(network, NS_GET_USERNS), 0) or setns(network, 0)):
                        socket.send_fds(theirs, [b"."], [socket.socket(family).detach()])
                finally:
                    os._exit(0)
        descriptors = socket.recv_fds(ours, 1, 1)[1]
    os.waitpid(child, 0)
    if not descriptors:
        raise OSError("the sandbox's network cannot be entered")
    return socket.socket(fileno=descriptors[0])


def _first_to_answer(addresses: list[str], port: int) -> socket.socket:
    for address in addresses[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), CONNECT_SECONDS / len(addresses))
    return socket.create_connection((addresses[-1], port), CONNECT_SECONDS)


def _through(site: SplitResult, host: str, is_tunnel: bool) -> tuple[socket.socket, list[str]]:
    """Connect by a site's proxy, which resolves the name, as it may be alone in knowing it."""
    login = base64.b64encode(unquote_to_bytes(f"{site.username}:{site.password or ''}")).decode()
    headers = [f"Proxy-Authorization: Basic {login}"] if site.username else []
    server = socket.create_connection((site.hostname, site.port or 80), CONNECT_SECONDS)
    if is_tunnel:
        server.sendall(_head(f"CONNECT {host} HTTP/1.1", f"Host: {host}", *headers))
        with server.makefile("rb", buffering=0) as answer:
            status = _read_head(BufferedReader(answer, 1))[0].partition(" ")[2]
        if not status.startswith("2"):
            server.close()
            raise ConnectionError(f"the site's proxy answered {status[:100]!r}")
    return server, headers


def _exchange(
    client: socket.socket,
    asked: BufferedReader,
    server: socket.socket,
    answered: BufferedReader,
    headers: list[str] | None,
) -> None:
    """Pass data both ways. After a request's `headers`, only its own body goes to the server."""

    def upload() -> None:
        with suppress(OSError, ValueError):
            if headers is None:
                _copy_all(asked, server)
            else:
                _copy_body(asked, server, "\n".join(headers).lower())
                while asked.read1(BLOCK):  # a second request could be for another host
                    pass
        with suppress(OSError):
            server.shutdown(socket.SHUT_WR)

    uploading = Thread(target=upload, daemon=True)
    uploading.start()
    try:
        if headers is not None:
            while re.match(r"\S+ 1", (head := _read_head(answered))[0]):  # as 100 Continue
                client.sendall(_head(*head))
            client.sendall(_last_head(head[0], head[1:]))
        _copy_all(answered, client)
        client.shutdown(socket.SHUT_WR)
    except (OSError, ValueError):
        client.shutdown(socket.SHUT_RD)  # which ends the upload
        raise
    finally:
        uploading.join()


def _read_head(source: BufferedReader) -> list[str]:
    lines, left = list[str](), LONGEST_HEAD
    while (line := source.readline(left)).endswith(b"\n") and b"\r" not in line[:-2]:
        if lines and line in (b"\r\n", b"\n"):
            return lines
        lines.append(line.rstrip(b"\r\n").decode("latin-1"))
        left -= len(line)
    raise ValueError("it sent no HTTP")


def _head(*lines: str) -> bytes:
    return "\r\n".join((*lines, "", "")).encode("latin-1")


def _last_head(first: str, headers: list[str], *own: str) -> bytes:
    """Make the head of a connection's last message."""
    kept = (one for one in headers if not one.lower().startswith(_OF_ONE_HOP))
    return _head(first, *own, *kept, "Connection: close")


def _copy_body(source: BufferedReader, target: socket.socket, headers: str) -> None:
    def copy(size: int) -> None:
        while size > 0 and (data := source.read1(min(size, BLOCK))):
            target.sendall(data)
            size -= len(data)

    if re.search(r"^transfer-encoding:.*chunked\s*$", headers, re.M):
        while size := int(source.readline(1000).partition(b";")[0], 16):
            target.sendall(b"%x\r\n" % size)
            copy(size + 2)
        target.sendall(b"0\r\n\r\n")
    elif length := re.search(r"^content-length:\s*(\d+)", headers, re.M):
        copy(int(length[1]))


def _copy_all(source: BufferedReader, target: socket.socket) -> None:
    """Copy what is buffered, and then let the kernel move the rest."""
    target.sendall(source.read1(BLOCK))
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing):
        with suppress(OSError):
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, BLOCK)
        while size := os.splice(source.fileno(), writing, BLOCK):
            while size:
                size -= os.splice(reading, target.fileno(), size)
