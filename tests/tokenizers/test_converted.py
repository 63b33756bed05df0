"""Tokenizers that have only a tokenizer.json, against `tokenizers`."""

import json
import shutil
import unicodedata

import pytest
from tokenizer_samples import (
    added,
    assert_equals_sentencepiece,
    assert_equals_tokenizers,
    bpe_spec,
    load_spec,
    oracle_tokenizer,
    random_texts,
    sentencepiece_model,
    split_step,
    write_json,
)

from minicl import MiniclError, load_tokenizer

TEXTS = [
    "The quick brown fox  jumps.\n\tOver 1,234 lazy dogs ",
    " Grüße aus Köln, ﬁn ½ ™",
    "Привет, мир! Γειά σου κόσμε",
    "こんにちは世界。你好，世界 안녕하세요",
    "مرحبا بالعالم שלום नमस्ते สวัสดี 🙂",
    "a</s> b<s>c <extra_id_0> d",
]


def resaved(source, folder, kind, **options):
    getattr(pytest.importorskip("transformers"), kind).from_pretrained(
        source, **options
    ).save_pretrained(folder)
    assert not list(folder.glob("*.model"))
    return folder


@pytest.fixture(params=["t5", "llama"])
def converted(request, tmp_path):
    is_t5 = request.param == "t5"
    (tmp_path / ("spiece.model" if is_t5 else "tokenizer.model")).write_bytes(
        sentencepiece_model(request.param)
    )
    folder = resaved(tmp_path, tmp_path / "saved", "T5Tokenizer" if is_t5 else "LlamaTokenizer")
    (folder / "config.json").write_text(json.dumps({"model_type": request.param}))
    return folder


def assert_same_ids(folder, texts):
    ours, theirs = (
        load_tokenizer(folder),
        oracle_tokenizer(folder),
    )
    assert [
        x
        for x in texts
        if ours.encode(x, special=True) != theirs.encode(x, add_special_tokens=False).ids
    ] == []


def test_tiny_models(converted):
    assert_same_ids(converted, [*TEXTS, *random_texts(300)])
    assert (
        load_tokenizer(converted).decode(load_tokenizer(converted).encode("the lazy dog"))
        == "the lazy dog"
    )


def test_both_of_gemmas_files(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model("gemma"))
    settings = {"add_bos_token": True, "extra_special_tokens": ["<start_of_turn>"]}
    folder = resaved(tmp_path, tmp_path / "saved", "GemmaTokenizer", **settings)
    write_json(folder / "config.json", {"model_type": "gemma3_text"})
    # The published file lists every user-defined piece as an added token.
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["added_tokens"] += [
        added(spec["model"]["vocab"][text], text) for text in ("<table>", "\n", "\n\n", "▁▁")
    ]
    write_json(folder / "tokenizer.json", spec)
    texts = random_texts(200, extra=["<start_of_turn>", "<table>", "<bos>"] * 4)
    assert_equals_tokenizers(folder, texts)
    shutil.copy(tmp_path / "tokenizer.model", folder)
    assert_equals_tokenizers(folder, texts)
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (2, 1)
    assert tokenizer.token_id("<start_of_turn>") not in tokenizer.encode("a<start_of_turn>")

    (folder / "tokenizer.model").unlink()
    for change in ({"normalizer": None}, {"pre_tokenizer": split_step("a", "String")}):
        with pytest.raises(MiniclError, match="pre_tokenizer Split"):
            load_spec(folder, spec | change)


def test_both_of_mt5s_files(tmp_path):
    """Its sentinels are among its pieces, and it has pieces for bytes."""
    (tmp_path / "spiece.model").write_bytes(sentencepiece_model("mt5"))
    write_json(tmp_path / "tokenizer_config.json", {"extra_ids": 0})
    assert_equals_sentencepiece(tmp_path, [*TEXTS, *random_texts(200)])
    folder = resaved(tmp_path, tmp_path / "saved", "T5Tokenizer")
    write_json(folder / "config.json", {"model_type": "mt5"})
    assert_same_ids(folder, TEXTS)
    for tokenizer in map(load_tokenizer, (tmp_path, folder)):
        assert tokenizer.size == oracle_tokenizer(folder).get_vocab_size()
        assert (tokenizer.bos_id, tokenizer.eos_id) == (None, 1)


@pytest.mark.download
def test_t5_small(tmp_path):
    """On a letter with several accents, `tokenizers` differs from T5's own SentencePiece."""
    folder, original = (
        resaved("google-t5/t5-small", tmp_path, "AutoTokenizer"),
        load_tokenizer("google-t5/t5-small"),
    )
    assert_same_ids(folder, TEXTS)
    theirs, ours = (
        oracle_tokenizer(folder),
        load_tokenizer(folder),
    )
    differing = [
        x
        for x in random_texts(2000)
        if ours.encode(x, True) != theirs.encode(x, add_special_tokens=False).ids
    ]
    assert all(
        any(map(unicodedata.combining, unicodedata.normalize("NFKD", text))) for text in differing
    )
    assert ours.encode("ẹ́ e\u0323\u0301") == original.encode("ẹ́ e\u0323\u0301")


@pytest.mark.data
@pytest.mark.parametrize("adds_bos", [True, False])
def test_llama_2(test_data, tmp_path, adds_bos):
    folder = resaved(
        test_data / "tokenizers/llama2", tmp_path, "LlamaTokenizer", add_bos_token=adds_bos
    )
    assert_same_ids(folder, [*TEXTS, *random_texts(2000)])
    shutil.copy(test_data / "tokenizers/llama2/tokenizer.model", folder)
    assert load_tokenizer(folder).bos_id == (1 if adds_bos else None)


@pytest.mark.parametrize("part", ["normalizer", "pre_tokenizer", "decoder"])
def test_a_part_that_is_not_implemented_is_named(converted, part):
    spec = json.loads((converted / "tokenizer.json").read_text()) | {part: {"type": "Lowercase"}}
    with pytest.raises(MiniclError, match=f"the {part} Lowercase"):
        load_spec(converted, spec)


def test_byte_level_with_nfc(tmp_path):
    load_spec(tmp_path, bpe_spec() | {"normalizer": {"type": "NFC"}})
    assert_equals_tokenizers(tmp_path, [*TEXTS, "e\u0301 A\u030a"])
