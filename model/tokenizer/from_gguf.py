"""The tokenizer, templates, end tokens and sampling defaults in a GGUF file's metadata."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType

from llamita.kernels.errors import LlamitaError
from llamita.model.tokenizer.resolve import ResolvedText
from llamita.model.utils.json_files import flag, without_nulls

SPACE = "\u2581"
BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORDS = rf"{ENDINGS}|{BEFORE_WORD}\p{{L}}+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = f"{BEFORE_WORD}{UPPER}*{LOWER}+|{BEFORE_WORD}{UPPER}+{LOWER}*"
MARKS, BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
THREE_DIGITS = rf"{WORDS}|\p{{N}}{{1,3}}|{MARKS}[\r\n]*|{BLANKS}"
# A combining mark is part of its word.
MARKED_WORDS = rf"{ENDINGS}|{BEFORE_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}"


class PreTokenizer(NamedTuple):
    """How a byte-level vocabulary cuts text before it merges."""

    pattern: str | None
    then_as_gpt2: bool = False
    whole_words: bool = False  # a piece that is a token is taken as it is
    nfc: bool = False
    adds_bos: bool = False  # unless the file says


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(None, then_as_gpt2=True),
    **dict.fromkeys(("smollm", "starcoder", "refact"), PreTokenizer(r"\p{N}", then_as_gpt2=True)),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe", "lfm2"),
        PreTokenizer(THREE_DIGITS, whole_words=True, adds_bos=True),
    ),
    "smaug-bpe": PreTokenizer(THREE_DIGITS, whole_words=True),
    "dbrx": PreTokenizer(THREE_DIGITS),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"),
        PreTokenizer(rf"{WORDS}|\p{{N}}|{MARKS}[\r\n]*|{BLANKS}", nfc=True),
    ),
    "qwen35": PreTokenizer(MARKED_WORDS, nfc=True),
    "tekken": PreTokenizer(
        rf"{CASED_WORDS}|\p{{N}}|{MARKS}[\r\n/]*|{BLANKS}", whole_words=True, adds_bos=True
    ),
}
NAMED = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",
    "mask": "mask",
}
# A file has room for few of a model's end tokens, so llama.cpp knows these by their text.
USUAL_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eot|>",
    *("<end_of_turn>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<reponame>",
    "<|file_sep|>",
)
USUAL_STARTS = ("<start_of_turn>", "<|im_start|>")
MARKER = re.compile(r"<[^<>\s]{2,64}>|\[/?[A-Z_]{3,64}\]")
TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
STATED_ENDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
SAMPLING_COLUMNS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING_COLUMNS |= {"repetition_penalty": "penalty_repeat"}


def text_from_gguf(metadata: Mapping[str, Any]) -> ResolvedText:
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if stated.get("model") not in ("llama", "gpt2"):
        raise LlamitaError(
            f"tokenizer.ggml.model is {stated.get('model')!r}; supported are llama and gpt2"
        )
    tokens = _list(stated, "tokens", str)
    kinds = _list({"token_type": [1] * len(tokens)} | stated, "token_type", int, len(tokens))
    ids = {
        key.removesuffix("_token_id"): value
        for key, value in stated.items()
        if key.endswith("_token_id") and value != 2**32 - 1
    }
    if stated["model"] == "llama":
        ids = {"unknown": 0, "bos": 1, "eos": 2} | ids
    for key, token in ids.items():
        if type(token) is not int or not 0 <= token < len(tokens):
            raise LlamitaError(
                f"tokenizer.ggml.{key}_token_id is {token!r}, which is not one of its {len(tokens)} tokens"
            )
    named = {f"{name}_token": tokens[ids[key]] for name, key in NAMED.items() if key in ids}

    def of_type(*types: TokenType) -> set[str]:
        return {tokens[token] for token, kind in enumerate(kinds) if kind in types}

    used = {*ids.values(), *(token for token, kind in enumerate(kinds) if kind != TokenType.UNUSED)}
    vocab = {tokens[token]: token for token in sorted(used)}
    special = of_type(TokenType.CONTROL, TokenType.UNKNOWN)
    # BOS and padding may be ordinary text, such as a comma, in a model that uses neither.
    special |= {
        piece for name, piece in named.items() if name == "eos_token" or "token_type" not in stated
    }
    ends = [ids[name] for name in STATED_ENDS if name in ids]
    usual_ends = [piece for piece in USUAL_ENDS if piece in vocab]
    # Some converters give the markers of a chat the type of ordinary pieces.
    special.update(usual_ends, vocab.keys() & USUAL_STARTS)
    templates = {name: metadata[key] for name, key in TEMPLATES.items() if key in metadata}
    written = {marker for each in templates.values() for marker in MARKER.findall(str(each))}
    whole = special | (written & vocab.keys()) | of_type(TokenType.USER_DEFINED)

    if stated["model"] == "llama":
        scores = dict(zip(tokens, _list(stated, "scores", float, len(tokens)), strict=True))
        parts = _sentencepiece(
            stated, {piece: scores[piece] for piece in vocab if piece not in whole}
        )
        adds_bos = True
        parts["model"]["unk_token"] = named["unk_token"]
    else:
        pre = _pre_tokenizer(stated.get("pre"))
        parts, adds_bos = _byte_level(pre, _list(stated, "merges", str)), pre.adds_bos
    parts["model"] |= {"type": "BPE", "vocab": vocab}
    as_given = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    parts["added_tokens"] = [
        {"id": token, "content": piece, "special": piece in special, **as_given}
        for piece, token in vocab.items()
        if piece in whole
    ]
    wanted = {"add_bos_token": adds_bos} | stated
    around = (
        named.get(name) if flag(wanted, f"add_{name}") else None
        for name in ("bos_token", "eos_token")
    )
    parts["post_processor"] = _surround(vocab, *around)

    stored = {
        name: metadata.get(f"general.sampling.{key}") for name, key in SAMPLING_COLUMNS.items()
    }
    sampling = {  # as they were, before float32
        name: round(value, 6) if isinstance(value, float) else value
        for name, value in without_nulls(stored).items()
    }
    return {
        "tokenizer": json.dumps(parts, ensure_ascii=False, separators=(",", ":")),
        "named_tokens": named,
        "templates": templates,
        "end_tokens": ends + [vocab[piece] for piece in usual_ends],
        "sampling_defaults": sampling,
    }


def _sentencepiece(stated: dict[str, Any], scores: dict[str, float]) -> dict[str, Any]:
    """The neighbours that make the best-scored piece merge first. Text starts with a space after each whole token.

    Ties go by token id, which is the order of `scores`: some files give every piece one score.
    """
    rank = {piece: (-score, place) for place, (piece, score) in enumerate(scores.items())}
    pairs = [(piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece))]
    merges = [pair for pair in pairs if pair[0] in scores and pair[1] in scores]
    merges.sort(key=lambda pair: (rank[pair[0] + pair[1]], -len(pair[0])))
    spaced = flag({"add_space_prefix": True} | stated, "add_space_prefix")
    normalizers = [{"type": "Prepend", "prepend": SPACE}] * spaced + [_replace(" ", SPACE)]
    decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * spaced
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _byte_level(pre: PreTokenizer, merges: list[str]) -> dict[str, Any]:
    split = {
        "type": "Split",
        "pattern": {"Regex": pre.pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [split] * bool(pre.pattern) + [{**to_bytes, "use_regex": pre.then_as_gpt2}]
    return {
        "normalizer": {"type": "NFC"} if pre.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"merges": merges, "ignore_merges": pre.whole_words},
        "decoder": to_bytes,
    }


def _pre_tokenizer(name: object) -> PreTokenizer:
    if str(name) not in PRE_TOKENIZERS:
        problem = "is missing" if name is None else f"is {name!r}"
        raise LlamitaError(
            f"tokenizer.ggml.pre, which splits text, {problem}; supported are {', '.join(PRE_TOKENIZERS)}"
        )
    return PRE_TOKENIZERS[str(name)]


def _surround(vocab: dict[str, int], *around: str | None) -> dict[str, Any]:
    first, last = (
        [{"SpecialToken": {"id": piece, "type_id": 0}}] if piece else [] for piece in around
    )
    single = [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last]
    known = {
        piece: {"id": piece, "ids": [vocab[piece]], "tokens": [piece]} for piece in around if piece
    }
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": known}


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _list(stated: dict[str, Any], key: str, kind: type, length: int | None = None) -> list[Any]:
    values = stated.get(key)
    if not (
        isinstance(values, list)
        and values
        and type(values[0]) is kind
        and length in (None, len(values))
    ):
        raise LlamitaError(f"tokenizer.ggml.{key} is missing or damaged")
    return values
