"""PDFs through the real tools, and the report with many plots, each at two sizes.

python benchmarks/documents.py [pdf] [report]
"""

import json
import statistics
import time
from itertools import pairwise

from PIL import Image, ImageDraw
from rig import finish, parser_for, rig, run_measures

from pdfs import pdf  # isort: skip (rig puts it on the path)
from scripted import call, done  # isort: skip

REPEATS = 5
LINES = "The diffusion coefficient follows from the slope of the mean squared displacement.\n" * 45


def run_calls(data, calls):
    """Return the seconds of each call, as the server sees them, and the largest process's MB."""
    with rig() as lab:
        (lab.root / "a.pdf").write_bytes(data)
        (lab.root / "plan.json").write_text('{"goal": "G", "tasks": ["Read"]}')
        replies, times = iter([*calls, done()]), []

        def reply(seen):
            assert not times or "Error" not in seen.results[-1][:10], seen.results[-1]
            times.append(time.perf_counter())
            return next(replies)

        lab.server.rule = reply
        peak = finish(lab.start("--plan", "plan.json", "--context-tokens", "200000")).peak
    return [after - before for before, after in pairwise(times)], peak


def pdfs(args):
    base = None
    for count in (300, 3000):
        data = pdf(*(f"Sheet {n}\n{LINES}" for n in range(1, count + 1)))
        kinds = {  # no two calls are the same, which would count as a loop
            "first page": lambda n: call("read_file", path="a.pdf", page=1 + n),
            "last page": lambda n, last=count: call("read_file", path="a.pdf", page=last - n),
            "image": lambda n, last=count: call("view_image", path="a.pdf", page=last - n),
            "search": lambda n: call("search_files", path="a.pdf", text=f"Sheet 29{n}"),
        }
        seconds, peak = run_calls(data, [one(n) for n in range(REPEATS) for one in kinds.values()])
        print(f"{count:,} pages: the largest process had {peak:.0f} MB")
        for index, name in enumerate(kinds):
            median = statistics.median(seconds[index :: len(kinds)])
            base = base or median
            print(f"  {name}: {median:.2f} s, {median / base:.2f} times the first page of 300")


def report(args):
    base = None
    for count in (10, 1000):
        with rig() as lab:
            (lab.root / "drafts").mkdir()
            for n in range(count):
                image = Image.new("RGB", (960, 720), "white")
                ImageDraw.Draw(image).line(
                    [(x, (x * x + n) % 720) for x in range(0, 960, 9)], "red"
                )
                image.save(lab.root / f"drafts/{n}.png")
            plan = {"goal": "G", "tasks": [{"run": "cp -R drafts plots"}, "Answer"]}
            (lab.root / "plan.json").write_text(json.dumps(plan))
            lab.server.will(done("The fit:\n\n![Fit](plots/7.png)"))
            finish(lab.start("--id", "a", "--plan", "plan.json"))
            began = time.perf_counter()
            peak = finish(lab.start("--report", "a")).peak
            seconds = time.perf_counter() - began
            page = (lab.root / "checkpoints/a/report.html").read_text()
        base = base or seconds
        print(
            f"{count:,} plots: {seconds:.2f} s, {seconds / base:.1f} times that of 10; "
            f"{peak:.0f} MB; {page.count('<img')} shown in a page of {len(page) / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    run_measures(parser_for(__doc__), {"pdf": pdfs, "report": report})
