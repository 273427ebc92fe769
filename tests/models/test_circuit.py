"""What `load_circuit` returns is public, and behaves as a frozen dataclass, as in release d1d567f."""

from dataclasses import fields, replace

from outrider import load_circuit
from tests.support import TINY


def test_a_circuit_has_the_releases_fields_in_their_order():
    names = ["family", "max_context", "forward", "logits", "draft", "aliases", "stored", "draft_vocabulary"]
    assert [field.name for field in fields(load_circuit(TINY))][: len(names)] == names


def test_a_circuit_can_be_had_without_its_head():
    circuit = load_circuit(TINY)
    headless = replace(circuit, draft=None)
    assert (list(circuit.graphs), list(headless.graphs)) == (["forward", "logits", "draft"], ["forward", "logits"])
    assert circuit.num_draft_parameters > headless.num_draft_parameters == 0
    assert headless.num_parameters == circuit.num_parameters


def test_circuits_are_equal_if_they_share_their_graphs_and_settings():
    circuit = load_circuit(TINY)
    assert {circuit, replace(circuit), replace(circuit, stored={circuit.lm_head: None})} == {circuit}
    assert circuit not in (replace(circuit, draft=None), replace(circuit, max_context=1), load_circuit(TINY))
