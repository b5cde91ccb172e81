"""The page, in Chromium."""

import os
import re
import shutil

import clusters
import gpus
import pytest
from playwright.sync_api import expect, sync_playwright
from serving import SECONDS, served, until

from coli.server.access import Access

pytestmark = pytest.mark.browser
expect.set_options(timeout=SECONDS * 200)
LAYERS = 5
HOSTILE = """<img src=x onerror="window.ran=1"> <script>window.ran=1</script>

[link](javascript:window.ran=1) ![picture](/picture.png) **bold**

<svg onload="window.ran=1"></svg>

```python
def f(): return "<b onmouseover='window.ran=1'>"
```"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not (path or os.environ.get("CI")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def page(browser, site):
    """Its content security policy is off, so that the page's own care is what is tested."""
    with browser.new_context(bypass_csp=True) as context:
        errors, made = [], context.new_page()
        made.on("pageerror", lambda error: errors.append(error))
        made.goto(site.url)
        expect(made.locator("#state.ready")).to_contain_text("synthetic model")
        yield made
    assert not errors


def send(page, text):
    page.locator("#draft").fill(text)
    page.keyboard.press("Enter")
    return page.locator("article.assistant").last


def test_a_chat_with_folded_reasoning_moves_the_map_and_is_kept(page, say):
    def picture():
        return page.evaluate("[cells, glow].map((canvas) => canvas.toDataURL()).join()")

    expect(page.locator("#map-size")).to_have_text("4 layers of 7")
    before = picture()
    say("Let me see.</think>It is **blue**.<|user|>")
    answer = send(page, "sky?")
    expect(answer.locator("footer")).to_contain_text("tok/s")
    until(lambda: picture() != before)
    expect(page.locator("#hit-rate")).to_contain_text("%")
    page.reload()
    expect(answer.locator("strong")).to_have_text("blue")
    expect(answer.get_by_text("Let me see.")).to_be_hidden()
    answer.locator("summary").press("Enter")
    expect(answer.get_by_text("Let me see.")).to_be_visible()
    expect(page.locator("#map-size")).to_have_text("4 layers of 7")  # the reloaded page has its first map
    page.locator("#map").press("ArrowRight")
    expect(page.locator("#readout")).to_contain_text("Layer 1, expert 0: in RAM")


def test_progress_stop_retry_and_edit(page, site, say, gate, prompts):
    say("</think>", "x" * 99)
    gate.allow(1)
    answer = send(page, "why? " * 30)
    expect(answer).to_contain_text("Reading the prompt")
    gate.allow(4 * LAYERS)
    expect(answer.locator(".said")).to_contain_text("x")
    page.keyboard.press("Escape")
    expect(answer.locator("footer")).to_contain_text("Stopped")
    until(lambda: not site.link.worker._requests)
    gate.allow(None)
    until(lambda: site.engine.batcher.load == (0, 0))
    assert gate.layers < 6 * LAYERS

    say("</think>again<|user|></think>edited<|user|>")
    answer.get_by_role("button", name="Retry").click()
    expect(answer.locator("footer")).to_contain_text("tok/s")
    expect(answer.locator(".said")).to_have_text("again")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Edited message").fill("how?")
    page.keyboard.press("Enter")
    expect(page.locator(".said")).to_have_text(["how?", "edited"])
    assert prompts[0] == prompts[1] != prompts[2]


def test_markup_runs_nothing_and_fetches_nothing(page, say):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url.rpartition("/")[2]))
    say("<img src=x></think>", HOSTILE, "<|user|>")
    answer = send(page, HOSTILE)
    expect(answer.locator("footer")).to_contain_text("tok/s")
    expect(answer).to_contain_text("<script>window.ran=1</script>")
    expect(answer.locator(".hljs-keyword").first).to_have_text("def")
    answer.get_by_text("link").click()
    page.locator("#open-chats").click()
    assert not page.locator(":is(#messages, #chats) :is(img, script, svg, b, [href^=javascript])").count()
    assert page.evaluate("window.ran") is None and set(fetched) <= {"completions", "icon.svg"}


def test_settings_reach_the_request_and_a_refusal_is_shown(page):
    page.locator("#open-settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("System message").fill("7" * 5000)
    page.get_by_role("button", name="Done").click()
    page.reload()
    with page.expect_request("**/completions") as sent:
        answer = send(page, "sky")
    assert sent.value.post_data_json["temperature"] == 0
    expect(answer.locator(".failure")).to_contain_text("the context holds 4,096")


def test_a_gpu_has_its_colour_its_gauge_and_its_metrics(browser, container, page):
    expect(page.locator("#memory")).to_contain_text("Dense")
    expect(page.locator("#vram")).to_be_hidden()
    name = gpus.device("wgpu").name
    with served(container, device="wgpu") as site, browser.new_context() as context:
        shown = context.new_page()
        shown.goto(site.url)
        expect(shown.locator("#legend-gpu")).to_be_visible()
        site.post("/v1/completions", {"prompt": "sky", "max_tokens": 1})
        expect(shown.locator("#vram h2")).to_contain_text(f"on {name}, running 100% of experts")
        shown.locator("#map").press("ArrowRight")
        expect(shown.locator("#readout")).to_contain_text("Layer 0, expert 0: on a GPU")
        metrics = context.request.get(f"{site.url}/metrics").text()
    assert 'coli_experts_total{kind="cpu"} 0.0' in metrics
    assert 'coli_vram_bytes{card="0",kind="expert"} 458752.0' in metrics


@pytest.mark.cluster
def test_each_node_has_a_row_while_it_is_there(browser, container, page, tmp_path, monkeypatch):
    clusters.make_nodes_alike(monkeypatch)
    expect(page.locator("#cluster")).to_be_hidden()
    with clusters.dask(tmp_path) as dask, browser.new_context() as context:
        dask.add("<b>attic")
        with served(container, cluster=dask.address) as site:
            shown = context.new_page()
            shown.goto(site.url)
            expect(shown.locator("#cluster td:first-child")).to_have_text(["driver", "<b>attic"])
            site.post("/v1/completions", {"prompt": "sky", "max_tokens": 9})
            expect(shown.locator("#cluster tr:last-child td:nth-child(2)")).to_have_text(
                re.compile(r"[1-9].*%")
            )
            expect(shown.locator("#time")).to_contain_text("Workers")
            dask.kill("<b>attic")
            expect(shown.locator("#cluster h2")).to_contain_text("1 node")


def test_on_a_phone_and_with_a_key_under_the_content_security_policy(browser, container):
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
    with served(container, Access("s3cret")) as site, browser.new_context(**phone) as context:
        page, complaints = context.new_page(), []
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(site.url)
        page.get_by_label("API key").fill("s3cret")
        page.keyboard.press("Enter")
        expect(page.locator("#state.ready")).to_be_visible()
        page.locator("#switch-view").tap()
        expect(page.locator("#map")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert all("401" in complaint for complaint in complaints)
