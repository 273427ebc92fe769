"""Stores what the makers' own code computes for `drafter_cases`, and the GGUF files that llama.cpp makes of them.

They need an older transformers, so run it in an environment of its own:

    pip install ".[test]" dflash==0.1.0 speculators==0.9.0 transformers==5.19.0 sentencepiece
    python -m tests.support.drafter_oracles PATH/TO/llama.cpp
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from tests.support import drafter_cases as cases


class Oracle:
    """A drafter in its makers' code. `draft` gives each guess's scores, and the guesses."""

    def __init__(self, target, folder):
        self.target, self.config = target, json.loads((folder / "config.json").read_text())
        self.model = self.build().float().eval()
        if (folder / "model.safetensors").exists():
            self.load(load_file(folder / "model.safetensors"))

    def load(self, tensors):
        self.model.load_state_dict(tensors)

    def hidden_states(self, tokens):
        return self.target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states


class ZLab(Oracle):
    def build(self):
        from dflash import model

        return getattr(model, self.config["architectures"][0])(transformers.Qwen3Config(**self.config))

    def load(self, tensors):
        super().load({name + ".weight" * name.endswith("codebook"): values for name, values in tensors.items()})

    def block(self, features, anchors):
        """From [texts, tokens, features] and each text's next token, to the rows that guess."""
        model, scale = self.model, self.config["dflash_config"].get("input_embedding_scale", 1.0)
        block = torch.full((len(anchors), model.block_size), model.mask_token_id)
        block[:, 0] = anchors
        noise = self.target.get_input_embeddings().weight[block] * scale
        positions = torch.arange(features.shape[1] + model.block_size)[None]
        return model(target_hidden=features, noise_embedding=noise, position_ids=positions)[:, 1:]

    def draft(self, tokens):
        from dflash.model import extract_context_feature

        model, head, anchor = self.model, self.target.lm_head, torch.tensor(tokens[-1:])
        hidden = self.block(extract_context_feature(self.hidden_states(tokens[:-1]), model.target_layer_ids), anchor)
        logits = model.compute_logits(hidden, head)[0]
        if not hasattr(model, "candidate_selector"):
            return logits, logits.argmax(-1).tolist()
        guesses, selector = model.propose(hidden, anchor, head, 0)[0][0], model.candidate_selector
        mixed = selector.predecessor_codebook(torch.cat([anchor, guesses[:-1]])) * selector.hidden_projection(hidden[0])
        return torch.cat([logits, mixed @ selector.successor_codebook.weight.T], 1), guesses.tolist()


class Speculators(Oracle):
    """That library only trains, so the loop over a block's guesses is ours, around its modules."""

    def build(self):
        import speculators

        config = speculators.SpeculatorModelConfig.from_dict(self.config)
        config.transformer_layer_config._attn_implementation = "eager"
        model = speculators.SpeculatorModel.registered_model_class_from_config(config)(config)
        model.embed_tokens.weight.data = self.target.get_input_embeddings().weight.data
        if not model.use_draft_vocab:
            model.lm_head.weight.data = self.target.lm_head.weight.data
        return model

    def load(self, tensors):
        missing, unknown = self.model.load_state_dict(tensors, strict=False)
        assert not unknown, unknown
        assert all(name.startswith(("embed_tokens", "lm_head", "verifier_", "confidence_")) for name in missing), (
            missing
        )

    def blocks(self, features, tokens, is_anchor):
        """Each anchor's hidden states and logits, and the positions of its block."""
        count, shape = int(is_anchor.sum()), (-1, self.model.block_size)
        last = features[..., : self.model.hidden_size]  # only a loss would read it
        hidden, logits, _, _, positions = self.model._backbone_forward(
            features, tokens, is_anchor, last, torch.zeros_like(tokens), max_anchors=count
        )
        return hidden[0].unflatten(0, shape), logits[0].unflatten(0, shape), positions.view(shape)

    def draft(self, tokens):
        model, size = self.model, self.model.block_size
        padded, first = [*tokens, *[0] * size], int(not model.config.sample_from_anchor)
        states = self.hidden_states(padded)
        features = torch.cat([states[number] for number in model.target_layer_ids], -1)
        hidden, logits, _ = self.blocks(
            features, torch.tensor([padded]), torch.arange(len(padded))[None] == len(tokens) - 1
        )
        before, scores, guesses = torch.full((1, size), tokens[-1]), [], []
        for row in range(first, size):
            before[0, row:] = guesses[-1] if guesses else tokens[-1]
            own = logits[0, row]
            if getattr(model, "markov_head", None):
                own = own + model.markov_head.block_bias(prev_token_ids=before, hidden_states=hidden)[0, row]
            best = int(own.argmax())
            if selector := getattr(model, "candidate_selector", None):
                ids, corrected = selector.select(own, hidden[0, row], before[0, row])
                best = int(ids[corrected.argmax()])
                own = torch.cat(
                    [own, selector.transition_scores(hidden[0, row], before[0, row], torch.arange(len(own)))]
                )
            scores.append(own)
            guesses.append(best + int(model.d2t[best]) if model.use_draft_vocab else best)
        return torch.stack(scores), guesses


