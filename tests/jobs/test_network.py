"""--network HOST on the real bubblewrap, with real clients, and servers of our own on loopback."""

import os
import signal
import subprocess
import sys
import zipfile
from contextlib import closing

import psutil
import pytest
import trustme
from edits import sh
from internals import is_listed, is_local, parse_host
from lab import until
from scripted import call, done
from site_network import SiteProxy, tls_context
from web_site import WebSite

from agent import Agent

confined = pytest.mark.slow  # these need bubblewrap
FLAGS = ("--id", "a", "--plan", "plan.json", "--sandbox")
SERVE = f"{sys.executable} -m http.server -b 127.0.0.1 8000"
UNTIL_UP = "until curl -s 127.0.0.1:8000/mine; do sleep 0.05; done"


@pytest.fixture
def sites(lab, server, monkeypatch):
    authority, made, folder = trustme.CA(), [], lab.scratch / "site"
    folder.mkdir()
    authority.cert_pem.write_to_path(pem := lab.scratch / "authority.pem")
    for name in ("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT"):
        monkeypatch.setenv(name, str(pem))

    def make(scheme="http"):
        tls = tls_context(authority, "127.0.0.1", "files.test") if scheme == "https" else None
        made.append(WebSite(folder, tls))
        return made[-1]

    yield make
    for site in made:
        site.close()


@pytest.fixture
def site(sites):
    return sites()


@pytest.fixture
def site_proxy(monkeypatch):
    with closing(SiteProxy()) as proxy:
        proxy.login = b"ada:pass/word-of-the-site"
        for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://ada:pass%2Fword-of-the-site@{proxy.address}")
        yield proxy


@pytest.fixture
def run(lab, server):
    """Run a model's commands, and return what it is told of the last."""

    def run(*calls, **options):
        server.will(*(sh(one) if isinstance(one, str) else one for one in calls), done())
        assert lab.run_task(sandbox=True, **options).status == "completed"
        return server.requests[-1].last

    return run


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("Example.ORG.", "example.org"),
        ("*.Straße.example.org", "*.xn--strae-oqa.example.org"),
        ("example.org:0443", "example.org:443"),
        ("[2001:DB8:0::1]:80", "[2001:db8::1]:80"),
        ("[::ffff:192.0.2.1]:80", "192.0.2.1:80"),
    ],
)
def test_a_host_has_one_spelling(given, meant):
    assert parse_host(given) == meant == parse_host(meant)


@pytest.mark.parametrize(
    ("host", "advice"),
    [
        ("https://example.org", "Write only the host"),
        ("example.org/simple", "Write only the host"),
        ("a.example.org,b.example.org", "each host by itself"),
        ("a.example.org b.example.org", "each host by itself"),
        ("example.org:65536", "from 1 to 65535"),
        ("example.org:", "from 1 to 65535"),
        ("*", "Bare --network"),
        ("192.0.2.1", "192.0.2.1:443"),
        ("2001:db8::1", "brackets"),
        *((one, "write example.org") for one in ("", "a..org", "a*.org", "127.1", "[abc]:80")),
    ],
)
def test_a_malformed_host_is_refused(lab, host, advice):
    ran = lab.cli("--goal", "G", "--network", "example.org", host)
    assert ran.code == 2 and advice in ran.err and repr(host) in ran.err and not lab.dir.exists()


def test_a_pattern_covers_only_what_it_says():
    listed = ["a.example.org", "*.b.example.org", "192.0.2.1:80", "c.example.org:443"]
    covered = "a.example.org:8443 x.y.b.example.org:80 192.0.2.1:80 c.example.org:443"
    others = "x.a.example.org:80 b.example.org:80 xb.example.org:80 192.0.2.1:81 c.example.org"
    hosts = f"{covered} {others}".split()
    assert [host for host in hosts if is_listed(host, listed)] == covered.split()


def test_this_machine_and_link_local_addresses_are_known_without_a_request():
    own = [one.address for each in psutil.net_if_addrs().values() for one in each if one.netmask]
    usual = "127.8.0.1 ::1 0.0.0.0 :: 169.254.1.2 fe80::1 ::ffff:169.254.1.2 ::ffff:127.0.0.1"
    assert all(map(is_local, (*own, *usual.split())))
    assert not any(map(is_local, ("203.0.113.77", "2001:db8::77", "::ffff:203.0.113.77")))


@confined
def test_the_flag_is_remembered_replaced_and_cleared(lab):
    lab.plan({"run": "false"})
    ran = lab.cli(*FLAGS, "--network", "A.example.org", "--network", "*.example.org", "--network")
    assert "reaches only a.example.org, *.example.org;" in ran.err
    for flags, stored in [
        ((), ["a.example.org", "*.example.org"]),
        (("--network", "b.example.org"), ["b.example.org"]),
        (("--network", "off"), False),
        (("--network",), True),
        (("--no-network",), False),
    ]:
        lab.cli("--resume", *flags)
        assert lab.state()["options"]["network"] == stored


