import pytest

from outrider.cli.wording import explain
from outrider.errors import CheckpointError, OptionError, RequestError
from tests.support.systems import IS_WINDOWS


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["run", "Hi"], "safetensors"),  # so each of the others was found before the weights were looked for
        (["run", ""], "The prompt is empty"),
        (["run"], "The prompt is empty"),
        (["run", "caf\udce9"], "must be text in UTF-8"),
        (["run", "word " * 99, "--max-context", "32"], "raise --max-context"),
        (["run", "word " * 99, "--kv-tokens", "32"], "raise --kv-tokens"),
        (["run", "Hi", "--top-p", "2"], "--top-p must be a number"),
        (["run", "Hi", "--threads", "[bold]max_seqs=[/x]"], "not '[bold]max_seqs=[/x]'."),
        (["run", "Hi", "--logit-bias", "99999=1"], "out of range"),
        (["run", "Hi", "--regex", "(a"], "unclosed group"),
        (["run", "Hi", "--json-schema", '{"uniqueItems": true}'], "uniqueItems"),
        (["batch", "-", "--regex", "(a"], "unclosed group"),
        (["run", "Hi", "--logit-bias", "5"], "--logit-bias must be a JSON object or KEY=VALUE"),
        (["run", "Hi", "--chat-template-kwargs", "{"], "--chat-template-kwargs must be a JSON object"),
        (["run", "Hi", "--chat-template-kwargs", "[]"], "--chat-template-kwargs must be a JSON object"),
        (["run", "Hi", "--chat-template-kwargs", '{"messages": 1}'], "may not set messages"),
        (["run", "Hi", "--raw", "--system", "x"], "cannot go with --system"),
        (["run", "Hi", "--memory", "1M"], "would fit with --memory "),
        (["run", "Hi", "--tempature", "1"], "--temperature"),
        (["batch", "\x1b[2J\n\nmore"], r"\x1b[2J more"),
        (["batch", "absent.jsonl"], "Cannot read absent.jsonl"),
        (["batch", "."], "Cannot read .: " + ("Permission denied" if IS_WINDOWS else "Is a directory")),
        (["batch", "-", "--logit-bias", "99999=1"], "out of range"),
        (["batch"], "Missing argument"),
        (["plan", "--max-context", "999999"], "--max-context is 999999"),
        (["bench", "--rows", "decoed"], "--rows must be"),
        (["bench", "--repeats", "0"], "--repeats"),
        (["bench", "--max-context", "16"], "Nothing can be measured"),
    ],
)
def test_a_mistake_is_one_paragraph_and_is_found_before_loading(cli, weightless, args, expected):
    status, out, err = cli(args[0], weightless, *args[1:])
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert expected in err


def test_the_suggested_flags_work(cli, weightless):
    message = cli("plan", weightless, "--memory", "20M", "--max-context", "32768").err
    fixes = message.rstrip(".\n").partition("would fit with ")[2].split(" or ")
    assert len(fixes) == 2
    for fix in fixes:
        flags = fix.replace(" and ", " ").split()
        assert cli("plan", weightless, "--memory", "20M", "--max-context", "32768", *flags).status == 0


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "The model's memory is 5. Use memory=1G and top_k=2.",
            "The model's memory is 5. Use --memory 1G and --top-k 2.",
        ),
        ("seed must be 1, not 'a top_k=1 \\' max_seqs '.", "--seed must be 1, not 'a top_k=1 \\' max_seqs '."),
        ("It would fit with prefix_cache=False.", "It would fit with --no-prefix-cache."),
        ("top_k must be 1, not 'cut short max_seqs.", "--top-k must be 1, not 'cut short max_seqs."),
        ("/a/max_seqs=2, max_seqs/b and max_seqs.json lack it.", None),
        ("my max_seqs model has no room: raise max_seqs.", "my max_seqs model has no room: raise --max-seqs."),
    ],
)
def test_option_names_become_flags_and_nothing_else_changes(message, expected):
    for kind in (OptionError, RequestError):
        assert explain(kind(message), ["run", "my max_seqs model"]) == (expected or message)
    assert explain(CheckpointError(message)) == message


def test_version_and_no_arguments(cli):
    status, out, _ = cli("--version")
    assert (status, out.split()[0]) == (0, "outrider")
    status, out, _ = cli()
    assert status == 2
    assert "Usage" in out
