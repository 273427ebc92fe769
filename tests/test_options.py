"""Options take values as programs really give them, and hold them in Python's plain types."""

import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pytest

from outrider import OutriderError, SamplingParams


@pytest.mark.parametrize(
    ("name", "given", "held"),
    [
        ("max_tokens", np.int64(5), 5),
        ("max_tokens", 64.0, 64),
        ("seed", np.uint64(2**64 - 1), 2**64 - 1),
        ("temperature", 1, 1.0),
        ("top_p", np.float32(0.5), 0.5),
        ("top_p", Fraction(1, 4), 0.25),
        ("ignore_eos", None, False),
        ("stop", "ab", ["ab"]),
        ("stop", ("a", "\udce9"), ["a", "\udce9"]),
        ("cache_salt", "caf\udce9", "caf\udce9"),
        ("logit_bias", MappingProxyType({"7": 1, np.int32(8): -np.inf}), {7: 1.0, 8: -np.inf}),
        ("json_schema", MappingProxyType({"type": "null"}), {"type": "null"}),
    ],
)
def test_a_value_is_held_in_its_plain_form(name, given, held):
    assert repr(getattr(SamplingParams(**{name: given}), name)) == repr(held)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [True, np.True_, Decimal(1), np.array(0.5), "0.5"]),
        ("max_tokens", [np.True_, Decimal(1), np.array(1)]),
        ("ignore_eos", [np.True_, 0, "true"]),
        ("stop", [{"a"}, [b"a"], iter("a")]),
        ("cache_salt", [b"a"]),
    ],
)
def test_what_pydantic_could_convert_is_still_refused(name, values):
    for value in values:
        with pytest.raises(OutriderError, match=f"{name} must be"):
            SamplingParams(**{name: value})


def test_checking_options_does_not_import_pydantics_models():
    script = "import sys, outrider; outrider.SamplingParams(seed=1); sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
