"""The chat page, in Chromium."""

import base64
import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.running import events, serving, user, wait_until
from tests.support import GREETING
from tests.support.pictures import data_url, printed, saved, shape

CHROMIUM = shutil.which("chromium")
HTML = '<img src="x" onerror="window.ran = 1"><script>window.ran = 1</script>'

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs `apt install chromium`")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@contextmanager
def opened(browser, server):
    """No script may fail, break the security policy, or ask another server for anything."""
    problems = []
    with browser.new_page() as page:
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
        choose(page, Temperature="0")
        yield page
    assert not problems


@pytest.fixture
def page(browser, server):
    with opened(browser, server) as page:
        yield page


def choose(page, **settings):
    page.get_by_role("button", name="Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    page.keyboard.press("Tab")
    page.keyboard.press("Escape")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".answer").last


def finished(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def answer_with(page, text):
    """For what the tiny model cannot write."""
    chunks = [{"choices": [{"delta": {"content": text[i : i + 7]}}]} for i in range(0, len(text), 7)]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body), times=1)


def test_a_chat(page, server):
    expect(page.locator("#model")).to_contain_text("qwen35-tiny")
    first = finished(say(page, "Hello"))
    expect(first.locator(".text")).to_have_text(GREETING)
    expect(first.locator(".reasoning")).to_be_hidden()
    first.get_by_text("Reasoning").click()
    expect(first.locator(".reasoning")).to_be_visible()

    body = {"messages": user("Hello"), "temperature": 0, "stream": True, "stream_options": {"include_drafts": True}}
    chunks = events(server.http.post("/v1/chat/completions", json=body))[:-1]
    tokens = [token for chunk in chunks for token in chunk["choices"][0].get("tokens", ())]
    assert sum(token["drafted"] for token in tokens) == chunks[-1]["choices"][0]["stats"]["accepted_tokens"]
    raw = b"".join(bytes(token["bytes"]) for token in tokens)
    flags = [token["drafted"] for token in tokens for _ in token["bytes"]][raw.rindex(GREETING.encode()) :]
    drafted = [c for i, c in enumerate(GREETING, 1) if flags[len(GREETING[:i].encode()) - 1]]
    tinted = first.locator(".text .drafted")
    assert "".join(tinted.all_text_contents()) == "".join(drafted) != GREETING
    expect(tinted.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    first.get_by_role("switch").check()
    expect(tinted.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")

    with page.expect_request("**/completions") as asked:
        stats = finished(say(page, "Count to 5.")).locator(".stats").text_content()
    assert [message["content"] for message in asked.value.post_data_json["messages"]] == [
        "Hello",
        GREETING,
        "Count to 5.",
    ]
    speed, _, cached = stats.split(" · ")
    assert speed.endswith("tokens/s")
    assert int(cached.split()[0]) > 0
    with page.expect_request("**/completions") as again:
        page.get_by_role("button", name="Regenerate").click()
    assert again.value.post_data_json == asked.value.post_data_json
    expect(page.locator(".answer")).to_have_count(2)


def test_stop_ends_the_request(page, server):
    def make_endless(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route("**/v1/chat/completions", make_endless)
    hang_ups = server.metric("requests_total", status="499")
    answer = say(page, "Hello")
    expect(answer.locator(".text")).to_contain_text("Hello")
    page.get_by_role("button", name="Stop").click()
    expect(answer).to_contain_text("Stopped after")
    wait_until(lambda: server.metric("requests_total", status="499") == hang_ups + 1)


def test_markdown_is_rendered_and_html_stays_text(page):
    answer_with(page, f"{HTML}\n\n[click](javascript:alert(1)) ![picture](http://localhost/a.png)\n\n```\n{HTML}\n```")
    answer = finished(say(page, HTML))
    expect(page.locator(".question")).to_have_text(HTML)
    expect(answer.locator(".text p").first).to_have_text(HTML)
    expect(answer.locator("pre")).to_have_text(HTML)
    assert page.locator("#turns :is(img, script)").count() == 0
    assert answer.locator("a").all_text_contents() == ["picture"]
    assert page.evaluate("window.ran") is None

    for source, html in [
        ("# A\n**b *c*** `d*e*`", "<h2>A</h2><p><strong>b <em>c</em></strong> <code>d*e*</code></p>"),
        ("f_g_h 2 * 3 * 4\nnext", "<p>f_g_h 2 * 3 * 4<br>next</p>"),
        ("3. a\n   - b\n\n4. c", '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'),
        ("|a|b|\n|-|-|\n|1|2|", "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2</td></tr></table>"),
        (
            "> a\n\n---\n```py\nif a:\n\n  b",
            "<blockquote><p>a</p></blockquote><hr><pre><code>if a:\n\n  b\n</code></pre>",
        ),
    ]:
        answer_with(page, source)
        assert finished(say(page, "Go on")).locator(".text").inner_html() == html


def test_the_key_is_asked_for(browser, service):
    with serving(service, api_key="key") as server, opened(browser, server) as page:
        expect(say(page, "Hello").get_by_role("alert")).to_contain_text("needs its API key")
        choose(page, **{"API key": "key"})
        page.get_by_role("button", name="Regenerate").click()
        expect(page.locator(".text")).to_have_text(GREETING)


def bring(page, event, data, name="picture.png"):
    """Pastes or drops a file, as the browser does for a user."""
    script = """([event, digits, name]) => {
      const transfer = new DataTransfer();
      const bytes = Uint8Array.from(atob(digits), (c) => c.charCodeAt(0));
      transfer.items.add(new File([bytes], name, { type: "image/png" }));
      const how = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
      return document.activeElement.dispatchEvent(new (event === "paste" ? ClipboardEvent : DragEvent)(event, how));
    }"""
    assert not page.evaluate(script, [event, base64.b64encode(data).decode(), name]), "The browser would open it."


def test_images_are_pasted_dropped_and_chosen(browser, seeing):
    circle, word = saved(shape("red", "circle")), saved(printed("HOTEL"), "JPEG")
    with opened(browser, seeing) as page:
        waiting = page.locator("#attached img")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add images").click()
        chooser.value.set_files({"name": HTML, "mimeType": "image/jpeg", "buffer": word})
        expect(waiting).to_have_count(1)
        bring(page, "paste", circle)
        expect(waiting).to_have_count(2)
        bring(page, "drop", b"Hi", HTML)
        expect(page.get_by_role("alert")).to_have_text(f"{HTML} is not a PNG, JPEG, WebP or GIF image.")
        page.get_by_role("button", name="Remove <img").click()
        answer = finished(say(page, "What is the colour and the shape of the object?"))
        expect(answer.locator(".text")).to_contain_text(re.compile("red.*circle|circle.*red", re.IGNORECASE))
        expect(waiting).to_have_count(0)
        expect(page.locator(".pictures img")).to_have_js_property("naturalWidth", 512)
        with page.expect_request("**/completions") as asked:
            finished(say(page, "Is it round?"))
        image, _ = asked.value.post_data_json["messages"][0]["content"]
        assert image["image_url"]["url"] == data_url(circle, "application/octet-stream")

        page.get_by_role("button", name="New chat").click()
        bring(page, "drop", word)  # a JPEG, under a PNG's name
        expect(waiting).to_have_count(1)
        answer = finished(say(page, "What word is written in the image?"))
        expect(answer.locator(".text")).to_contain_text("hotel", ignore_case=True)


def test_a_model_that_cannot_see_takes_no_image(page):
    expect(page.locator("#model")).to_contain_text("qwen35-tiny")
    bring(page, "paste", saved(shape("red", "circle")))
    expect(page.get_by_role("alert")).to_have_text("This model cannot see images.")
    expect(page.get_by_role("button", name="Add images")).to_be_hidden()
