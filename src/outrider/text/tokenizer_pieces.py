"""Builds an encoder's tokenizer from the pieces of a GGUF file: BERT's WordPiece, or XLM-RoBERTa's Unigram."""

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from outrider.checkpoints.vocabulary import Pieces
from outrider.errors import CheckpointError


def build_piece_backend(pieces: Pieces, model: str) -> tokenizers.Tokenizer:
    is_unigram = pieces.scores is not None
    try:
        backend = _unigram(pieces) if is_unigram else _word_piece(pieces)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"The tokenizer in {model} is damaged: {error}.") from None
    backend.add_tokens(
        [AddedToken(token, special=special, normalized=False) for token, special in pieces.added.items()]
    )
    pair = "bos $A eos eos $B eos" if is_unigram else "bos $A eos $B:1 eos:1"
    backend.post_processor = processors.TemplateProcessing(
        "bos $A eos", pair, [("bos", pieces.bos_id), ("eos", pieces.eos_id)]
    )
    return backend


def _word_piece(pieces: Pieces) -> tokenizers.Tokenizer:
    ids = {token: index for index, token in enumerate(pieces.tokens)}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=pieces.tokens[pieces.unk_id]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=pieces.lowercases, strip_accents=pieces.strips_accents)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend


def _unigram(pieces: Pieces) -> tokenizers.Tokenizer:
    scored = list(zip(pieces.tokens, pieces.scores or (), strict=True))
    backend = tokenizers.Tokenizer(models.Unigram(scored, pieces.unk_id))
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(pieces.charsmap)] if pieces.charsmap else []
    if pieces.trims_spaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    scheme = "always" if pieces.add_space else "never"
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend
