"""Seeded texts, tiny tokenizers, and comparisons with the libraries that define the ids."""

import functools
import io
import json
import random

import pytest
import sentencepiece

from minicl import load_tokenizer
from minicl.core.tokenizers import byte_level

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
NEMO_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *[
        "the",
        "cat",
        "Sat",
        "aaaa",
        "abab",
        "it's",
        "WE'LL",
        "'ſ",
        "'ﬅ",
        "'Re",
        "don't",
        "İı",
        "naïve",
        "e\u0301\u0323",
    ],
    *[
        "0",
        "12",
        "34567",
        "٣٤",
        "½",
        "Ⅷ",
        "²",
        "〇",
        "一二",
        "\U00011de0",
        "\U00010d41",
        "\U00010d4a",
        "\U000323b0",
    ],
    *["привет", "こんにちは", "한글", "नमस्ते", "مرحبا", "ｆｕｌｌ"],
    *["🙂", "👩\u200d👩\u200d👧", "🇸🇪", "❤\ufe0f", "▁", "Ġ"],
    *[" ", " ", " ", "  ", "    ", "\n", "\r\n", "\n\n", "\t", "\v", "\f"],
    *["\x85", "\xa0", "\u2003", "\u2028", "\u3000"],
    *["\x00", "\x04", "\x1c", "\x1f", "\x7f", "\u180e", "\u200b", "\ufeff", "\ufffd", "\U0010ffff"],
    *[
        ".",
        ",",
        "!?",
        "'",
        " .",
        "{x}",
        "_",
        "<",
        "<s>",
        "</s>",
        "<unk>",
        "<pad>",
        "<0x41>",
        "<extra_id_1>",
    ],
    *["<|endoftext|>", "<|begin_of_text|>", "<|im_start|>"],
]


def random_texts(count, seed=0, extra=()):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.8:
            return rng.choice([*FRAGMENTS, *extra])
        point = rng.randrange(rng.choice([0x100, 0x3000, 0x20000, 0x110000]))
        return "?" if 0xD800 <= point < 0xE000 else chr(point)

    return ["".join(fragment() for _ in range(rng.randrange(16))) for _ in range(count)]


def random_ids(size, count=300):
    rng = random.Random(0)
    limits = [size, size, min(size, 300), 5]  # bytes and special tokens have low ids
    return [
        [rng.randrange(rng.choice(limits)) for _ in range(rng.randrange(8))] for _ in range(count)
    ]


def write_json(path, value):
    path.write_text(json.dumps(value))


def added(id, content, **flags):
    off = dict.fromkeys(["special", "single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": id, "content": content, **off, **flags}


@functools.cache
def sentencepiece_model(family):
    t5 = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 60}
    llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "vocab_size": 320,
        "remove_extra_whitespaces": False,
    }
    options = t5 if family == "t5" else {**llama, "normalization_rule_name": "identity"}
    if family == "gemma":
        options |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "add_dummy_prefix": False}
        options |= {"eos_piece": "<eos>", "bos_piece": "<bos>"}
        options["user_defined_symbols"] = ["<start_of_turn>", "<table>", "\n", "\n\n", "▁▁"]
    if family == "mt5":
        options = t5 | {"byte_fallback": True, "vocab_size": 320}
        options["user_defined_symbols"] = ["▁<extra_id_1>", "▁<extra_id_0>"]
    lines = [
        "the cat sat on the mat .",
        "a quick brown fox jumps over the lazy dog",
        "< / > extra_id_0123456789",
    ]
    model, options = io.BytesIO(), {**options, "character_coverage": 1.0}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 5),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def byte_level_step(**options):
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
        **options,
    }


def split_step(pattern, kind="Regex", **options):
    return {
        "type": "Split",
        "pattern": {kind: pattern},
        "behavior": "Isolated",
        "invert": False,
        **options,
    }


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def template(*names):
    single = [{"SpecialToken": {"id": name, "type_id": 0}} for name in names]
    single.append({"Sequence": {"id": "A", "type_id": 0}})
    tokens = {name: {"id": name, "ids": [1], "tokens": [name]} for name in names}
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single,
        "special_tokens": tokens,
    }


PRE_TOKENIZERS = {
    "smollm2": sequence({"type": "Digits", "individual_digits": True}, byte_level_step()),
    "llama3": sequence(split_step(LLAMA3_PATTERN), byte_level_step(use_regex=False)),
    "nemo": sequence(split_step(NEMO_PATTERN), byte_level_step(use_regex=False)),
    "prefix": byte_level_step(add_prefix_space=True),
    "mixed": sequence(
        split_step(".", "String"),
        split_step(r"(a|b)[(\]-]|[a-c]{2,}"),
        {"type": "Digits", "individual_digits": False},
        byte_level_step(add_prefix_space=True),
    ),
}


def bpe_spec(style="smollm2", missing=b""):
    """Random merges from sample text. Many span words, so that a wrong cut changes the ids."""
    rng = random.Random(0)
    specials = ["<|endoftext|>", "<|begin_of_text|>"]
    tokens = specials + [byte_level.SPELLING[byte] for byte in range(256) if byte not in missing]
    samples = [
        [byte_level.SPELLING[byte] for byte in text.encode()] for text in random_texts(150, seed=9)
    ]
    merges = []
    for sample in samples:
        while len(sample) > 3 and rng.random() < 0.95:
            place = rng.randrange(len(sample) - 1)
            pair = sample[place : place + 2]
            sample[place : place + 2] = ["".join(pair)]
            if not set(pair) & {byte_level.SPELLING[byte] for byte in missing} and set(pair) <= set(
                tokens
            ):
                merges.append(tuple(pair))
                tokens.append("".join(pair))
    is_new = style == "llama3"
    return {
        "version": "1.0",
        "added_tokens": [added(id, name, special=True) for id, name in enumerate(specials)],
        "normalizer": None,
        "pre_tokenizer": PRE_TOKENIZERS[style],
        "post_processor": template("<|begin_of_text|>") if is_new else None,
        "decoder": byte_level_step(),
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(dict.fromkeys([*tokens, "Sat"]))},
            "merges": [list(pair) if is_new else " ".join(pair) for pair in dict.fromkeys(merges)],
            "ignore_merges": is_new,
        },
    }


def load_spec(folder, spec):
    write_json(folder / "tokenizer.json", spec)
    return load_tokenizer(folder)


def oracle_tokenizer(folder):
    # Ask for a submodule: without the package, tests/tokenizers/ would be imported in its place.
    pytest.importorskip("tokenizers.models")
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{folder}/tokenizer.json")


def assert_equals_tokenizers(folder, texts, modes=(False, True)):
    oracle = oracle_tokenizer(folder)
    ours = load_tokenizer(folder)
    assert ours.size == oracle.get_vocab_size()
    assert oracle.encode("").ids == ([] if ours.bos_id is None else [ours.bos_id])
    for special in modes:
        oracle.encode_special_tokens = not special
        for text in texts:
            assert (
                ours.encode(text, special) == oracle.encode(text, add_special_tokens=False).ids
            ), ascii(text)
    for ids in random_ids(ours.size):
        assert ours.decode(ids) == oracle.decode(ids, skip_special_tokens=True), ids


def assert_equals_sentencepiece(folder, texts):
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(next(folder.glob("*.model"))))
    ours = load_tokenizer(folder)
    for text in texts:
        assert ours.encode(text) == oracle.encode(text), ascii(text)
