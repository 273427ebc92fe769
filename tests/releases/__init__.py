"""Holds this code to what each release did. `scripts/record-release` makes the records.

The same code observes a release and the checkout, so it uses only Outrider's public interface, and no other test's
helpers. Add cases freely, but never change one that a release has recorded.
"""

import json
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDS = FIXTURES / "releases"
RELEASES = sorted(bits.parent.name for bits in RECORDS.glob("*/bits"))
REPLACED = {"avxvnni": "avx2", "i8mm": "neon"}  # these sets have no records of their own, and are held to another's


def read_record(release, name):
    return json.loads((RECORDS / release / f"{name}.json").read_text(encoding="utf-8"))
