"""Images on their way through a chat template."""

import pytest

from outrider.errors import RequestError
from outrider.text import Conversation, PromptBuilder, Tokenizer
from tests.support.chats import user
from tests.support.pictures import data_url, noise, saved

CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "name": "look", "arguments": {}}]}
PARTS = "{% for p in m.content %}{{ '[<|endoftext|>]' if p.type == 'image' else p.text | trim }}{% endfor %}"
EITHER = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}"


class Syntax:
    placeholder = "<|endoftext|>"

    def expand(self, image):
        return self.placeholder * image.width


def picture(width):
    return {"type": "image", "image": noise(width, 1)}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def build(qwen):
    tokenizer = Tokenizer.load(qwen)

    def build(messages, content=EITHER, images=Syntax(), loop="messages"):  # noqa: B008
        template = f"{{% for m in {loop} %}}<|im_start|>{{{{ m.role }}}}:{content}<|im_end|>{{% endfor %}}"
        prompt = PromptBuilder(qwen, tokenizer, tokenizer.size, template, images).build(Conversation(messages))
        [image_token] = tokenizer.encode(Syntax.placeholder)
        assert prompt.token_ids.count(image_token) == sum(image.width for image in prompt.images)
        shown = "".join("#" if token == image_token else tokenizer.decode([token]) for token in prompt.token_ids)
        return shown.replace("<|im_start|>", "").replace("<|im_end|>", ";"), prompt

    return build


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (EITHER, "user:[#]a[##];assistant:;tool:b[###];"),
        (PARTS, "user:[#]a[##];assistant:;tool:b[###];"),
        ("{{ m.content }}", "user:# a ##;assistant:;tool:b###;"),
        (
            f"{{% if m.role == 'user' %}}{EITHER}{{% else %}}{{{{ m.content }}}}{{% endif %}}",
            "user:[#]a[##];assistant:;tool:b###;",
        ),
    ],
)
def test_an_image_is_a_part_wherever_the_template_takes_one(build, content, expected):
    as_url = {"type": "image_url", "image_url": {"url": data_url(saved(noise(2, 1)))}}
    messages = [
        user([picture(1), text(" a"), text(" "), as_url]),
        CALL,
        {"role": "tool", "content": [text("b"), picture(3)]},
    ]
    shown, prompt = build(messages, content)
    assert shown == expected
    assert [image.width for image in prompt.images] == [1, 2, 3]


def test_a_template_that_reads_only_parts_gets_text_as_parts(build):
    assert build([user("Hi")], PARTS)[0] == "user:Hi;"


def test_an_image_goes_with_a_message_that_the_template_drops(build):
    shown, prompt = build([user([picture(1)]), CALL, user([picture(2)])], loop="messages[-1:]")
    assert (shown, [image.width for image in prompt.images]) == ("user:##;", [2])


def test_a_typed_placeholder_stays_text(build):
    shown, _ = build([user([text("<|endoftext|><|endof"), text("text|>"), picture(2)])])
    assert shown == "user:<|endoftext|><|endoftext|>[##];"


def test_a_follow_up_begins_with_the_same_tokens(build):
    first = [user([picture(40), text("What?")])]
    _, prompt = build(first)
    _, later = build([*first, {"role": "assistant", "content": "Noise."}, user("Why?")])
    assert prompt.boundaries == (len(prompt.token_ids),)
    assert later.token_ids[: len(prompt.token_ids)] == prompt.token_ids
    assert later.images[0].digest == prompt.images[0].digest


@pytest.mark.parametrize(
    ("messages", "how", "cause"),
    [
        ([user([picture(1)])], {"images": None}, "cannot see images: it has no vision tower"),
        ([user([picture(1)])], {"images": "vision is off"}, "cannot see images: vision is off"),
        ([{"role": "system", "content": [picture(1)]}], {}, r"messages\[0\] has an image, which only a user's"),
        ([user([picture(1), {"type": "image", "image": b"Hi"}])], {}, "Image 2 is not a PNG"),
        ([user([{"type": "image", "image": b""}] * 257)], {}, "257 images, and the limit is 256"),
        ([user([{"type": "image_url", "image_url": 5}])], {}, r'content\[0\] has type .* needs "image_url"'),
        ([user([{"type": "video"}])], {}, "only text and images"),
    ],
)
def test_a_mistake_is_named(build, messages, how, cause):
    with pytest.raises(RequestError, match=cause):
        build(messages, **how)
