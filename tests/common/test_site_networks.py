"""Proxies and certificates, for the model, notifications and the mirror."""

import json
import socket
import ssl
import subprocess
from contextlib import closing

import pytest
import trustme
from internals import Proxies
from scripted import Raw, done
from site_network import SiteProxy, serve_tls, tls_context

from agent import Agent, Pause, UsageError

PASSWORD = "made-up/pass"
LOGIN = "ada:made-up%2Fpass"


@pytest.fixture(autouse=True)
def trusted(monkeypatch):
    monkeypatch.setenv("STAYER_TRUST", "1")


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def proxy():
    with closing(SiteProxy()) as proxy:
        yield proxy


@pytest.fixture
def dead():
    """An address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def site(lab, server, authority, monkeypatch):
    """Moves the scripted server to a URL, and returns its root. Its authority is in ca.pem."""
    monkeypatch.delenv("SSL_CERT_FILE")
    lab.write("ca.pem", authority.cert_pem.bytes())
    server.rule = done()
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *args, **options: resolve("127.0.0.1", *args, **options)
    )

    def move(origin):
        if origin.startswith("https"):
            serve_tls(server, tls_context(authority, "lab.site.test", "127.0.0.1"))
        monkeypatch.setenv("OPENAI_BASE_URL", f"{origin}:{server.server_port}/v1")
        return f"{origin}:{server.server_port}"

    return move


@pytest.mark.parametrize(
    ("scheme", "setting"),
    [
        ("http", "HTTP_PROXY=http://{}"),
        ("http", "http_proxy={}/"),
        ("https", "HTTPS_PROXY=http://{}"),
        ("https", "ALL_PROXY=socks5://{}"),
        ("http", "all_proxy=socks://{}/"),
        ("https", "HTTPS_PROXY=SOCKS5H://{}"),
    ],
)
@pytest.mark.parametrize("place", ["environment", ".env"])
def test_a_model_is_reached_through_a_proxy(lab, site, proxy, monkeypatch, scheme, setting, place):
    site(f"{scheme}://lab.site.test")
    proxy.login = f"ada:{PASSWORD}".encode()
    lines = [setting.format(f"{LOGIN}@{proxy.address}"), "SSL_CERT_FILE=ca.pem"]
    if place == ".env":
        lab.write(".env", "\n".join(lines))
    else:
        for line in lines:
            monkeypatch.setenv(*line.split("="))
    assert lab.run_task().status == "completed" and proxy.hosts == {"lab.site.test"}


def test_a_proxy_can_itself_use_tls(lab, site, proxy, authority):
    site("http://lab.site.test")
    serve_tls(proxy, tls_context(authority, "127.0.0.1"))
    lab.write(".env", f"HTTP_PROXY=https://{proxy.address}\nSSL_CERT_FILE=ca.pem")
    assert lab.run_task().status == "completed" and proxy.hosts == {"lab.site.test"}


@pytest.mark.parametrize("value", ["socks5://{}", "http://{}", "socks4://{}", "http://[{}"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "lab.site.test"])
def test_loopback_and_no_proxy_need_no_working_proxy(lab, site, dead, monkeypatch, value, host):
    site(f"http://{host}")
    monkeypatch.setenv("ALL_PROXY", value.format(dead))
    lab.write(".env", "no_proxy=.site.test")
    assert lab.run_task().status == "completed" and "provider failed" not in lab.said()


def test_the_environment_comes_before_dotenv(lab, site, proxy, dead, monkeypatch):
    site("http://lab.site.test")
    lab.write(".env", f"http_proxy={dead}")
    monkeypatch.setenv("HTTP_PROXY", proxy.address)
    assert lab.run_task().status == "completed" and proxy.hosts == {"lab.site.test"}


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("", "localhost. a.localhost 127.8.0.1 [::1] 0.0.0.0 [::ffff:127.0.0.1]", "localhost.test"),
        ("Site.test", "site.test a.SITE.test site.test.", "mysite.test site.test.other"),
        (".site.test", "site.test a.site.test", "mysite.test"),
        ("a.test; b.test  *.c.test,", "a.test b.test x.c.test", "d.test"),
        ("a.test,*", "b.test 10.0.0.1", ""),
        ("a.test:8000,b.test:80", "a.test:8000 b.test", "a.test b.test:8000"),
        ("http://a.test/", "a.test", "b.test"),
        ("10.1.0.0/16,192.168.0.7", "10.1.9.9 192.168.0.7", "10.2.0.1 192.168.0.70"),
        ("10.*,gpu-*", "10.0.0.1 gpu-07", "110.0.0.1 cpu-07"),
        ("fd00::/8,[2001:db8::1]:81", "[fd00::5] [2001:db8::1]:81", "[2001:db8::1] 10.0.0.1"),
        ("<local>,[,/,.,:,0.1", "", "a.test 10.0.0.1"),
    ],
)
def test_the_forms_of_no_proxy(no_proxy, direct, proxied):
    proxies = Proxies.of({"HTTP_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy})
    hosts = f"{direct} {proxied}".split()
    assert [host for host in hosts if proxies.for_url(f"http://{host}/")] == proxied.split()


def refusal(status):
    return f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n".encode()


@pytest.mark.parametrize(
    ("scheme", "kind", "answer", "reason"),
    [
        ("http", "http", "dead", "provider"),
        ("https", "socks5", "dead", "provider"),
        ("http", "http", refusal(502), "provider"),
        ("http", "http", refusal(403), "login"),
        ("https", "http", refusal(403), "provider"),
        ("https", "socks5", refusal(400), "provider"),
        ("https", "socks5", b"", "provider"),
        ("http", "http", None, "login"),
        ("https", "http", None, "login"),
        ("https", "socks5", None, "login"),
    ],
)
def test_a_failure_names_the_proxy_and_not_its_password(
    lab, site, proxy, dead, clock, monkeypatch, scheme, kind, answer, reason
):
    site(f"{scheme}://lab.site.test")
    proxy.answer, proxy.login = answer, b"someone:else"
    address = dead if answer == "dead" else proxy.address
    monkeypatch.setenv("ALL_PROXY", f"{kind}://ada:pw1@{address}")
    monkeypatch.setenv("STAYER_RETRY_SECONDS", "5")
    outcome = lab.run_task()
    assert (outcome.status, outcome.reason) == ("paused", reason)
    assert f"the proxy {kind}://{address} (ALL_PROXY)" in outcome.detail
    assert "pw1" not in outcome.detail + lab.said()


@pytest.mark.parametrize(
    "value",
    [
        "socks4://ada:pw1@127.0.0.1:1",
        "ftp://127.0.0.1",
        "http://ada:pw1#x@127.0.0.1:1",
        "http://ada:1/pw1@127.0.0.1:1",
        "http://127.0.0.1:port",
        "http://127.0.0.1:99999",
        "http://",
        "my proxy",
    ],
)
def test_a_proxy_that_cannot_be_used_is_refused_by_name(lab, site, monkeypatch, value):
    site("http://lab.site.test")
    monkeypatch.setenv("http_proxy", value)
    with pytest.raises(UsageError, match="http_proxy") as refused:
        lab.run_task()
    assert "pw1" not in str(refused.value) and not lab.dir.exists()


def test_a_redirect_to_a_host_behind_a_bad_proxy_pauses(lab, server, dead, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"socks4://{dead}")
    server.will(Raw(307, "", {"Location": "http://lab.site.test/v1/chat/completions"}))
    outcome = lab.run_task()
    assert outcome.exit_code == 3 and "HTTP_PROXY" in outcome.detail


@pytest.mark.parametrize(
    "lines",
    [
        "SSL_CERT_FILE=~/../work/ca.pem",
        "ssl_cert_file=saved on Windows.pem",
        "SSL_CERT_DIR=gone:certs",
        "SSL_CERT_FILE=other.pem\nSSL_CERT_DIR=certs",
    ],
)
def test_certificates_can_be_set_in_dotenv(lab, site, authority, one_certificate, lines):
    site("https://127.0.0.1")
    pem = authority.cert_pem.bytes()
    lab.write("saved on Windows.pem", b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))
    lab.write("other.pem", one_certificate.read_bytes())
    subprocess.run(["openssl", "rehash", lab.write("certs/ca.pem", pem).parent], check=True)
    lab.write(".env", lines)
    assert lab.run_task().status == "completed"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("SSL_CERT_FILE=gone.pem", "gone.pem, which cannot be read (No such file"),
        ("SSL_CERT_FILE=.", "which is a folder"),
        ("SSL_CERT_FILE=ca.der", "no certificate in PEM form"),
        ("SSL_CERT_FILE=/dev/null", "no certificate in PEM form"),
        ("SSL_CERT_DIR=gone", "gone, which is not a folder"),
        ("SSL_CERT_DIR=ca.pem", "ca.pem, which is not a folder"),
    ],
)
def test_unusable_certificates_are_refused_by_name(lab, site, authority, line, said):
    site("https://127.0.0.1")
    lab.write("ca.der", ssl.PEM_cert_to_DER_cert(authority.cert_pem.bytes().decode()))
    lab.write(".env", line)
    for flags in (lab.one_task(), ["--chat"]):
        ran = lab.cli(*flags)
        assert ran.code == 2 and f"{line.partition('=')[0]} names" in ran.err and said in ran.err
    assert not lab.dir.exists()


def test_a_missing_folder_that_is_not_needed_is_only_mentioned(lab, site):
    lab.write(".env", "SSL_CERT_DIR=gone")
    assert lab.run_task().status == "completed" and "SSL_CERT_DIR names" in lab.said()


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("", 75, "name its file in SSL_CERT_FILE"),
        ("SSL_CERT_FILE=other.pem", 75, "other.pem) holds the authority"),
        ("SSL_CERT_DIR=.", 75, "openssl rehash"),
        ("SSL_CERT_FILE=damaged.pem", 3, "damaged.pem, which holds a damaged certificate"),
    ],
)
def test_an_unverified_server_gets_advice(lab, site, clock, one_certificate, line, code, said):
    site("https://127.0.0.1")
    lab.write("other.pem", one_certificate.read_bytes())
    lab.write("damaged.pem", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    lab.write(".env", line)
    outcome = lab.run_task()
    assert outcome.exit_code == code and said in outcome.detail


@pytest.mark.parametrize(
    ("origin", "lines", "hosts"),
    [
        ("https://lab.site.test", "ALL_PROXY=socks5://{}\nSSL_CERT_FILE=ca.pem", {"lab.site.test"}),
        ("https://127.0.0.1", "HTTPS_PROXY={}\nSSL_CERT_DIR=.", set()),
    ],
)
def test_notifications_follow_the_settings(lab, site, server, proxy, origin, lines, hosts):
    server.pages["/hook"] = {}
    target = site(origin).replace("https", "jsons") + "/hook"
    lab.write(".env", lines.format(proxy.address))
    lab.write("apprise.py", "raise SystemExit('imported from the workspace')")
    lab.plan({"run": "true"})
    lab.run(id="a", plan="plan.json", notify=target)
    assert [json.loads(one)["title"] for one in server.posted] == ["Stayer: a completed (done)"]
    assert proxy.hosts == hosts


def test_a_notification_that_fails_names_the_settings(lab, site, dead):
    lab.write(".env", f"HTTP_PROXY={dead}\nSSL_CERT_FILE=gone.pem")
    lab.plan({"run": "true"})
    assert lab.run(plan="plan.json", notify="json://lab.site.test/hook").status == "completed"
    assert f"Check the proxy http://{dead} (HTTP_PROXY). SSL_CERT_FILE names" in lab.said()


@pytest.fixture
def bucket(lab, site, server, monkeypatch):
    """Lists the agents in an empty bucket at an origin, given the lines of `.env`."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret-key")
    server.pages["/lab?delimiter=%2F&list-type=2"] = Raw(200, "<ListBucketResult/>")

    def listed(origin, lines):
        lab.write(".env", f"AWS_ENDPOINT_URL={site(origin)}\n{lines}")
        return Agent.list(mirror="s3://lab")

    return listed


def test_a_mirror_follows_dotenv(bucket, proxy):
    lines = f"HTTPS_PROXY={proxy.address}\nSSL_CERT_FILE=ca.pem"
    assert bucket("https://lab.site.test", lines) == [] and proxy.hosts == {"lab.site.test"}


@pytest.mark.parametrize("value", ["http://{}", "socks5://{}", "socks4://{}"])
def test_a_mirror_on_loopback_needs_no_working_proxy(bucket, dead, monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value.format(dead))
    assert bucket("http://127.0.0.1", "") == []


@pytest.mark.parametrize(
    ("origin", "lines", "error", "said"),
    [
        ("http://lab.site.test", "HTTP_PROXY={}", Pause, r"through the proxy .* \(HTTP_PROXY\)"),
        ("http://lab.site.test", "ALL_PROXY=socks5://{}", UsageError, "cannot go through SOCKS"),
        ("https://127.0.0.1", "SSL_CERT_FILE=gone.pem", Pause, "SSL_CERT_FILE names .*gone.pem"),
    ],
)
def test_a_mirror_that_fails_names_the_setting(bucket, dead, origin, lines, error, said):
    with pytest.raises(error, match=said):
        bucket(origin, lines.format(dead))
