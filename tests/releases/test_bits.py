"""Every kernel set gives the logits, samples and stored state that it gave in every release."""

import pytest

from tests.releases import RECORDS, RELEASES, REPLACED, read_record
from tests.releases.bits import CASES
from tests.support.systems import needs_recorded_bits

pytestmark = [pytest.mark.kernels, needs_recorded_bits]

# Every release has the portable set, and has the same cases for all its sets.
RECORDED = {release: read_record(release, "bits/portable").keys() for release in RELEASES}


@pytest.mark.parametrize("case", sorted(set().union(*RECORDED.values())))
def test_bits_are_those_of_every_release(case, isa, release_models):
    record = f"bits/{REPLACED.get(isa, isa)}"
    releases = [name for name in RELEASES if case in RECORDED[name] and (RECORDS / name / f"{record}.json").exists()]
    if not releases:
        pytest.skip(f"No release has recorded {isa}.")
    observed = CASES[case](release_models)
    for release in releases:
        assert observed == read_record(release, record)[case], f"{release} gave other bits"
