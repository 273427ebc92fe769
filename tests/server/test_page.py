"""The chat page, in Chromium."""

import base64
import re

from playwright.sync_api import expect

from tests.server.browsing import HTML, answer_with, choose, finished, needs_chromium, opened, say
from tests.server.running import events, serving, user, wait_until
from tests.support import GREETING
from tests.support.pictures import data_url, printed, saved, shape

pytestmark = needs_chromium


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
        ("# A\n**b *c*** `d*e*` &lt;", "<h2>A</h2><p><strong>b <em>c</em></strong> <code>d*e*</code> &lt;</p>"),
        ("f_g_h 2 * 3 * 4\n$5 or $6\n\n[1]: a", "<p>f_g_h 2 * 3 * 4<br>$5 or $6</p><p>[1]: a</p>"),
        ("3. a\n   - b\n\n4. c", '<ol start="3"><li><p>a</p><ul><li>b</li></ul></li><li><p>c</p></li></ol>'),
        (
            "> a\n\n---\n|b|\n|-:|",
            '<blockquote><p>a</p></blockquote><hr><table><thead><tr><th class="align-right">b</th></tr></thead>'
            "<tbody></tbody></table>",
        ),
    ]:
        answer_with(page, source)
        assert finished(say(page, "Go on")).locator(".text").inner_html() == html


def test_code_is_coloured_and_copied_as_it_was_written(page):
    code = 'if a:\n\n\treturn "<b>$x$"'
    text = f"1. Run:\n\n```Python\n{code}\n```\n```constructor\nif\n```\n```extend\nif"
    page.context.grant_permissions(["clipboard-read"])
    answer_with(page, text)
    answer = finished(say(page, "Go on"))
    assert answer.locator(".t-keyword").all_text_contents() == ["if", "return"]
    assert answer.locator("pre").all_text_contents() == [code + "\n", "if\n", "if"]
    for place, expected in [(".code", code), (".answer footer", text), (".asked", "Go on")]:
        page.locator(place).first.get_by_role("button", name="Copy").click()
        assert page.evaluate("navigator.clipboard.readText()") == expected


def test_formulas_are_set_and_can_do_nothing_else(page):
    inline, display = [r"a_1 * b_1 * \vec c", r"\pmb{\mathbb R}"], [r"\boxed{\frac12}", "\nx\n=\n- y\n"]
    hostile = r"$\href{http://localhost/}{a} \includegraphics{http://localhost/a.png} \htmlClass{answer}{b}$"
    hostile += r' $\htmlData{a"><img src=x}{c} \htmlId{prompt}{d} \begin{alignedat}{2}a&b\end{alignedat}$'
    text = f"${inline[0]}$ \\({inline[1]}\\) \\[{display[0]}\\]\n$${display[1]}$$\n\n`$c$` $\\frac{{$ {hostile}"
    # The last two would take KaTeX minutes.
    endless = [
        r"\def\a{\a\a}\a",
        rf"\def\a{{{'x' * 2000}}}" + r"\a" * 900,
        r"\begin{alignedat}{999999999}\end{alignedat}",
    ]
    answer_with(page, text + "".join(f" ${tex}$" for tex in endless))
    answer = finished(say(page, "Go on")).locator(".text")
    assert answer.locator("annotation").all_text_contents()[:4] == inline + display
    assert answer.locator(".katex-display").count() == 2
    assert answer.locator("code").all_text_contents() == ["$c$", "\\frac{", *endless]
    assert answer.locator("a, img, .answer, #prompt").count() == 0
    assert page.evaluate("document.fonts.load('1em KaTeX_AMS').then((fonts) => fonts.length)") == 1


def test_a_text_that_is_too_much_for_a_library_is_shown_plain(page):
    deep, slow = "*" * 400 + "a" + "*" * 400, "a." * 20_000 + "\n"  # Prism would take hours over the second
    for text, selector, shown in [(deep, ".plain", deep), (f"**A**\n```c#\n{slow}```", "p + .code pre", slow)]:
        answer_with(page, text)
        assert finished(say(page, "Go on")).locator(selector).text_content() == shown
    answer_with(page, "```py\nif")
    assert finished(say(page, "Go on")).locator(".t-keyword").text_content() == "if"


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

        expect(page.get_by_role("button", name="Send")).to_be_visible()
        page.reload()
        expect(page.locator(".pictures img")).to_have_js_property("naturalWidth", 512)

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
