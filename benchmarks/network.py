"""What the sandbox's proxy costs: a large download, many small requests, and a command's start.

    python benchmarks/network.py [download] [requests] [start] [--mb 2000] [--rounds 7]

The server is on loopback, so a direct download is as fast as the machine can copy. Each figure is
a median, of commands that take turns, with bare --network and with --network HOST. Times are those
that the supervisor records, so they include the sandbox's start.
"""

import json
from contextlib import closing
from statistics import median

from rig import parser_for, rig, run_measures

# isort: split
import trustme
from site_network import tls_context
from web_site import WebSite

from agent import Agent


def compare(title, command, rounds, *, scheme="http", mb=0, repeats=1):
    with rig() as lab:
        authority, block = trustme.CA(), bytes(1_000_000)
        authority.cert_pem.write_to_path(lab.root / "ca.pem")
        tls = tls_context(authority, "127.0.0.1") if scheme == "https" else None

        def large(handler):
            handler.answer(b"", Content_Length=mb * len(block))
            for _ in range(mb):
                handler.wfile.write(block)

        def seconds(network):
            plan = lab.root / "plan.json"
            tasks = [{"run": command.replace("URL", site.url)}] * repeats
            plan.write_text(json.dumps({"goal": title, "tasks": tasks}))
            where = {"dir": lab.root / "checkpoints", "workspace": lab.root}
            ran = Agent(plan=plan, sandbox=True, network=network, history=False, **where).run()
            assert ran.exit_code == 0, ran
            records = (where["dir"] / ran.id).glob("jobs/*.done")
            return median(json.loads(one.read_text().split("\n")[0])["seconds"] for one in records)

        with closing(WebSite(lab.root, tls)) as site:
            site.routes["/large"] = large
            samples = [(seconds(True), seconds([site.host])) for _ in range(rounds)]
    direct, proxied = map(median, zip(*samples, strict=True))
    ratio = median(second / first for first, second in samples)
    print(
        f"{title}: {direct:.3f} s direct, {proxied:.3f} s by the proxy, {ratio:.2f} times as long"
    )


def download(args):
    for scheme in ("http", "https"):
        for target in ("large.bin", "/dev/null"):
            title = f"{args.mb:,} MB by {scheme}, to {target}"
            command = f"curl -sf --cacert ca.pem URL/large -o {target}"
            compare(title, command, args.rounds, scheme=scheme, mb=args.mb)


def requests(args):
    for scheme in ("http", "https"):
        command = "curl -sf --cacert ca.pem $(yes URL | head -1000) > /dev/null"
        compare(f"1,000 small requests by {scheme}", command, args.rounds, scheme=scheme)


def start(args):
    compare("`true`", "true", args.rounds, repeats=20)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--mb", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    run_measures(parser, {"download": download, "requests": requests, "start": start})
