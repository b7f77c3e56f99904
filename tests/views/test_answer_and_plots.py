"""The answer's Markdown and the plots, in both reports."""

import base64
import io
import os
import random
import re
import shutil
from urllib.parse import unquote

import pytest
from pdfs import pdf
from PIL import Image
from scripted import done

from agent import Agent

TOKEN = "ghp_" + "aB3dE6gH9jK2" * 3
SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="50" height="50">{}</svg>'
TABLE = "| Sample | Rate |\n|---|--:|\n| a | 1.5 |"


def png(size=(40, 30), *, noisy=False):
    pixels = random.randbytes(size[0] * size[1] * 3) if noisy else bytes(size[0] * size[1] * 3)
    Image.frombytes("RGB", size, pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def reports(lab, server):
    """Run an agent that makes some files and answers. Give report.md and the page's body."""

    def run(answer, files=None, **options):
        for name, data in (files or {}).items():
            lab.write(str(lab.scratch / "made" / name), data)
        lab.plan({"run": f"cp -R {lab.scratch}/made/. ." if files else "true"}, "Answer")
        server.will(done(answer))
        markdown = lab.run(id="a", plan="plan.json", **options).report.read_text()
        return markdown, Agent(resume="a").report().read_text().partition("<body>")[2]

    return run


def shown(html):
    return re.findall(r'<img src="data:image/[\w+]+;base64,[^"]+" alt="([^"]*)"', html)


def test_markdown_is_rendered_and_kept(reports):
    answer = (
        f"**Done**\n\n{TABLE}\n\n- [Paper](https://example.org/?a&b)\n\n```\nList<b> ![x](y)\n```"
    )
    markdown, html = reports(answer)
    assert f"## Answer\n\n{answer}\n\n" in markdown
    for part in ("<strong>Done", '"text-align:right">1.5</td>', "<code>List&lt;b&gt; ![x](y)"):
        assert part in html
    assert '<li><a href="https://example.org/?a&amp;b">Paper</a>' in html


@pytest.mark.parametrize(
    "answer",
    [
        "A <img src=x> tag",
        "<script>alert(1)</script>",
        "![x](https://example.org/x.png)",
        "![x][r]\n\n[r]: //example.org/x.png",
        "[x](JavaScript&colon;alert(1)) <file:///x>",
        "[x](data:text/html,x)",
        "Note[^1]\n\n[^1]: ![x](https://example.org/x.png)",
        "~~~\nAn open block",
        "| a |\n|---|\n| b | <img src=x> |",
        "| a | b |\n|---|---|\n| <img alt='|' src=x> |",
        ">" * 120 + " <img src=x>",
    ],
    ids=range(11),
)
def test_an_answer_can_run_and_load_nothing(reports, answer):
    markdown, html = reports(answer)
    assert f"## Answer\n\n```text\n{answer}\n```" in markdown
    assert not re.search("<img|<script| href=", html)


@pytest.mark.slow
def test_an_answer_cannot_swell_the_page(reports):
    _, html = reports("|a" * 200 + "\n" + "|-" * 200 + "\nx" * 300)
    assert len(html) < 50_000 and "<pre>|a|a" in html


@pytest.mark.parametrize("answer", ["| cmd | n |\n|---|---|\n| `ls | wc` | 42 |", "[1]: 42"])
def test_no_part_of_an_answer_is_dropped(reports, answer):
    markdown, html = reports(answer)
    assert (
        f"```text\n{answer}" in markdown and "42" in re.search('id="answer".*?</p>', html, re.S)[0]
    )


def test_the_output_of_a_command_is_not_markdown(lab):
    lab.plan({"run": "echo '2*3*4 __init__'"})
    assert "```text\n2*3*4 __init__" in lab.run(id="a", plan="plan.json").report.read_text()
    assert '<div class="prose">' not in Agent(resume="a").report().read_text()


def test_plots_come_in_place_and_the_rest_in_a_gallery(lab, reports):
    lab.write("old.png", png())
    lab.write("unused.png", png())
    files = {"my plots/µ.png": png(), "b.svg": SVG.format(TOKEN), "c.pdf": pdf("Plot")}
    files |= {"d.png": png(), "e.png": "No image", "paper.pdf": pdf("One", "Two")}
    answer = f"See `d.png`.\n\n![Fit](<my plots/µ.png>) ![]({lab.root}/old.png) ![](./old.png)"
    markdown, html = reports(answer, files)
    in_place, gallery = html.split("<h2>Plots</h2>")
    assert shown(in_place) == ["d.png", "Fit · my plots/µ.png", "old.png"]
    assert shown(gallery) == ["b.svg", "c.pdf"]
    assert "e.png is left out: it is no PNG" in gallery and "document of 2 pages" in gallery
    assert b"aB3d" not in base64.b64decode(re.search(r'svg\+xml;base64,([^"]+)', html)[1])
    links = re.findall(r"\]\((.*?)\)", markdown.partition("## Changed files")[0])
    linked = [(lab.dir / "a" / unquote(link)).resolve() for link in links]
    names = ["my plots/µ.png", "old.png", "old.png", *sorted(files)]
    assert linked == [lab.root / name for name in names]


def test_no_path_reaches_a_file_that_the_tools_refuse(lab, reports):
    outside = lab.write(str(lab.scratch / "x.png"), png())
    (lab.root / "link.png").symlink_to(outside)
    (lab.root / "env.svg").symlink_to(lab.write(".env", f"A='{SVG}'"))
    lab.write("checkpoints/x.png", png())
    os.mkfifo(lab.root / "pipe.png")
    paths = [outside, os.path.relpath(outside), f"file://{outside}", "link.png", "env.svg"]
    paths += ["checkpoints/x.png", "pipe.png", "missing.png", "a%00.png", "a" * 300 + ".png"]
    markdown, html = reports(" ".join(f"![]({path})" for path in paths))
    assert "<img" not in html and html.count("Not shown, since") == len(paths)
    assert "## Answer\n\n```text" in markdown


def test_the_page_is_written_when_the_workspace_is_gone(lab, reports):
    (lab.root / "work").mkdir()
    _, html = reports("![Fit](a.png)", {"a.png": png()}, workspace="work")
    assert shown(html) == ["Fit · a.png"]
    shutil.rmtree(lab.root / "work")
    assert "Not shown, since" in Agent(resume="a").report().read_text()


def test_the_number_of_plots_is_bounded(reports):
    markdown, html = reports("![](209.png)", {f"{n:03}.png": png() for n in range(210)})
    assert shown(html) == ["209.png", *(f"{n:03}.png" for n in range(39))]
    assert "to keep this page small: 170 more." in html and "10 more plots" in markdown


@pytest.mark.slow
def test_the_bytes_of_plots_are_bounded(reports):
    _, html = reports("Done", {f"{n:02}.png": png((550, 550), noisy=True) for n in range(10)})
    assert len(shown(html)) == 8 and html.count("room for only 10 MB") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 360)])
def test_in_a_browser_plots_show_and_no_request_leaves(lab, server, reports, scheme, width):
    from playwright.sync_api import sync_playwright

    remote = f"{server.url}/x.png"
    svg = SVG.format(f'<image href="{remote}"/><script>top.document.title = "owned"</script>')
    wide = f"|{' column |' * 30}\n|{'---|' * 30}\n\n```\n{'code ' * 90}\n```"
    answer = f"{wide}\n\n![](a.png) ![]({remote}) <img src={remote}> [x]({remote})"
    reports(answer, {"a.png": png((2000, 500)), "b.svg": svg, "c.pdf": pdf("Plot")})
    page, asked = (lab.dir / "a/report.html").as_uri(), []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), env=dict(os.environ)
        )
        tab = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
        tab.on("request", lambda request: asked.append(request.url))
        tab.goto(page, wait_until="networkidle")
        assert asked == [page] and tab.title() == "a · Stayer"
        assert tab.evaluate("[...document.images].map(one => one.naturalWidth)") == [1568, 50, 1212]
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
