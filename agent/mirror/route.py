"""The site's proxy and certificates, as obstore's client options."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from agent.errors import UsageError
from agent.network import Network
from agent.network.proxies import Proxy

_UNUSED_PROXY = "http://unused.invalid"


class Route:
    def __init__(self, url: str, variables: Mapping[str, str]) -> None:
        self._endpoint, self._network = _endpoint(url, variables), Network.of(variables)
        self._proxy: Proxy | None = None

    def client_options(self) -> dict[str, str | bytes]:
        """Return obstore's options. Raises ValueError for a proxy that cannot be used."""
        pem = self._network.certificates.pem()
        return self._proxy_options() | ({"root_certificate": pem} if pem else {})

    def note(self, error: Exception) -> str:
        """Name the proxy or the certificates behind an error, since obstore names neither."""
        note = f", through {self._proxy}" if self._proxy else ""
        if "InvalidCertificate" in str(error) or "No CA certificates" in str(error):
            advice = self._network.certificates.advice().rstrip(".")
            note += f". The server's certificate cannot be verified. {advice}"
        return note

    def _proxy_options(self) -> dict[str, str | bytes]:
        proxies, parts = self._network.proxies, urlsplit(self._endpoint)
        if not (listed := proxies.for_scheme(parts.scheme)):
            return {}
        try:
            proxy = proxies.for_url(self._endpoint)
        except UsageError as error:
            raise ValueError(str(error).rstrip(".")) from None
        if proxy and proxy.is_socks:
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
