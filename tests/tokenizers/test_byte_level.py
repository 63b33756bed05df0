import heapq
import re

import pytest
from tokenizer_samples import (
    PRE_TOKENIZERS,
    added,
    assert_equals_tokenizers,
    bpe_spec,
    byte_level_step,
    load_spec,
    random_texts,
    sequence,
    split_step,
    template,
    write_json,
)

from minicl import load_tokenizer
from minicl.core.messages import MiniclError
from minicl.core.tokenizers import byte_level, unicode


@pytest.mark.parametrize("style", PRE_TOKENIZERS)
def test_byte_level_equals_tokenizers(tmp_path, style):
    write_json(tmp_path / "tokenizer.json", bpe_spec(style, missing=b"\x04\xf1"))
    assert_equals_tokenizers(tmp_path, random_texts(600))


def test_added_tokens_equal_tokenizers(tmp_path):
    spec = bpe_spec("llama3")
    flags = {
        "[a]": {},
        "[a]b": {},
        "[left]": {"lstrip": True},
        "[right]": {"rstrip": True},
        "[both]": {"lstrip": True, "rstrip": True, "special": True},
        "x[a": {"normalized": True},
        "oftext": {},
    }
    first = len(spec["model"]["vocab"])
    spec["added_tokens"] += [added(id, text, **flags[text]) for id, text in enumerate(flags, first)]
    write_json(tmp_path / "tokenizer.json", spec)
    assert_equals_tokenizers(tmp_path, random_texts(600, extra=[*flags, "x[a]", " ", "\n"] * 4))


def test_unicode_classes_equal_those_of_tokenizers():
    tokenizers = pytest.importorskip(
        "tokenizers", minversion="0.23"
    )  # older ones know an older Unicode
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    classes = {rf"\p{{{x}}}": unicode.category_class(x) for x in [*unicode.CATEGORIES, "Lo"]}
    classes[r"\s"] = unicode.WHITE_SPACE
    letters = "".join(map(chr, unicode.code_points(unicode.LETTERS)))
    for name, members in classes.items():
        among = letters if re.search("L[a-z]", name) else text  # which takes less time
        others = tokenizers.normalizers.Replace(tokenizers.Regex(f"[^{name}]+"), "")
        assert "".join(re.findall(f"[{members}]+", among)) == others.normalize_str(among), name
    runs = tokenizers.pre_tokenizers.Digits().pre_tokenize_str(text)
    digits = unicode.character_class(f"{unicode.NUMBERS} {unicode.NEWER_NUMBERS}")
    assert re.split(f"([{digits}]+)", text) == [run for run, _ in runs]


def test_byte_level_round_trip(tmp_path):
    tokenizer = load_spec(tmp_path, bpe_spec("llama3"))
    for text in random_texts(300):
        assert tokenizer.decode(tokenizer.encode(text)) == text
        assert tokenizer.count_unknown(text) == 0


def test_missing_bytes_are_counted(tmp_path):
    tokenizer = load_spec(tmp_path, bpe_spec(missing=b"\x04"))
    assert tokenizer.count_unknown("a\x04b\x04") == 2
    assert tokenizer.decode(tokenizer.encode("a\x04b\x04")) == "ab"


def test_byte_level_special_tokens(tmp_path):
    tokenizer = load_spec(tmp_path, bpe_spec())
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id) == (None, 0, None)
    assert 0 not in tokenizer.encode("<|endoftext|>")
    assert tokenizer.encode("a<|endoftext|>", special=True) == [*tokenizer.encode("a"), 0]
    assert tokenizer.decode([1, *tokenizer.encode("a ."), 0, tokenizer.size, -100]) == "a ."
    settings = {"bos_token": "<|endoftext|>", "eos_token": {"content": "<|begin_of_text|>"}}
    write_json(tmp_path / "tokenizer_config.json", settings)
    assert (load_tokenizer(tmp_path).bos_id, load_tokenizer(tmp_path).eos_id) == (None, 1)
    assert load_spec(tmp_path, bpe_spec("llama3")).bos_id == 1


