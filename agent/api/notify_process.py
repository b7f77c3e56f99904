"""Send a notification through a site's proxy, or with its certificates.

Apprise takes these from the environment alone, which belongs to the program that embeds Stayer.
So it runs in a process of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from agent.network import Network
from agent.network.certificates import Certificates

DEADLINE = 120
_SEND = """
import apprise, json, sys
url, message = json.load(sys.stdin)
sys.exit(not apprise.Apprise(url).notify(**message))
"""


def send_from_process(
    url: str, message: Mapping[str, str], network: Network, direct: list[str]
) -> bool:
    """Send a message, and return whether it arrived. The `direct` hosts bypass the proxy."""
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    if "*" not in network.proxies.no_proxy:
        env |= {f"{proxy.kind}_proxy": proxy.url for proxy in network.proxies.listed}
    env["no_proxy"] = ",".join(direct + network.proxies.exemptions())
    with tempfile.NamedTemporaryFile(suffix=".pem") as bundle:
        if pem := network.certificates.pem():
            bundle.write(_usual_authorities() + b"\n" + pem)
            bundle.flush()
            env["REQUESTS_CA_BUNDLE"] = env["SSL_CERT_FILE"] = bundle.name
        sent = subprocess.run(
            [sys.executable, "-P", "-c", _SEND],  # -P: nothing is imported from the workspace
            input=json.dumps([url, message]).encode(),  # `ps` would show an argument
            env=env,
            capture_output=True,
            timeout=DEADLINE,
            start_new_session=True,  # Ctrl+C is for the run
        )
    return sent.returncode == 0


def _usual_authorities() -> bytes:
    """Return the certificates that Apprise trusts by default, which a public service needs."""
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    path = Path(named or DEFAULT_CA_BUNDLE_PATH)
    return Certificates(path, (path,)).pem()  # a file or a folder
