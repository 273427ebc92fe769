"""The chat page, in a real browser."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

CHROMIUM = shutil.which("chromium")
HTML = '<img src="x" onerror="window.ran = 1"><script>window.ran = 1</script>'

needs_chromium = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs `apt install chromium`")
expect.set_options(timeout=60_000)


@contextmanager
def opened(browser, server):
    """No script in any tab may fail, break the security policy, or ask another server for anything."""
    problems = []
    with browser.new_context() as context:
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        context.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        page = context.new_page()
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
        choose(page, Temperature="0")
        yield page
    assert not problems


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


def as_events(text):
    chunks = [{"choices": [{"delta": {"content": text[i : i + 7]}}]} for i in range(0, len(text), 7)]
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def answer_with(page, text):
    """For what the tiny model cannot write."""
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=as_events(text)), times=1)
