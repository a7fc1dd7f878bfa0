"""Writes a Hugging Face checkpoint's tokenizer.json and chat template as GGUF metadata."""

import base64
import re
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.hf_config import read_json_object
from llmdeploy.errors import InputError
from llmdeploy.text.pre_tokenizers import GPT2_PATTERN, PRE_TOKENIZERS
from llmdeploy.text.vocabulary import SENTENCEPIECE_SPACE, TokenizerKind

Json = dict[str, Any]
_TOKENIZER_FILE = "tokenizer.json"
# Prepend, Replace and Strip are SentencePiece's handling of spaces.
_SUPPORTED_NORMALIZERS = {
    TokenizerKind.SENTENCEPIECE: ("Prepend", "Replace", "NFC"),
    TokenizerKind.GEMMA4: ("Replace",),
    TokenizerKind.BYTE_LEVEL_BPE: ("NFC",),
    TokenizerKind.WORDPIECE: ("BertNormalizer",),
    TokenizerKind.UNIGRAM: ("Precompiled", "Replace", "Strip"),
}
# Some makers do not mark such tokens as special, although they are.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>")


def add_vocabulary(writer: GGUFWriter, folder: Folder, vocab_size: int) -> None:
    """Adds the `tokenizer.*` keys. The tokenizer's other files must have been fetched already."""
    tokenizer = read_json_object(folder, _TOKENIZER_FILE)
    name = folder.display_name(_TOKENIZER_FILE)
    kind = _tokenizer_kind(tokenizer, name)
    normalizers = _steps_by_type(tokenizer.get("normalizer"))
    for normalizer in normalizers:
        if normalizer not in _SUPPORTED_NORMALIZERS[kind]:
            raise InputError(f"{name}: its normalizer {normalizer} is not supported")

    tokens, token_types = _list_tokens(tokenizer, kind, vocab_size, name)
    writer.add_tokenizer_model(kind.value)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    if "NFC" in normalizers:
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    if kind is TokenizerKind.BYTE_LEVEL_BPE:
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer, name))
    elif kind is TokenizerKind.WORDPIECE:
        _add_wordpiece_settings(writer, tokenizer, name)
    else:
        writer.add_add_space_prefix(_prepends_space(tokenizer))
    if kind is TokenizerKind.SENTENCEPIECE:
        writer.add_token_scores(_scores_from_merges(tokens, tokenizer["model"]["merges"]))
    elif kind is TokenizerKind.UNIGRAM:
        _add_unigram_settings(writer, tokenizer, vocab_size)

    if kind in (TokenizerKind.WORDPIECE, TokenizerKind.UNIGRAM):
        _add_encoder_tokens(writer, tokenizer, name)
        config = read_json_object(folder, "config.json")
        writer.add_token_type_count(config.get("type_vocab_size", 1))
    else:
        _add_special_vocab(writer, folder, kind, vocab_size)


def _add_special_vocab(
    writer: GGUFWriter, folder: Folder, kind: TokenizerKind, vocab_size: int
) -> None:
    """Adds the merges, and the special tokens and chat template of the files beside them."""
    special = SpecialVocab(
        folder.fetch(_TOKENIZER_FILE).parent,
        load_merges=kind is not TokenizerKind.SENTENCEPIECE,
        special_token_types=("bos", "eos", "unk", "sep", "pad", "mask"),
        n_vocab=vocab_size,
    )
    if kind is TokenizerKind.BYTE_LEVEL_BPE:
        # SmolLM3 and GLM split text as Llama 3 does, but do not start it with a BOS.
        special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _tokenizer_kind(tokenizer: Json, name: str) -> TokenizerKind:
    """Old files do not name their model's type, but each type has a key of its own."""
    model = tokenizer.get("model") or {}
    if model.get("type") == "BPE" or "merges" in model:
        if not model.get("byte_fallback"):
            return TokenizerKind.BYTE_LEVEL_BPE
        is_gemma4 = any(added["content"] == "<|turn>" for added in tokenizer["added_tokens"])
        return TokenizerKind.GEMMA4 if is_gemma4 else TokenizerKind.SENTENCEPIECE
    if model.get("continuing_subword_prefix") == "##":
        return TokenizerKind.WORDPIECE
    if model.get("unk_id") is not None and not model.get("byte_fallback"):
        return TokenizerKind.UNIGRAM
    raise InputError(
        f"{name}: only BPE, BERT's WordPiece and Unigram without byte fallback are supported"
    )


def _list_tokens(
    tokenizer: Json, kind: TokenizerKind, vocab_size: int, name: str
) -> tuple[list[str], list[int]]:
    """Returns each token's text as GGUF spells it, and its type."""
    model = tokenizer["model"]
    ids = model["vocab"]
    if kind is TokenizerKind.UNIGRAM:
        ids = {text: token for token, (text, _) in enumerate(model["vocab"])}
    if (last := max(ids.values())) >= vocab_size:
        raise InputError(f"{name} has the token {last}, but the model has only {vocab_size}")

    # The embedding matrix is often padded beyond the last token.
    tokens = [f"[PAD{token}]" for token in range(vocab_size)]
    types = [TokenType.UNUSED] * vocab_size
    for text, token in ids.items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x..>", text)
        types[token] = TokenType.BYTE if is_byte else TokenType.NORMAL
        if kind is TokenizerKind.WORDPIECE:
            text = text[2:] if text.startswith("##") else SENTENCEPIECE_SPACE + text
        tokens[token] = text
    for added in tokenizer.get("added_tokens", []):
        token = added["id"]
        text = added["content"]
        if token >= vocab_size:  # Gemma 3 1B has its larger siblings' image token, but no row.
            continue
        if added["special"] or _LOOKS_SPECIAL.fullmatch(text):
            types[token] = TokenType.CONTROL
        else:
            types[token] = TokenType.USER_DEFINED
            if model.get("byte_fallback"):  # Such tokens are sought before spaces are replaced.
                text = text.replace(SENTENCEPIECE_SPACE, " ")
        tokens[token] = text
    if kind is TokenizerKind.UNIGRAM:
        types[model["unk_id"]] = TokenType.UNKNOWN
    return tokens, list(map(int, types))


