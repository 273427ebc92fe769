"""Images in the three APIs, with a published model that sees them."""

import base64

import psutil
import pytest

from outrider.server.protocols.chat import ChatRequest
from outrider.server.protocols.messages import MessageRequest
from outrider.server.protocols.responses import ResponseRequest
from outrider.server.routing import prefixes
from tests.server.running import command, serving, user
from tests.support.pictures import SMOLVLM, blank_png, data_url, noise, printed, saved, shape

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
REQUESTS = {CHAT: ChatRequest, RESPONSES: ResponseRequest, MESSAGES: MessageRequest}
PNG = saved(noise(64, 48))
CIRCLE, SQUARE = saved(shape("red", "circle")), saved(shape("blue", "square"), "WEBP")
WORD = saved(printed("HOTEL"), "JPEG")
COLOUR, SHAPE = "What colour is the object?", "What shape is the object?"


def parts(route, data, media_type="image/png", text="What?"):
    if route == MESSAGES:
        source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
        return [{"type": "image", "source": source}, {"type": "text", "text": text}]
    if route == RESPONSES:
        image = {"type": "input_image", "image_url": data_url(data, media_type), "detail": "auto"}
        return [image, {"type": "input_text", "text": text}]
    return [{"type": "image_url", "image_url": {"url": data_url(data, media_type)}}, {"type": "text", "text": text}]


def asking(route, content):
    return (
        {"input": user(content), "max_output_tokens": 1}
        if route == RESPONSES
        else {"messages": user(content), "max_tokens": 1}
    )


def after_a_call(route, content):
    call = {"name": "look", "arguments": "{}"}
    turns = {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": content},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "c", **call},
            {"type": "function_call_output", "call_id": "c", "output": content},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            *user([{"type": "tool_result", "tool_use_id": "c", "content": content}]),
        ],
    }
    body = asking(route, "Take a look.")
    body["input" if route == RESPONSES else "messages"] += turns[route]
    return body


def translated(route, body, sees_images=True):
    return REQUESTS[route].model_validate(body).translate({}, sees_images)


def refusal(response, status=400):
    assert response.status_code == status
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("data", "media_type", "question", "word"),
    [
        pytest.param(CIRCLE, "image/png", COLOUR, "red", id="red"),
        pytest.param(CIRCLE, "image/png", SHAPE, "circle", id="circle"),
        pytest.param(SQUARE, "image/webp", COLOUR, "blue", id="blue"),
        pytest.param(SQUARE, "image/webp", SHAPE, "square", id="square"),
        pytest.param(WORD, "image/jpeg", "What word is written in the image?", "hotel", id="hotel"),
    ],
)
def test_both_sdks_get_the_same_right_answer(seeing, data, media_type, question, word):
    chat, item, turn = (user(parts(route, data, media_type, question)) for route in REQUESTS)
    text = seeing.openai.chat.completions.create(model="any", messages=chat).choices[0].message.content
    assert word in text.lower(), text
    assert seeing.openai.responses.create(model="any", input=item).output_text == text
    with seeing.anthropic.messages.stream(model="any", messages=turn, max_tokens=99) as stream:
        assert stream.get_final_text() == text
        usage = stream.get_final_message().usage
    assert usage.cache_read_input_tokens > 64  # the image's
    counted = seeing.anthropic.messages.count_tokens(model="any", messages=turn).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens


def test_an_image_in_a_tool_s_result_is_seen(seeing):
    # Agents take the media type from a file's name.
    bodies = {route: after_a_call(route, parts(route, CIRCLE, "image/jpeg", COLOUR)) for route in REQUESTS}
    conversations = [translated(route, body).prompts[0].messages for route, body in bodies.items()]
    assert conversations[0][-1] == conversations[1][-1] == conversations[2][-1]
    [block] = seeing.anthropic.messages.create(model="any", **bodies[MESSAGES] | {"max_tokens": 99}).content
    assert "red" in block.text.lower(), block.text


@pytest.mark.parametrize(("route", "kind"), [(CHAT, "image_url"), (RESPONSES, "input_image"), (MESSAGES, "image")])
def test_a_model_that_cannot_see_refuses_a_user_s_image_and_notes_a_tool_s(server, route, kind):
    content = parts(route, PNG)
    assert "cannot see images" in refusal(server.http.post(route, json=asking(route, content)))
    noted = translated(route, after_a_call(route, content), sees_images=False).prompts[0].messages[-1]["content"]
    assert noted.startswith(f"[Left out, as this model cannot read it: {kind}]")


def test_no_path_is_read_and_no_url_is_fetched(seeing, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for url in (str(path), path.as_uri(), f"{seeing.url}/fetched.png"):
        for route, image in [
            (CHAT, {"type": "image_url", "image_url": {"url": url}}),
            (CHAT, {"type": "image", "image": url}),
            (RESPONSES, {"type": "input_image", "image_url": url}),
            (MESSAGES, {"type": "image", "source": {"type": "url", "url": url}}),
        ]:
            message = refusal(seeing.http.post(route, json=asking(route, [image])))
            assert "must be a data URL" in message or "is not supported" in message
            assert "Left out" in translated(route, after_a_call(route, [image])).prompts[0].messages[-1]["content"]
    assert not seeing.metric("requests_total", status="404")


def test_only_images_may_take_a_body_past_its_limit(seer, service):
    with serving(seer, max_body=2000, max_image_body=20_000) as server:
        for route in (CHAT, MESSAGES):
            path, body = "/tokenize" if route == CHAT else f"{route}/count_tokens", asking(route, parts(route, PNG))
            assert server.http.post(path, json=body).status_code == 200
            for content in (parts(route, PNG, text="a" * 2000), parts(route, PNG) * 2):
                assert "--max-image-body, 19.5 KiB" in refusal(server.http.post(path, json=asking(route, content)), 413)
    with serving(service, max_body=2000) as server:
        assert refusal(server.http.post(CHAT, json=asking(CHAT, parts(CHAT, PNG))), 413).endswith("is 2.0 KiB.")


def test_a_replica_is_chosen_by_the_image_too():
    first, again, other = (prefixes(translated(CHAT, asking(CHAT, parts(CHAT, data)))) for data in (PNG, PNG, b"other"))
    assert first == again
    assert not set(first) & set(other)


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="the cap on memory needs Linux")
def test_a_bad_image_is_refused_under_a_cap_on_memory():
    gigapixel = blank_png(32_768, 32_768)
    assert len(gigapixel) < 1 << 20
    with command("--threads=1", "--max-context=2048", "--max-seqs=1", model=SMOLVLM) as (process, server):
        server.http.post(CHAT, json=asking(CHAT, "Hi")).raise_for_status()
        inside = psutil.Process(process.pid)
        inside.rlimit(psutil.RLIMIT_DATA, (inside.memory_info().data + (200 << 20),) * 2)
        for route in REQUESTS:
            for data, media_type, cause in [
                (PNG[: len(PNG) // 2], "image/png", "Image 1 is damaged or cut short"),
                (WORD[:2000], "image/jpeg", "Image 1 is damaged or cut short"),
                (PNG, "application/pdf", "media type 'application/pdf'"),
                (gigapixel, "image/png", "32,768 x 32,768 pixels"),
            ]:
                for make in (asking, after_a_call):
                    body = make(route, parts(route, data, media_type)) | {"stream": True}
                    assert cause in refusal(server.http.post(route, json=body))
            mislabelled = asking(route, parts(route, PNG, "image/gif"))
            assert "its data is image/png" in refusal(server.http.post(route, json=mislabelled))
        server.http.post(CHAT, json=asking(CHAT, "Hi")).raise_for_status()
