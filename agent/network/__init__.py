"""A site's proxies and certificates, with one meaning for every HTTP client in Stayer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from agent.network.certificates import Certificates
from agent.network.proxies import Proxies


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
        self.certificates.check(needed=bool(uses_tls))