@confined
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_pip_installs_and_git_fetches(lab, run, sites, scheme):
    site, folder = sites(scheme), lab.scratch / "site"
    (folder / "tiny").mkdir()
    with zipfile.ZipFile(folder / "tiny/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "installed = True")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    commit = "git -c user.name=A -c user.email=a@example.org commit -q --allow-empty -m fetched"
    subprocess.run(f"git init -q r.git; cd r.git; {commit}", shell=True, cwd=folder, check=True)
    pip = f"PIP_CONFIG_FILE=/dev/null PIP_FIND_LINKS= {sys.executable} -m pip install"
    git = f"git init -q r && cd r && git fetch {site.url}/r.git && git log FETCH_HEAD"
    said = run(f"{pip} -i {site.url} --target lib tiny && {git}", network=[site.host])
    assert said.startswith("exit code 0") and "fetched" in said and "Retrying" not in said
    assert (lab.root / "lib/tiny.py").exists() and "sandbox" not in said


@confined
def test_no_route_reaches_a_server_that_is_not_listed(run, site, sites):
    other = sites()
    routes = ["", "--proxytunnel", "--noproxy '*'", f"-H 'Host: {site.host}'"]
    tries = [f"curl -s {route} {other.url}" for route in routes]
    tries += [f"curl -s --noproxy '' {name}:{other.port}" for name in ("localhost", "0.0.0.0")]
    tries.append(f"curl -sL {site.page('/moved', status=302, Location=other.url)}")
    said = run(" || ".join([*tries, "true"]), network=site.host)
    assert said.startswith("exit code 0") and not other.seen and len(site.seen) == 1
    assert f'run_command(hosts=["0.0.0.0:{other.port}", "{other.host}", "localhost"])' in said


@confined
def test_a_listed_name_that_resolves_to_this_machine_is_refused(run, site):
    said = run(f"curl -s localhost:{site.port}", network=["localhost"])
    assert "which is this machine" in said and "hosts=" not in said and not site.seen


@confined
def test_a_listed_server_that_is_down_is_named(run, site):
    site.close()
    assert f"did not reach {site.host}: Connection refused" in run(
        f"curl -s {site.url}", network=[site.host]
    )


@confined
@pytest.mark.parametrize("header", ["Expect: 100-continue", "Transfer-Encoding: chunked"])
def test_an_upload_arrives_whole(lab, run, site, header):
    site.routes["/echo"] = lambda handler: handler.answer(handler.body())
    data = lab.write("up", os.urandom(3_000_000)).read_bytes()
    run(f"curl -s -H '{header}' --data-binary @up {site.url}/echo -o down", network=[site.host])
    assert (lab.root / "down").read_bytes() == data


@confined
@pytest.mark.parametrize("executor", ["local", "slurm"])
def test_it_chains_through_the_sites_proxy_and_hides_its_password(
    lab, request, sites, site_proxy, executor
):
    if executor == "slurm":
        request.getfixturevalue("slurm")
    plain, secure = sites(), sites("https")
    urls = f"http://files.test:{plain.port} https://files.test:{secure.port} {plain.url}"
    command = f"curl -s {urls} other.test:{plain.port} > ledger; cat /proc/*/environ > seen"
    lab.plan({"run": f"{command}; true"})
    ran = lab.cli(*FLAGS, "--executor", executor, "--network", "files.test", plain.host)
    assert ran.code == 0 and lab.ledger() == ["the page"] * 3 and "refused other.test" in ran.err
    assert site_proxy.hosts == {"files.test"}
    seen = (lab.root / "seen").read_bytes()
    assert b"https_proxy=" in seen and b"word-of" not in seen + b"".join(lab.stored().values())


@confined
def test_a_refusal_by_the_sites_proxy_is_named(run, site, site_proxy):
    site_proxy.login = b"another:login"
    said = run(f"curl -s https://files.test:{site.port}", network=["files.test"])
    assert "the site's proxy answered '407 Who'" in said


@confined
def test_a_connection_carries_no_second_request(lab, run, site, sites, site_proxy):
    other = sites()
    script = f"""
        import os, socket
        proxy = socket.create_connection(os.environ["http_proxy"][7:].split(":"))
        ask = b"GET http://%s/ HTTP/1.1\\r\\nConnection: keep-alive\\r\\n\\r\\n"
        proxy.sendall(ask % b"files.test:{site.port}" + ask % b"other.test:{other.port}")
        print(proxy.makefile().read())
    """
    said = run(f"{sys.executable} {lab.write('twice.py', script)}", network=["files.test"])
    assert said.count("the page") == 1 and "Connection: close" in said
    assert len(site.seen) == 1 and not other.seen


@confined
def test_commands_share_a_localhost_and_each_keeps_its_own_proxy(lab, run, site):
    lab.write("mine", "my server\n")
    later = f"until [ -e go ]; do sleep 0.02; done; curl -s {site.url} localhost:8000/mine > ledger"
    said = run(
        sh(SERVE, background=True),
        sh(later, background=True),
        f"{UNTIL_UP} > first; curl -s {site.url} >> first",
        "touch go",
        call("check_command", wait=60),
        network=[site.host],
        check=f"curl -s {site.url} 127.0.0.1:8000/mine > checked",
    )
    assert "exit code 0" in said and "refused" not in lab.said()
    for name in ("first", "ledger", "checked"):
        assert sorted((lab.root / name).read_text().splitlines()) == ["my server", "the page"]


@confined
def test_a_sweep_and_what_is_left_running_reach_the_hosts(lab, site):
    left = (
        f"(until [ -e go ]; do sleep 0.02; done; curl -s {site.url} >> ledger) > /dev/null 2>&1 &"
    )
    lab.plan({"foreach": [1, 2, 3, 4], "run": f"curl -sf {site.url} # {{item}}"}, {"run": left})
    assert lab.cli(*FLAGS, "--parallel", "4", "--network", site.host).code == 0
    lab.release()
    assert until(lab.ledger) == ["the page"] and len(site.seen) == 5


@confined
def test_a_download_survives_the_death_of_the_runner(lab, site):
    def in_halves(handler):
        handler.answer(b"first ", Content_Length=12)
        until((lab.root / "go").exists)
        handler.wfile.write(b"second")

    site.routes["/slow"] = in_halves
    lab.plan({"run": f"curl -s {site.url}/slow {site.url} > ledger"})
    running = lab.start(*FLAGS, "--network", site.host)
    until(lambda: site.seen)
    running.signal(signal.SIGKILL).finish()
    lab.release()
    until(lambda: lab.ledger() == ["first secondthe page"])
    assert lab.cli("--resume").code == 0 and len(site.seen) == 2


@confined
def test_a_background_command_is_told_of_a_refusal_while_it_runs(run):
    command = sh("curl -s https://a.example.org; sleep 0.5; touch go; sleep 60", background=True)
    said = run(command, "until [ -e go ]; do sleep 0.02; done", call("check_command"))
    assert "still running" in said and 'run_command(hosts=["a.example.org"])' in said


@confined
def test_a_refusal_fails_the_download_and_leaves_no_error_page(lab, run):
    said = run("curl -s http://a.example.org/data -o data")
    assert not said.startswith("exit code 0") and not (lab.root / "data").exists()
    assert said.count("refused a.example.org") == 1 and "`outside`" not in said


@confined
def test_cached_weights_still_load_when_the_hub_is_refused(lab, run, monkeypatch):
    pytest.importorskip("huggingface_hub")
    for name in [name for name in os.environ if name.startswith(("HF_", "XDG_CACHE", "SSL_"))]:
        monkeypatch.delenv(name)
    model = lab.scratch / ".cache/huggingface/hub/models--a--b"
    lab.write(model / "refs/main", "0" * 40)
    lab.write(model / f"snapshots/{'0' * 40}/weights", "cached")
    load = "h.hf_hub_download('a/b', 'weights', endpoint='https://hub.example.org')"
    said = run(f'{sys.executable} -c "import huggingface_hub as h; print(open({load}).read())"')
    assert said.startswith("exit code 0") and "cached" in said and "refused hub.example" in said


@confined
def test_a_download_to_a_cache_lasts_or_fails(lab, run, site):
    (lab.scratch / ".cache/tool").mkdir(parents=True)
    save = f"curl -s {site.url} -o $XDG_CACHE_HOME"
    said = run(f"{save}/tool/a || {save}/b", "cat $XDG_CACHE_HOME/b", network=[site.host])
    assert "the page" in said


@confined
def test_a_grant_needs_a_person_and_lasts_for_the_agents_life(lab, server, site):
    fetch = f"curl -s {site.url}"
    server.will(sh(fetch, hosts=[site.host]), call("ask_user", question="On?"))
    server.will(sh(fetch, hosts=[site.host]), done())
    flags = (*lab.one_task(), "--sandbox", "--allow", "curl *", "--network", "a.example.org")
    ran = lab.cli(*flags)
    assert ran.code == 3 and f"reach {site.host}" in ran.err and fetch in ran.err and not site.seen
    assert lab.cli("--approve", "a").code == 0 and lab.cli("--resume").code == 3
    assert lab.cli("--tell", "a", "Yes").code == 0
    ran = lab.cli(*flags)
    assert ran.code == 0 and f"allowed on request: {site.host}" in ran.err and len(site.seen) == 2


@confined
def test_a_denial_grants_nothing(lab, server, site):
    server.will(sh("touch ran", hosts=[site.host]), sh(f"curl -s --noproxy '' {site.url}"), done())
    assert lab.run_task(sandbox=True).exit_code == 3
    Agent(resume="a").deny()
    assert lab.resume().exit_code == 0 and f"refused {site.host}" in server.requests[-1].last
    assert not site.seen and not (lab.root / "ran").exists()


@confined
def test_yes_grants_a_host_and_says_so(lab, run, site):
    assert "the page" in run(sh("true", hosts=[site.host]), f"curl -s {site.url}", yes=True)
    assert f"--yes lets the agent reach {site.host}" in lab.said()


@confined
def test_a_models_malformed_host_asks_nobody(lab, run):
    assert "Write only the host" in run(sh("true", hosts=["https://example.org"]))
    assert "approval_asked" not in lab.journal()
