"""The web page in headless Chromium. LLMDEPLOY_SCREENSHOTS names a folder for screenshots."""

import json
import os
import shutil
from base64 import b64decode
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.kit.processes import until

ANSWER = """## Plan
Use **bold**, `a<b` and [a link](https://example.com/a).
<img src=x onerror="document.title='broken'"> [bad](javascript:alert(1)) ![pixel](https://example.com/p)

1. One
   - nested
2. Two

| a | b |
|---|---|
| 1 | 2 |

```html
<script>document.title = "broken"</script>
```"""


@pytest.fixture(scope="module")
def browser():
    program = (
        shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium")
    )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, running, request):
    """The test fails if the page has a script error, or sends a request to another site."""
    page = browser.new_page()
    base = running.url.removesuffix("v1")
    problems = []

    def check_url(sent):
        if not sent.url.startswith((base, "data:")):
            problems.append(sent.url)

    page.on("request", check_url)
    page.on("pageerror", problems.append)
    page.goto(base)
    expect.set_options(timeout=60_000)
    yield page
    if folder := os.environ.get("LLMDEPLOY_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"))
    page.close()
    assert not problems


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_streams_beside_the_plan_and_can_be_stopped(page, running):
    expect(page.locator("#backend")).to_contain_text("cpu (")
    expect(page.locator("#memory")).to_contain_text("weights 13")
    send_message(page, "What is the capital of France? <b>Briefly</b>")
    expect(page.locator(".assistant")).to_contain_text("Paris")
    expect(page.locator(".user")).to_contain_text("<b>Briefly</b>")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert float(page.locator("#decode").inner_text().replace(",", "")) > 0

    def ignore_eos(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))

    page.route("**/chat/completions", ignore_eos)
    num_cancelled = running.log().count("completions 499")
    send_message(page, "Tell a story.")
    expect(page.locator(".assistant").last.locator("div p").first).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant").last).to_contain_text("Stopped.")
    until(lambda: running.log().count("completions 499") > num_cancelled)


def test_markdown_is_rendered_without_its_html_and_reasoning_is_folded(page):
    deltas = {"reasoning_content": "Let me <i>think</i>."}, {"content": ANSWER}
    body = "".join(
        f"data: {json.dumps({'choices': [{'delta': d}], 'timings': {}})}\n\n" for d in deltas
    )
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    send_message(page, "Show some Markdown.")
    answer = page.locator(".assistant")
    expect(answer.locator("pre")).to_contain_text("<script>")
    assert answer.locator("img, script, i").count() == 0 and page.title() == "smollm2-135m"
    expected_counts = {"h3": 1, "strong": 1, "ol ul li": 1, "td": 2}
    assert {tag: answer.locator(tag).count() for tag in expected_counts} == expected_counts
    assert all(a.get_attribute("href").startswith("https://") for a in answer.locator("a").all())
    expect(answer.get_by_text("Let me")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("Let me <i>think</i>.")).to_be_visible()


def test_an_attached_image_is_sent_with_the_message(page, tmp_path):
    path = tmp_path / "image.png"
    Image.new("RGB", (40, 30), "teal").save(path)
    page.route("**/plan", lambda route: route.fulfill(json=route.fetch().json() | {"images": True}))
    page.reload()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    chooser.value.set_files(path)
    expect(page.locator("#attached img[src]")).to_be_visible()
    with page.expect_request("**/chat/completions") as sent:
        send_message(page, "What is this?")
    parts = {part["type"]: part for part in sent.value.post_data_json["messages"][-1]["content"]}
    assert b64decode(parts["image_url"]["image_url"]["url"].partition(",")[2]) == path.read_bytes()
    expect(page.locator(".assistant")).to_contain_text("takes no images")
