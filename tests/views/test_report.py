"""The HTML and Markdown reports."""

import os
import shutil

import pytest
from scripted import Say, call, done, plan

from agent import Agent, tool

HOSTILE = (
    "</pre><img src=x onerror=\"document.title='owned'\"><script>document.title='owned'</script>"
)


@pytest.fixture
def page(lab, server):
    found = call("remember_finding", key=HOSTILE, value=HOSTILE)
    server.will(plan(HOSTILE, "Two"), found, done(HOSTILE), call("ask_user", question=HOSTILE))
    lab.run(HOSTILE, id="a", max_steps=2, price="1,1")
    lab.resume(max_steps=9)
    ran = lab.cli("--report")
    assert ran.out == f"{lab.dir / 'a/report.html'}\n"
    return lab.dir / "a/report.html"


def test_text_stays_text(page):
    html = page.read_text()
    assert "<img" not in html and "<script" not in html and "&lt;script&gt;" in html


def test_a_control_character_among_backticks_does_not_end_a_block(lab, server):
    server.will(plan("One"), done("``\x01`\n# No heading"))
    assert lab.run("G", review=0).report.read_text().count("````text\n```\n# No heading\n````") == 2


@pytest.mark.slow
def test_it_stays_under_5_mb_and_says_what_it_left_out(lab, server):
    swollen = "\"'\x01" * 1300

    @tool
    def noise(n: int):
        return f"{n}{swollen}"

    def reply(seen):
        stores = [("remember_finding", {"key": f"{seen.task}{n}", "value": swollen}) for n in "123"]
        noises = [("noise", {"n": n}) for n in range(8)]
        return Say(calls=stores + noises) + done(swollen)

    server.rule = reply
    lab.plan(
        *[swollen] * 25,
        *({"run": "true", "after": "end"} for _ in range(300)),
        {"id": "end", "run": "false", "after": []},
    )
    lab.run(id="a", plan="plan.json", tools=[noise], context_tokens=100_000)
    html = Agent(resume="a").report().read_bytes()
    assert 1_000_000 < len(html) < 5_000_000
    for what in (b" tasks", b" transcript entries", b" findings"):
        assert what in html.partition(b"Left out, to keep")[2]


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 1100), ("light", 360)])
def test_in_a_browser(page, scheme, width):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), env=dict(os.environ)
        )
        tab = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
        asked = []
        tab.on("request", lambda request: asked.append(request.url))
        tab.goto(page.as_uri())
        assert asked == [page.as_uri()] and tab.title() == "a · Stayer"
        assert tab.inner_text("h1") == HOSTILE
        assert tab.locator("#timeline i.stop").count() == 2
        assert tab.locator("#timeline i.resume").count() == 1 and tab.locator("svg").count() == 2
        task = tab.locator("details.task").nth(1)
        assert not task.locator(".entry").first.is_visible()
        task.locator("summary").click()
        assert task.locator(".entry").first.is_visible()
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        is_white = tab.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (is_white == "rgb(255, 255, 255)") == (scheme == "light")
