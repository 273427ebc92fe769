"""Every name, signature, flag and route of every release is still there, with the same defaults."""

import pytest

from outrider import LLM
from tests.releases import RELEASES, read_record
from tests.releases.interface import breaks, describe_commands, describe_python, describe_routes
from tests.releases.models import token_ids, write_model


def all_breaks(name, current):
    return [found for release in RELEASES for found in breaks(read_record(release, name), current, release)]


def test_python():
    assert all_breaks("python", describe_python()) == []


def test_commands():
    assert all_breaks("commands", describe_commands()) == []


def test_routes(release_models):
    assert all_breaks("routes", describe_routes(write_model(release_models, "tiny"))) == []


@pytest.mark.parametrize("release", RELEASES)
def test_engine_options_keep_their_names_and_defaults(release, release_models):
    """An exported prefix depends on the backend, the drafter and every format."""
    model, prompt = write_model(release_models, "qwen35"), token_ids(40)
    with LLM(model, **read_record(release, "engine-options")) as stated, LLM(model) as unstated:
        assert stated.export_prefix(prompt) == unstated.export_prefix(prompt)


@pytest.mark.parametrize(
    ("current", "found"),
    [
        ({"f": {"default": "1", "required": ["x"], "values": ["a", "b"], "new": {}}, "g": {}}, []),
        ({"f": {"default": "1", "required": []}}, []),
        ({"g": {}}, ["/f is gone"]),
        ({"f": {"default": "2"}}, ["/f/default was 1, and is 2"]),
        ({"f": {"default": "1", "required": ["x", "y"]}}, ["/f now requires y"]),
        ({"f": {"default": "1", "values": ["b"]}}, ["/f no longer takes a"]),
    ],
)
def test_only_additions_are_allowed(current, found):
    assert list(breaks({"f": {"default": "1", "required": ["x"], "values": ["a"]}}, current)) == found
