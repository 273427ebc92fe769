"""Qwen3's dense models."""

from outrider.checkpoints import TextDefaults
from outrider.checkpoints.text_defaults import RerankPrompt
from outrider.models.family import Family, ModelType
from outrider.models.layers.advice import QWEN3_ADVICE
from outrider.models.qwen3 import gguf, model

_RERANK = RerankPrompt(
    opening="<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: ",
    between="\n<Document>:",
    closing="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)
_TEXT = TextDefaults(tokenizer_class="Qwen2Tokenizer", sampling_advice=QWEN3_ADVICE, rerank_prompt=_RERANK)

FAMILY = Family(
    model_types={"qwen3": ModelType(model.build, _TEXT)},
    gguf_architectures={"qwen3": gguf.map_qwen3},
)