class Assistant(Oracle):
    def build(self):
        return transformers.Gemma4AssistantForCausalLM(transformers.Gemma4AssistantConfig(**self.config))

    def load(self, tensors):
        super().load(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})

    def read(self, tokens):
        """The target's last hidden states, and its K and V as a step of plain decoding leaves them."""
        out = self.target(tokens, output_hidden_states=True, return_shared_kv_states=True, use_cache=False)
        return out.hidden_states[-1], out.shared_kv_states

    def chain(self, hidden, shared, token, length, follow=None):
        """The logits of each guess after `length` tokens. `follow` has the tokens to go on from, if not the best."""
        first = {"full_attention": 0, "sliding_attention": max(length - self.target.config.sliding_window, 0)}
        shared = {kind: tuple(x[:, :, first[kind] : length] for x in pair) for kind, pair in shared.items()}
        hidden, logits = hidden[:, length - 1 : length], []
        for index in range(cases.DEPTH if follow is None else follow.shape[1]):
            inputs = torch.cat([self.target.get_input_embeddings()(token), hidden], -1)
            out = self.model(inputs_embeds=inputs, position_ids=torch.tensor([[length]]), shared_kv_states=shared)
            hidden, token = out.last_hidden_state, out.logits.argmax(-1) if follow is None else follow[:, index, None]
            logits.append(out.logits)
        return torch.cat(logits, 1)

    def draft(self, tokens):
        [logits] = self.chain(*self.read(torch.tensor([tokens[:-1]])), torch.tensor([tokens[-1:]]), len(tokens) - 1)
        return logits, logits.argmax(-1).tolist()


def open_oracle(target, folder):
    config = json.loads((folder / "config.json").read_text())
    kind = Assistant if "text_config" in config else Speculators if "speculators_model_type" in config else ZLab
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32, attn_implementation="eager")
    return kind(model.eval().requires_grad_(False), folder)


def convert(llama_cpp, folder, file, *arguments):
    """Runs llama.cpp's converter on a checkpoint that has no tokenizer."""
    import runpy

    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    if "conversion" not in sys.modules:  # it needs its own version of the gguf package
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
    from conversion import base, gemma, qwen

    for kind in (gemma.Gemma4Model, qwen.Qwen3_5TextModel):
        kind.set_vocab = lambda self: base.TextModel._set_vocab_none(self)
    sys.argv = ["convert", str(folder), "--outfile", str(file), *map(str, arguments)]
    runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


def name_architecture(folder, name):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [name]}))


@torch.no_grad()
def store_drafts(work):
    cases.ORACLE.mkdir(exist_ok=True)
    results, folders = {}, {name: cases.write_case(work, name) for name in cases.CASES}
    for name, (target, drafter) in folders.items():
        oracle = open_oracle(target, drafter)
        scores, guesses = zip(*(oracle.draft(cases.TOKENS[: anchor + 1]) for anchor in cases.ANCHORS), strict=True)
        results |= {f"{name}.scores": torch.stack(scores).numpy(), f"{name}.guesses": np.array(guesses, np.int16)}
    np.savez(cases.ORACLE / "drafts.npz", **results)


def store_conversions(llama_cpp, work):
    folders = {name: cases.write_case(work, name) for name in cases.CONVERTED}
    name_architecture(work / "qwen35", "Qwen3_5ForCausalLM")
    name_architecture(work / "gemma4", "Gemma4ForCausalLM")
    vocabulary = {"model": {"vocab": {str(token): token for token in range(cases.VOCAB)}}, "added_tokens": []}
    (work / "assistant/tokenizer.json").write_text(json.dumps(vocabulary))  # the converter counts its tokens
    for name, (target, drafter) in folders.items():
        convert(llama_cpp, drafter, cases.ORACLE / f"{name}.gguf", "--outtype", "f16", "--target-model-dir", target)
    convert(llama_cpp, work / "qwen35", cases.ORACLE / "mtp-qwen35.gguf", "--outtype", "f32", "--mtp")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        store_drafts(Path(folder, "drafts"))
        store_conversions(Path(sys.argv[1]), Path(folder, "conversions"))
