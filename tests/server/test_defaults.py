"""What the flags of `outrider serve` set for every request."""

import pytest

from outrider import SamplingParams
from outrider.cli.app import execute
from tests.server.running import ASK_WEATHER, WEATHER, command, serving, user
from tests.support import GREETING, TINY


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "def ", **fields}).json()["choices"][0]["text"]


def chat(server, text="Hello", **fields):
    return server.openai.chat.completions.create(model="any", messages=user(text), **fields)


def test_a_request_overrides_the_defaults(server, service):
    how = {"temperature": 1.5, "seed": 7}
    with serving(service, params=SamplingParams(**how)) as configured:
        assert complete(configured) == complete(server, **how)
        assert complete(configured, seed=8) == complete(server, **how | {"seed": 8}) != complete(configured)
        assert (
            configured.http.post("/v1/completions", json={"prompt": "a", "seed": -1}).json()["choices"][0]["seed"] != 7
        )
        assert complete(configured, temperature=0) == complete(server, temperature=0)


def test_max_tokens_is_a_cap_on_every_route(service):
    with serving(service, params=SamplingParams(max_tokens=40, ignore_eos=True, temperature=0)) as server:
        counts = [chat(server, max_tokens=limit).usage.completion_tokens for limit in (None, 3, 99)]
        assert counts == [40, 3, 40]
        assert server.http.post("/v1/completions", json={"prompt": "def "}).json()["usage"]["completion_tokens"] == 16
        assert server.openai.responses.create(model="any", input="Hello").usage.output_tokens == 40
        message = server.anthropic.messages.create(model="any", messages=user("Hello"), max_tokens=99)
        assert (message.usage.output_tokens, message.stop_reason) == (40, "max_tokens")
        ended = chat(server, reasoning_effort="none", extra_body={"ignore_eos": False})
        assert ended.choices[0].message.content == GREETING


def test_a_default_that_does_not_fit_a_request_is_left_out(service):
    with serving(service, params=SamplingParams(regex="yes", max_reasoning_tokens=99, temperature=0)) as server:
        assert complete(server) == chat(server).choices[0].message.content == "yes"
        assert chat(server, extra_body={"json_schema": {"const": 5}}).choices[0].message.content.strip() == "5"
        assert (
            chat(server, ASK_WEATHER, tools=[{"type": "function", "function": WEATHER}]).choices[0].message.tool_calls
        )


def test_the_flags(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}!")
    with command("--threads=1", "--served-model-name=my/model", "--max-tokens=2", "--chat-template", template) as run:
        server = run[1]
        reply = chat(server, "def ", extra_body={"ignore_eos": True})
        assert (reply.model, reply.usage.completion_tokens) == ("my/model", 2)
        assert [model.id for model in server.openai.models.list()] == ["my/model"]
        as_chat, raw = (server.http.post("/tokenize", json=b) for b in ({"messages": user("Hi")}, {"prompt": "Hi!"}))
        assert as_chat.json() == raw.json()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--logprobs=1", "--logprobs must be asked for by each request"),
        ("--regex=(", "regex"),
        ("--logit-bias=99999=1", "out of range"),
        ("--served-model-name=", "--served-model-name must be a name"),
    ],
)
def test_a_bad_flag_is_refused_at_the_start(capfd, flag, cause):
    assert execute(["serve", str(TINY), "--port=0", flag]) == 2
    assert cause in capfd.readouterr().err
