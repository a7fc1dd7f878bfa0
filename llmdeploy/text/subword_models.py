"""Builds each kind of tokenizer's algorithm, which turns text without special tokens into ids."""

import re
from collections.abc import Callable

import tokenizers
from gguf import TokenType
from tokenizers import Regex, models, normalizers, piece_normalizers, pre_tokenizers

from llmdeploy.text.vocabulary import SENTENCEPIECE_SPACE, TokenizerKind, Vocabulary

Encode = Callable[[str], list[int]]

_MAX_WORDPIECE_CHARACTERS = 100  # BERT makes a longer word one unknown token.


def build_subword_model(vocabulary: Vocabulary) -> Encode:
    return _BUILDERS[vocabulary.kind](vocabulary)


def _compile(tokenizer: tokenizers.Tokenizer) -> Encode:
    compiled = tokenizer.compile()
    return lambda text: compiled.encode(text).ids


def _byte_level_bpe(vocabulary: Vocabulary) -> Encode:
    family = vocabulary.pre_tokenizer
    merges = _stored_merges(vocabulary)
    model = models.BPE(vocabulary.ids, merges, ignore_merges=family.ignore_merges, byte_level=True)
    tokenizer = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern)) for pattern in family.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return _compile(tokenizer)


def _sentencepiece(vocabulary: Vocabulary) -> Encode:
    return _byte_fallback_bpe(vocabulary, _merges_from_scores(vocabulary))


def _gemma4(vocabulary: Vocabulary) -> Encode:
    encode_part = _byte_fallback_bpe(vocabulary, _stored_merges(vocabulary))

    def encode(text: str) -> list[int]:
        # A run of line breaks that is a token stays whole, whatever the merges would make of it.
        ids = []
        for part in re.split(r"(\n+)", text):
            if part.startswith("\n") and part in vocabulary.ids:
                ids.append(vocabulary.ids[part])
            elif part:
                ids += encode_part(part)
        return ids

    return encode


def _byte_fallback_bpe(vocabulary: Vocabulary, merges: list[tuple[str, str]]) -> Encode:
    encode = _compile(tokenizers.Tokenizer(models.BPE(vocabulary.ids, merges, byte_fallback=True)))
    return lambda text: encode(text.replace(" ", SENTENCEPIECE_SPACE))


def _stored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Some files hold merges of tokens that they lack. These never apply, and are left out."""
    ids = vocabulary.ids
    merges = []
    for merge in vocabulary.settings["merges"]:
        left, _, right = merge.decode(errors="replace").partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _merges_from_scores(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours whose union has the best score.

    That is the same as BPE with every possible merge, in the order of the scores.
    """
    ids = vocabulary.ids
    scores = vocabulary.settings["scores"].tolist()
    best_first = sorted(
        vocabulary.texts_with_type(TokenType.NORMAL),
        key=lambda text: (-scores[ids[text]], -len(text), text),
    )
    return [
        (text[:split], text[split:])
        for text in best_first
        for split in range(len(text) - 1, 0, -1)
        if text[:split] in ids and text[split:] in ids
    ]


def _wordpiece(vocabulary: Vocabulary) -> Encode:
    """GGUF marks the pieces that start a word, where BERT marks those that continue one."""
    settings = vocabulary.settings
    pieces = [
        text[1:] if text.startswith(SENTENCEPIECE_SPACE) else f"##{text}"
        for text in vocabulary.texts
    ]
    model = models.WordPiece(
        {piece: token for token, piece in enumerate(pieces)},
        unk_token=pieces[settings["unknown_token_id"]],
        max_input_chars_per_word=_MAX_WORDPIECE_CHARACTERS,
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=settings.get("normalizer.lowercase", True),
        strip_accents=settings.get("normalizer.strip_accents"),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return _compile(tokenizer)


def _unigram(vocabulary: Vocabulary) -> Encode:
    settings = vocabulary.settings
    scored = zip(vocabulary.texts, vocabulary.types, settings["scores"].tolist(), strict=True)
    # No space reaches the model, so a piece with one never matches. Text cannot spell these tokens.
    pieces = [
        (text, score) if token_type == TokenType.NORMAL else (f" {token}", 0.0)
        for token, (text, token_type, score) in enumerate(scored)
    ]
    tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=settings["unknown_token_id"]))
    if "precompiled_charsmap" in settings:
        tokenizer.normalizer = normalizers.Precompiled(settings["precompiled_charsmap"].tobytes())
    merges_spaces = settings.get("remove_extra_whitespaces")
    tokenizer.piece_normalizer = piece_normalizers.Metaspace(
        prepend="always" if settings.get("add_space_prefix") else "never",
        whitespace_match="any_unicode" if merges_spaces else "only_space",
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(SENTENCEPIECE_SPACE, "merged_with_next")
    return _compile(tokenizer)


_BUILDERS: dict[TokenizerKind, Callable[[Vocabulary], Encode]] = {
    TokenizerKind.SENTENCEPIECE: _sentencepiece,
    TokenizerKind.BYTE_LEVEL_BPE: _byte_level_bpe,
    TokenizerKind.GEMMA4: _gemma4,
    TokenizerKind.WORDPIECE: _wordpiece,
    TokenizerKind.UNIGRAM: _unigram,
}
