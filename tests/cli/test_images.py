import json

from outrider import LLM, SamplingParams
from tests.support import TINY
from tests.support.pictures import SMOLVLM, shape

OPTIONS = {"threads": 1, "max_image_tokens": 64, "max_context": 1024}
FLAGS = [
    *(f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()),
    "--temperature=0",
    "--max-tokens=12",
]
QUESTION = "What colour is the triangle?"


def asking(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}]


def test_run_batch_and_python_give_one_answer(cli, tmp_path):
    picture, path = shape("green", "triangle"), tmp_path / "a shape.png"
    picture.save(path)
    with LLM(SMOLVLM, **OPTIONS) as llm:
        result = llm.chat(asking(picture), SamplingParams(temperature=0, max_tokens=12))
    assert "green" in result.text.lower()
    [answer] = cli("run", SMOLVLM, QUESTION, "--image", path, "--json", *FLAGS).objects
    lines = [json.dumps({"messages": asking(str(name))}) for name in (path, tmp_path / "absent.png")]
    good, bad = cli("batch", SMOLVLM, "-", *FLAGS, stdin="\n".join(lines).encode()).objects
    assert answer["token_ids"] == good["token_ids"] == result.token_ids
    assert "absent.png' cannot be read" in bad["error"]


def test_a_mistake_is_found_before_the_weights_are_read(cli, weightless):
    shape("red", "circle").save(path := weightless / "a.png")
    for args, cause in [
        (["--image", "absent.png"], "'absent.png' cannot be read"),
        (["--image", TINY / "config.json"], "is not a PNG"),
        (["--image", path, "--raw"], "--raw skips"),
        (["--image", path], "cannot see images"),
    ]:
        outcome = cli("run", weightless, "Hi", *args)
        assert outcome.status == 2
        assert cause in outcome.err
