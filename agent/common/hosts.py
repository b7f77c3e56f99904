"""Decide which hosts an agent may reach, by one rule for commands and for fetch_url.

A host is written `name`, `*.name` or `address:port`, and a name may have a port too. The supervisor
imports this file, so it needs no library for a host in ASCII.
"""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

_HOST = re.compile(r"(\[[\da-f:.]+\]|[^:]*)(?::([^:]*))?")
_NAME = re.compile(r"(\*\.)?([\w-]{1,63}\.){0,126}(?!\d+$|-)[\w-]{1,63}", re.ASCII)
_MISTAKES = (
    (r"://|[/?#@]", "it is a URL or a path. Write only the host, as in example.org"),
    (r"[,;\s]", "it has a comma or a space. Give each host by itself"),
    (r"^\*(:|$)", "a wildcard needs a name, as in *.example.org. Bare --network allows all"),
    (r"^[^[]*:.*:", "an IPv6 address needs brackets and a port, as in [2001:db8::1]:443"),
)


def parse_host(text: str) -> str:
    """Return a host in its one spelling, or raise ValueError with what to write instead."""
    fault = next((said for mistake, said in _MISTAKES if re.search(mistake, text[:1000])), None)
    parts = _HOST.fullmatch(text.lower())
    name, port = (_in_ascii(parts[1]).removesuffix("."), parts[2]) if parts else ("", None)
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        fault = fault or "a port is a number from 1 to 65535"
    if address := address_of(name):
        name = f"[{address}]" if address.version == 6 else str(address)
        fault = fault or (None if port else f"an address needs its port, as in {name}:443")
    elif not _NAME.fullmatch(name):
        fault = fault or "write example.org, *.example.org or 192.0.2.1:8080"
    if fault:
        raise ValueError(f"{text[:100]!r} is not a host: {fault}")
    return f"{name}:{int(port)}" if port else name


def host_of(url: str) -> str:
    """Return the host and port that a URL leads to, or raise ValueError."""
    if not (parts := re.match(r"(https?)://(?:[^/?#]*@)?([^/?#*]+)(?![^/?#])", url, re.I)):
        raise ValueError("it must begin with http:// or https:// and a host")
    usual_port = ":443" if parts[1].lower() == "https" else ":80"
    return parse_host(parts[2] if re.search(r":[^]]*$", parts[2]) else parts[2] + usual_port)


def split(host: str) -> tuple[str, int]:
    """Return a host's name or address, and its port or 0."""
    name, _, port = host.rpartition(":") if ":" in host else (host, "", "0")
    return name.strip("[]"), int(port)


def to_list(host: str) -> str:
    """Return what a person would list to allow a host: its name, or its address and port."""
    return host if address_of(name := split(host)[0]) else name


def is_localhost(host: str) -> bool:
    """Return whether a name always means this machine, so that listing it would not help."""
    return f".{split(host)[0]}".endswith(".localhost")


def is_listed(host: str, listed: Iterable[str]) -> bool:
    name, port = split(host)
    return any(
        (name == pattern or (pattern.startswith("*.") and name.endswith(pattern[1:])))
        and only_port in (0, port)
        for pattern, only_port in map(split, listed)
    )


def resolve(host: str) -> list[str]:
    """Return the addresses to connect to. A second look-up of the name might give others."""
    name, port = split(host)
    if address_of(name):
        return [name]
    found = [str(one[4][0]) for one in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)]
    if local := next(filter(is_local, found), None):
        shown = f"[{local}]" if ":" in local else local
        raise OSError(
            f"it resolves to {local}, which is this machine or link-local. "
            f"Only {shown}:{port} allows that"
        )
    return found


def is_local(text: str) -> bool:
    """Return whether an address is link-local, or one of this machine's. This sends nothing."""
    address = address_of(text)
    if not address or address.is_loopback or address.is_link_local or address.is_unspecified:
        return True
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    with suppress(OSError), socket.socket(family) as trial:
        trial.bind((str(address), 0))
        return True
    return False


def address_of(name: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        address = ip_address(name.strip("[]"))
        return getattr(address, "ipv4_mapped", None) or address
    return None


def _in_ascii(name: str) -> str:
    if name.isascii():
        return name
    with suppress(UnicodeError, ImportError):  # the supervisor has no packages
        import idna  # Python's own codec has the older rules, which make another name of straße

        wildcard = "*." if name.startswith("*.") else ""
        return wildcard + idna.encode(name.removeprefix(wildcard), uts46=True).decode()
    return ""