def _add_wordpiece_settings(writer: GGUFWriter, tokenizer: Json, name: str) -> None:
    normalizer = _steps_by_type(tokenizer.get("normalizer")).get("BertNormalizer", {})
    splits_like_bert = list(_steps_by_type(tokenizer.get("pre_tokenizer"))) == ["BertPreTokenizer"]
    if not (
        splits_like_bert and normalizer.get("clean_text") and normalizer["handle_chinese_chars"]
    ):
        raise InputError(f"{name}: WordPiece is supported only with BERT's way of finding words")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", normalizer["lowercase"])
    if normalizer["strip_accents"] is not None:  # Without it, accents go if capitals do.
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", normalizer["strip_accents"])


def _add_unigram_settings(writer: GGUFWriter, tokenizer: Json, vocab_size: int) -> None:
    scores = [float(score) for _, score in tokenizer["model"]["vocab"]]
    writer.add_token_scores(scores + [-10000.0] * (vocab_size - len(scores)))
    normalizers = _steps_by_type(tokenizer.get("normalizer"))
    if charsmap := normalizers.get("Precompiled", {}).get("precompiled_charsmap"):
        writer.add_precompiled_charsmap(base64.b64decode(charsmap))
    # transformers has written SentencePiece's merging of spaces in either of these ways.
    splits_at_spaces = "WhitespaceSplit" in _steps_by_type(tokenizer.get("pre_tokenizer"))
    writer.add_remove_extra_whitespaces(splits_at_spaces or "Replace" in normalizers)


def _add_encoder_tokens(writer: GGUFWriter, tokenizer: Json, name: str) -> None:
    """Takes an encoder's special tokens from its post-processor. The config may not name them."""
    processor = tokenizer.get("post_processor") or {}
    if processor.get("type") in ("BertProcessing", "RobertaProcessing"):
        start_id = processor["cls"][1]
        end_id = processor["sep"][1]
        doubles_separator = processor["type"] == "RobertaProcessing"
    else:
        layout = [
            processor["special_tokens"][item["SpecialToken"]["id"]]["ids"]
            if "SpecialToken" in item
            else item["Sequence"]["id"]
            for item in processor.get("pair", [])
        ]
        match layout:
            case [[start_id], "A", *middle, "B", [end_id]] if middle in (
                [[end_id]],
                [[end_id], [end_id]],
            ):
                doubles_separator = len(middle) == 2
            case _:
                raise InputError(f"{name}: it must mark its inputs as BERT or RoBERTa does")
    model = tokenizer["model"]
    unknown_id = model["unk_id"] if "unk_id" in model else model["vocab"][model["unk_token"]]
    writer.add_unk_token_id(unknown_id)
    writer.add_bos_token_id(start_id)
    writer.add_eos_token_id(end_id)
    writer.add_sep_token_id(end_id)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(doubles_separator)


def _scores_from_merges(tokens: list[str], merges: list[Any]) -> list[float]:
    """SentencePiece merges the best-scored piece first, so a piece's score is minus its rank."""
    ranks: dict[str, int] = {}
    for merge in merges:
        halves = merge.split(" ") if isinstance(merge, str) else merge
        ranks.setdefault("".join(halves), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _pipeline_steps(component: Json | None) -> list[Json]:
    """Lists the steps of a normalizer or a pre-tokenizer, which may be one step or a Sequence."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    return component.get("pretokenizers") or component.get("normalizers") or []


def _steps_by_type(component: Json | None) -> dict[str, Json]:
    return {step["type"]: step for step in _pipeline_steps(component)}


def _prepends_space(tokenizer: Json) -> bool:
    for component in ("normalizer", "pre_tokenizer"):
        for step in _pipeline_steps(tokenizer.get(component)):
            if step["type"] == "Prepend":
                return True
            if step["type"] == "Metaspace":
                return step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
    return False


def _pre_tokenizer_name(tokenizer: Json, name: str) -> str:
    """Returns the value of `tokenizer.ggml.pre` that splits text by the same patterns."""
    patterns = []
    for step in _pipeline_steps(tokenizer.get("pre_tokenizer")):
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(r"\p{N}")
        elif step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            if step.get("use_regex", True):
                patterns.append(GPT2_PATTERN)
        else:
            # A step without a pattern matches no known one, and its type appears in the error.
            pattern = step.get("pattern", {}).get("Regex", step["type"])
            patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
    matching = [key for key, family in PRE_TOKENIZERS.items() if list(family.patterns) == patterns]
    if not matching:
        raise InputError(f"{name}: its pre-tokenizer is not supported: {patterns!r:.300}")
    ignore_merges = tokenizer["model"].get("ignore_merges", False)
    exact = [key for key in matching if PRE_TOKENIZERS[key].ignore_merges == ignore_merges]
    return (exact or matching)[0]