@pytest.mark.parametrize(("style", "setting", "bos"), [("nemo", True, None), ("llama3", False, 1)])
def test_only_the_post_processor_decides_on_bos(tmp_path, style, setting, bos):
    settings = {"add_bos_token": setting, "bos_token": "<|begin_of_text|>"}
    write_json(tmp_path / "tokenizer_config.json", settings)
    assert load_spec(tmp_path, bpe_spec(style)).bos_id == bos
    oracle = pytest.importorskip("transformers", "5").PreTrainedTokenizerFast
    assert oracle.from_pretrained(tmp_path).encode("") == ([] if bos is None else [bos])


def test_a_long_word_takes_linear_work(tmp_path, monkeypatch):
    tokenizer, pops, pop = load_spec(tmp_path, bpe_spec("llama3")), [], heapq.heappop
    monkeypatch.setattr(heapq, "heappop", lambda heap: pops.append(0) or pop(heap))
    word = "aaaaabab" * 5000
    ids = tokenizer.encode(word)
    assert len(word) - len(ids) <= len(pops) <= 3 * len(word)
    assert len(ids) < len(word)
    assert tokenizer.decode(ids) == word


def test_words_are_merged_once_and_the_cache_is_bounded(tmp_path, monkeypatch):
    tokenizer, calls, merge = load_spec(tmp_path, bpe_spec()), [], byte_level.merge
    monkeypatch.setattr(
        byte_level, "merge", lambda *arguments: calls.append(0) or merge(*arguments)
    )
    expected = list(tokenizer.encode(" cat"))
    tokenizer.encode(" cat").append(7)
    assert tokenizer.encode(" cat cat") == expected * 2
    assert len(calls) == 1
    monkeypatch.setattr(byte_level, "CACHED_WORDS", 3)
    tokenizer.encode("a b c d e f g")
    assert len(tokenizer._cache) <= 3


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("model.type", "WordPiece", "WordPiece"),
        ("model.type", "Unigram", "Unigram"),
        ("model.byte_fallback", True, "byte_fallback"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.continuing_subword_prefix", "##", "continuing_subword_prefix"),
        ("model.unk_token", "<|endoftext|>", "unk_token"),
        ("model.merges", ["q q"], "damaged.*q q"),
        ("model.vocab", [], "damaged"),
        *[
            ("model.vocab", {"a": id}, "damaged.*token 'a' with id")
            for id in (float("nan"), 1.5, -1, "1", None)
        ],
        ("model", None, "damaged"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFD"}]}, "NFD"),
        ("decoder", {"type": "Metaspace"}, "Metaspace"),
        ("post_processor", {"type": "RobertaProcessing"}, "RobertaProcessing"),
        ("post_processor", template("a", "b"), "TemplateProcessing"),
        ("added_tokens", [added(0, "<|endoftext|>", single_word=True)], "single_word"),
        ("added_tokens", [added(0, "")], "damaged"),
        ("pre_tokenizer", None, "pre_tokenizer"),
        ("pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
        ("pre_tokenizer", sequence(byte_level_step(), {"type": "Digits"}), "Digits"),
        ("step", {"type": "Punctuation"}, "Punctuation"),
        ("step", split_step("a", behavior="Removed"), "Removed"),
        ("step", split_step("a", invert=True), "invert"),
        ("step", split_step("(a"), r"pattern \(a"),
        *[
            ("step", split_step(f"a{unit}"), re.escape(unit))
            for unit in (r"\p{Han}", r"\w", "$", "{1,3}+", "++", "(?>")
        ],
        ("step", split_step("[a&&b]"), "&&"),
        ("step", split_step(r"(?i:a)\p{Ll}(?i:(b)\p{Lu})"), r"\\p\{Lu\}"),
    ],
)
def test_unsupported_parts_are_named(tmp_path, key, value, named):
    model = {"type": "BPE", "vocab": {"<|endoftext|>": 0, "a": 1}, "merges": []}
    spec = {"model": model, "pre_tokenizer": byte_level_step()}
    assert load_spec(tmp_path, spec).encode("a") == [1]
    if key == "step":
        key, value = "pre_tokenizer", sequence(value, byte_level_step())
    (model if "." in key else spec)[key.removeprefix("model.")] = value
    with pytest.raises(MiniclError) as error:
        load_spec(tmp_path, spec)
    assert re.search(named, str(error.value).replace(str(tmp_path), ""))
