"""BERT, and XLM-RoBERTa, which has BERT's layers with its positions shifted and another classifier."""

from dataclasses import dataclass
from functools import partial

from outrider.circuit import CircuitBuilder, Role, Value, Weights
from outrider.models.config import Config
from outrider.models.pooling.circuit import PoolingCircuit
from outrider.models.pooling.encoder import EMBEDDINGS, embed, project, stack, tanh
from outrider.models.pooling.recipe import Recipe

_LAYERS, _CLASSIFIER = Weights("encoder.layer"), Weights("classifier")
_IS_EXACT_GELU = {"gelu": True, "gelu_new": False, "gelu_pytorch_tanh": False}


@dataclass(frozen=True)
class _Layer:
    heads: int
    inner: int
    eps: float
    is_exact_gelu: bool

    def attend(self, c: CircuitBuilder, x: Value, w: Weights) -> Value:
        q, k = (_linear(c, x, w["attention.self"][name], x.width) for name in ("query", "key"))
        v = _linear(c, x, w["attention.self.value"], x.width, Role.SENSITIVE)  # most of all in a text of one word
        return c.item_attention(q, k, v, x.width // self.heads)

    def finish(self, c: CircuitBuilder, x: Value, attended: Value, w: Weights) -> Value:
        x = self._add_and_norm(c, x, attended, w["attention.output"])
        inner = c.gelu(_linear(c, x, w["intermediate.dense"], self.inner), exact=self.is_exact_gelu)
        return self._add_and_norm(c, x, inner, w["output"])

    def norm(self, c: CircuitBuilder, x: Value, w: Weights) -> Value:
        return c.layer_norm(x, w["LayerNorm"], self.eps, old_names=("gamma", "beta"))

    def _add_and_norm(self, c: CircuitBuilder, x: Value, y: Value, w: Weights) -> Value:
        return self.norm(c, c.add(x, _linear(c, y, w["dense"], x.width)), w)


def _linear(c: CircuitBuilder, x: Value, w: Weights, outputs: int, role: Role = Role.UNEVEN) -> Value:
    return c.add(project(c, x, w.tensor("weight", outputs, x.width), role), c.constant(w.tensor("bias", outputs)))


def build(config: Config, recipe: Recipe) -> PoolingCircuit:
    config.refuse("position_embedding_type", "relative positions in an encoder", unless="absolute")
    config.refuse("is_decoder", "an encoder's layers as a decoder")
    is_roberta = config.text("model_type") != "bert"
    width, vocab_size = config.count("hidden_size"), config.count("vocab_size")
    layer = _Layer(
        config.divisor("num_attention_heads", width),
        config.count("intermediate_size"),
        config.number("layer_norm_eps", 1e-12),
        _IS_EXACT_GELU[config.text("hidden_act", "gelu", among=tuple(_IS_EXACT_GELU))],
    )
    first = config.count("pad_token_id", 1, least=0) + 1 if is_roberta else 0
    positions = range(first, config.count("max_position_embeddings", 512, least=first + 1))

    c = CircuitBuilder()
    places = EMBEDDINGS.tensor("position_embeddings.weight", positions.stop, width, rows=(positions,))
    x = layer.norm(c, c.add(embed(c, config, width), c.look_up(places, c.given("position", 1))), EMBEDDINGS)
    modules = [_LAYERS[index] for index in range(config.count("num_hidden_layers", most=1024))]
    score = partial(_score, c, config, recipe, is_roberta) if recipe.task == "rerank" else None
    graphs = stack(c, x, layer, modules, recipe, score)
    family, prefix = ("XLM-RoBERTa", "roberta.") if is_roberta else ("BERT", "bert.")
    return PoolingCircuit(family, graphs, recipe, vocab_size, len(positions), aliases=(("", prefix),))


def _score(c: CircuitBuilder, config: Config, recipe: Recipe, is_roberta: bool, x: Value) -> Value:
    if (len(config.section("id2label").values) or config.count("num_labels", 2)) != 1:
        raise config.unsupported("architectures", "classifiers with several labels. A reranker has one")
    dense, out = (
        (_CLASSIFIER["dense"], _CLASSIFIER["out_proj"]) if is_roberta else (Weights("pooler.dense"), _CLASSIFIER)
    )
    score = c.linear(tanh(c, c.linear(x, dense, x.width, bias=True)), out, 1, bias=True)
    return c.sigmoid(score) if recipe.has_sigmoid else score
