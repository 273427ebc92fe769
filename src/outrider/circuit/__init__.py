"""What a model computes and what it keeps, with no word on how."""

from outrider.circuit.builder import CircuitBuilder
from outrider.circuit.graph import DRAFT, FORWARD, LOGITS, Circuit, DraftBlock, DraftScores, Graph, Value
from outrider.circuit.states import ConvWindow, IndexKeys, KvCache, KvRing, LatentCache, RecurrentMatrix, State
from outrider.circuit.weights import Role, Transform, Weight, Weights

__all__ = [
    "DRAFT",
    "FORWARD",
    "LOGITS",
    "Circuit",
    "CircuitBuilder",
    "ConvWindow",
    "DraftBlock",
    "DraftScores",
    "Graph",
    "IndexKeys",
    "KvCache",
    "KvRing",
    "LatentCache",
    "RecurrentMatrix",
    "Role",
    "State",
    "Transform",
    "Value",
    "Weight",
    "Weights",
]
