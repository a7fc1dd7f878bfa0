"""Writes a Hugging Face checkpoint's tokenizer.json and chat template as GGUF metadata."""

import re
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.hf_config import read_json_object
from llmdeploy.errors import InputError
from llmdeploy.text.pre_tokenizers import GPT2_PATTERN, PRE_TOKENIZERS

Json = dict[str, Any]
_TOKENIZER_FILE = "tokenizer.json"
# Prepend and Replace are SentencePiece's handling of spaces. NFC is Qwen's, and published GGUF
# files leave it out too.
_SUPPORTED_NORMALIZERS = ("Prepend", "Replace", "NFC", "Sequence")


def add_vocabulary(writer: GGUFWriter, folder: Folder, vocab_size: int) -> None:
    """Adds the `tokenizer.*` keys. The tokenizer's other files must have been fetched already."""
    tokenizer = read_json_object(folder, _TOKENIZER_FILE)
    display_name = folder.display_name(_TOKENIZER_FILE)
    model = tokenizer.get("model") or {}
    if model.get("type") != "BPE":
        raise InputError(f"{display_name}: only BPE tokenizers are supported")
    for step in _pipeline_steps(tokenizer.get("normalizer")):
        if step["type"] not in _SUPPORTED_NORMALIZERS:
            raise InputError(f"{display_name}: its normalizer {step['type']} is not supported")

    is_sentencepiece = model.get("byte_fallback", False)
    # The embedding matrix is often padded beyond the last token.
    tokens = [f"[PAD{token_id}]" for token_id in range(vocab_size)]
    token_types = [int(TokenType.UNUSED)] * vocab_size
    for token_id, text, token_type in _list_tokens(tokenizer, is_sentencepiece):
        if token_id >= vocab_size:
            raise InputError(
                f"{display_name} has the token {token_id}, but the model has only {vocab_size}"
            )
        tokens[token_id] = text
        token_types[token_id] = int(token_type)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)

    if is_sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores_from_merges(tokens, model["merges"]))
        writer.add_add_space_prefix(_prepends_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer, display_name))
    # This adds the special tokens' ids and the chat template, from the files beside tokenizer.json.
    special_vocab = SpecialVocab(
        folder.fetch(_TOKENIZER_FILE).parent, load_merges=not is_sentencepiece, n_vocab=vocab_size
    )
    special_vocab.add_to_gguf(writer, quiet=True)


def _list_tokens(tokenizer: Json, is_sentencepiece: bool) -> list[tuple[int, str, TokenType]]:
    """Returns each token's id, text and type. An added token may repeat an earlier id."""
    tokens = []
    for text, token_id in tokenizer["model"]["vocab"].items():
        is_byte = is_sentencepiece and re.fullmatch("<0x..>", text)
        tokens.append((token_id, text, TokenType.BYTE if is_byte else TokenType.NORMAL))
    for added in tokenizer.get("added_tokens", []):
        token_type = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens.append((added["id"], added["content"], token_type))
    return tokens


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
    return component.get("pretokenizers") or component.get("normalizers") or [component]


def _prepends_space(tokenizer: Json) -> bool:
    for component in ("normalizer", "pre_tokenizer"):
        for step in _pipeline_steps(tokenizer.get(component)):
            if step["type"] == "Prepend":
                return True
            if step["type"] == "Metaspace" and step.get("prepend_scheme") != "never":
                return True
    return False


def _pre_tokenizer_name(tokenizer: Json, display_name: str) -> str:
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
            patterns.append(step.get("pattern", {}).get("Regex", step["type"]))
    for name, pre_tokenizer in PRE_TOKENIZERS.items():
        if list(pre_tokenizer.patterns) == patterns:
            return name
    raise InputError(f"{display_name}: its pre-tokenizer is not supported: {patterns!r:.300}")
