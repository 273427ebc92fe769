"""The chats that the page keeps, and its choice of a model."""

import json
import secrets

import pytest
from playwright.sync_api import expect

from tests.server.browsing import HTML, answer_with, as_events, finished, needs_chromium, say
from tests.support import GREETING

pytestmark = needs_chromium


def exchange(page, question, answer):
    answer_with(page, answer)
    expect(finished(say(page, question)).locator(".text")).to_have_text(answer)


def expect_turns(page, *texts):
    expect(page.locator(".question, .text")).to_have_text(list(texts))


def expect_titles(page, *titles):
    expect(page.locator("#chats a")).to_have_text(list(titles))


def second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def delete(page, title):
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name=f"Delete {title}").click()


def hold_answer(page):
    """The next request waits for the function that this gives."""
    routes = []
    page.route("**/v1/chat/completions", lambda route: routes.append(route), times=1)

    def answer(text):
        while not routes:
            page.wait_for_timeout(10)
        routes[0].fulfill(body=as_events(text))

    return answer


def test_chats_are_kept_listed_and_deleted(page):
    first = finished(say(page, "Hello"))
    shown = first.locator(".text").inner_html(), first.locator(".stats").text_content()
    page.get_by_role("button", name="New chat").click()
    answer = hold_answer(page)
    say(page, HTML)
    page.get_by_role("link", name="Hello").click()  # the other chat goes on meanwhile
    expect_turns(page, "Hello", GREETING)
    answer("Later")
    page.go_back()
    expect_turns(page, HTML, "Later")
    expect_turns(second_tab(page), HTML, "Later")

    page.reload()
    expect_turns(page, HTML, "Later")
    expect_titles(page, HTML, "Hello")
    page.get_by_role("link", name="Hello").click()
    expect_turns(page, "Hello", GREETING)
    assert (first.locator(".text").inner_html(), first.locator(".stats").text_content()) == shown
    with page.expect_request("**/completions") as asked:
        exchange(page, "More", "No")
    assert asked.value.post_data_json["temperature"] == 0
    assert [each["content"] for each in asked.value.post_data_json["messages"]] == ["Hello", GREETING, "More"]
    delete(page, "Hello")
    expect_turns(page)
    expect_titles(page, HTML)
    expect_titles(second_tab(page), HTML)


def test_an_edit_is_sent_again_and_loses_no_later_turn(page):
    def edit(index, text, answer):
        answer_with(page, answer)
        page.get_by_role("button", name="Edit").nth(index).click()
        page.get_by_label("Edited text").nth(index).fill(text)
        with page.expect_request("**/completions") as asked:
            page.keyboard.press("Enter")
        return [message["content"] for message in asked.value.post_data_json["messages"]]

    exchange(page, "A", "1")
    exchange(page, "B", "2")
    assert edit(1, "C", "3") == ["A", "1", "C"]
    expect_turns(page, "A", "1", "C", "3")
    assert edit(0, "D", "4") == ["D"]
    expect_turns(page, "D", "4")
    expect_titles(page, "D", "A")
    page.get_by_role("link", name="A").click()
    expect_turns(page, "A", "1", "C", "3")


def test_two_tabs_follow_each_other_and_neither_writes_over_the_other(page):
    exchange(page, "A", "1")
    tab = second_tab(page)
    expect_turns(tab, "A", "1")
    exchange(tab, "B", "2")
    expect_turns(page, "A", "1", "B", "2")

    answer = hold_answer(page)
    say(page, "C")
    expect(tab.locator(".question").last).to_have_text("C")
    exchange(tab, "D", "4")
    answer("3")
    expect_titles(page, "A", "A")
    page.wait_for_url(lambda url: url != tab.url)
    expect(page.locator("#notice")).to_contain_text("Another tab changed this chat")
    expect_turns(second_tab(page), "A", "1", "B", "2", "C", "3")
    expect_turns(second_tab(tab), "A", "1", "B", "2", "C", "", "D", "4")


def test_a_full_store_says_so_and_loses_nothing(page, server):
    limit = {"origin": server.url, "quotaSize": 100_000}
    session = page.context.new_cdp_session(page)
    session.send("Storage.overrideQuotaForOrigin", limit)
    exchange(page, "Small", "1")
    page.get_by_role("button", name="New chat").click()
    large = secrets.token_urlsafe(200_000)
    page.evaluate("document.styleSheets[1].insertRule('.question, #prompt { white-space: pre !important }')")
    exchange(page, large, "2")
    expect(page.locator("#notice")).to_contain_text("This chat is not saved: this browser's storage is full")
    with page.expect_download() as download:
        page.locator("#notice").get_by_role("button", name="Download").click()
    assert [each["content"] for each in json.loads(download.value.path().read_text())["messages"]] == [large, "2"]
    page.get_by_role("link", name="Small").click()
    expect_turns(page, "Small", "1")
    expect(page.get_by_text("not saved", exact=True).first).to_be_visible()
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))"), "Leaving must ask."

    session.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    delete(page, "Small")
    expect_titles(second_tab(page), large[:80])


@pytest.mark.parametrize("version", [1, 2])
def test_the_first_version_of_the_store_opens_and_a_newer_one_is_left_alone(page, server, version):
    answer = {"model": "m", "text": "1", "reasoning": "", "status": "", "error": "", "raw": "1", "drafted": "0"}
    summary = {"id": "a", "title": "A", "updated": 1, "revision": 1}
    stores = {"summaries": summary, "exchanges": [{"question": "A", "images": [], "answer": answer}]}
    script = """([version, stores]) => new Promise((resolve) => {
      indexedDB.deleteDatabase("outrider");
      const request = indexedDB.open("outrider", version);
      request.onupgradeneeded = () =>
        Object.entries(stores).forEach(([name, value]) => request.result.createObjectStore(name).put(value, "a"));
      request.onsuccess = () => resolve(request.result.close());
    })"""
    page.evaluate(script, [version, stores])
    page.goto(f"{server.url}/#a")
    if version == 1:
        expect_turns(page, "A", "1")
    else:
        page.wait_for_url(f"{server.url}/")
        exchange(page, "B", "2")
        expect(page.locator("#notice")).to_contain_text("a newer Outrider")


def test_the_picker_has_the_models_that_chat(page):
    def entry(name, *capabilities):
        modalities = ["text", "image"] if "vision" in capabilities else ["text"]
        return {"id": name, "capabilities": capabilities, "input_modalities": modalities}

    data = [entry("embedder", "embedding"), entry(HTML, "completion"), entry("seer", "completion", "vision")]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": data}))
    page.reload()
    picker, attach = page.get_by_label("Model", exact=True), page.get_by_role("button", name="Add images")
    expect(picker.locator("option")).to_have_text([HTML, "seer"])
    expect(attach).to_be_hidden()
    picker.select_option("seer")
    expect(attach).to_be_visible()
    with page.expect_request("**/completions") as asked:
        exchange(page, "A", "1")
    assert asked.value.post_data_json["model"] == "seer"
    page.get_by_role("button", name="New chat").click()
    picker.select_option(HTML)
    page.get_by_role("link", name="A").click()
    expect(picker).to_have_value("seer")
