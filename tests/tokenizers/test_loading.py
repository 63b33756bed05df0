import gc
import json
import shutil

import pytest
from fake_hub import MODEL, fake_hub
from tokenizer_samples import (
    assert_equals_sentencepiece,
    assert_equals_tokenizers,
    bpe_spec,
    load_spec,
    random_ids,
    random_texts,
    sentencepiece_model,
    write_json,
)

from minicl import load_tokenizer
from minicl.core.messages import MiniclError
from minicl.core.tokenizers import byte_level
from minicl.data.loading import load_task
from minicl.hub import resolve_model


def test_llama3s_own_tokenizer_model_is_passed_over(tmp_path):
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    with pytest.raises(MiniclError, match=r"add the tokenizer\.json"):
        load_tokenizer(tmp_path)
    assert load_spec(tmp_path, bpe_spec("llama3")).bos_id == 1


def test_bad_input_is_named(tmp_path):
    with pytest.raises(MiniclError, match=r"has no spiece\.model"):
        load_tokenizer(tmp_path)
    (tmp_path / "spiece.model").write_bytes(b"")
    with pytest.raises(MiniclError, match="cannot be read"):
        load_tokenizer(tmp_path)
    (tmp_path / "spiece.model").write_bytes(sentencepiece_model("t5"))
    for tokenizer in (load_tokenizer(tmp_path), load_spec(tmp_path, bpe_spec())):
        for method in (tokenizer.encode, tokenizer.count_unknown):
            with pytest.raises(MiniclError, match=r"lone surrogate, U\+D83D"):
                method("half \ud83d")
            with pytest.raises(MiniclError, match="not list"):
                method(["a"])


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_byt5_is_refused_for_its_true_cause(tmp_path, monkeypatch, file):
    write_json(tmp_path / file, {"model_type": "t5", "tokenizer_class": "ByT5Tokenizer"})
    with fake_hub(tmp_path, monkeypatch) as hub:
        del hub.files["spiece.model"]
        hub.files[file] = (tmp_path / file).read_bytes()
        for source in (tmp_path, MODEL):
            with pytest.raises(MiniclError, match="ByT5 model, which reads raw bytes"):
                load_tokenizer(source)


def test_mt5s_sentencepiece_file_is_downloaded(tmp_path, monkeypatch):
    with fake_hub(tmp_path, monkeypatch) as hub:
        hub.files["config.json"] = b'{"model_type": "mt5"}'
        hub.files["spiece.model"] = sentencepiece_model("mt5")
        assert load_tokenizer(MODEL).eos_id == 1


def test_loading_leaves_the_garbage_collector_as_it_was(tmp_path):
    with pytest.raises(MiniclError, match="damaged"):
        load_spec(tmp_path, {"model": None})
    assert gc.isenabled()
    gc.disable()
    try:
        load_spec(tmp_path, bpe_spec())
        assert not gc.isenabled()
    finally:
        gc.enable()


def marked(*names):
    return [
        pytest.param(name, marks=pytest.mark.download if "/" in name else pytest.mark.data)
        for name in names
    ]


T5 = marked("google-t5/t5-small", "google/flan-t5-small")
BYTE_LEVEL = marked("llama3", "HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(params=[*marked("llama2"), *BYTE_LEVEL, *T5])
def real(request):
    if "/" in request.param:
        return resolve_model(request.param, weights=False)
    return request.getfixturevalue("test_data") / "tokenizers" / request.param


@pytest.fixture(scope="module")
def benchmark_texts(test_data):
    """Every prompt as the model reads it, and every answer."""
    tasks = [
        load_task(folder)
        for folder in {path.parent for path in (test_data / "data").rglob("*.json")}
    ]
    examples = [example for task in tasks for example in task.train + task.dev + task.test]
    texts = sorted({text for example in examples for text in (example.prompt, *example.answers)})
    assert len(texts) > 1000
    return texts


def test_real_tokenizers_on_random_unicode(real):
    check = assert_equals_sentencepiece if any(real.glob("*.model")) else assert_equals_tokenizers
    check(real, random_texts(10_000, seed=1))


@pytest.mark.data
def test_real_tokenizers_on_the_benchmarks(real, benchmark_texts):
    if any(real.glob("*.model")):
        assert_equals_sentencepiece(real, benchmark_texts)
    else:
        assert_equals_tokenizers(real, benchmark_texts, modes=[False])


@pytest.mark.parametrize("real", BYTE_LEVEL, indirect=True)
def test_real_byte_level_round_trip(real):
    tokenizer = load_tokenizer(real)
    vocabulary = json.loads((real / "tokenizer.json").read_bytes())["model"]["vocab"]
    missing = bytes(
        byte for byte, spelled in byte_level.SPELLING.items() if spelled not in vocabulary
    )
    for text in [*map(chr, range(0x800)), *random_texts(10_000, seed=2)]:
        kept = text.encode().translate(None, missing)
        assert tokenizer.decode(tokenizer.encode(text)) == kept.decode(errors="replace"), ascii(
            text
        )
        assert tokenizer.count_unknown(text) == len(text.encode()) - len(kept)


@pytest.mark.data
@pytest.mark.parametrize("real", T5, indirect=True)
def test_t5_on_the_benchmarks_against_transformers(real, benchmark_texts):
    """We keep SentencePiece's ids where the port in `transformers` differs from it.

    The port takes U+0085 for a space. And where cuts tie, as "H|mm|m" and "H|m|mm" do, it may
    take the other one.
    """
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(real)
    tokenizer, ties = load_tokenizer(real), 0

    def words(ids):
        pieces = " ".join(oracle.convert_ids_to_tokens(ids))
        return [(word.replace(" ", ""), sorted(word.split())) for word in pieces.split("▁")]

    for text in benchmark_texts:
        ids, expected = (
            tokenizer.encode(text.replace("\x85", " ")),
            oracle.encode(text, add_special_tokens=False),
        )
        if ids != expected:
            assert words(ids) == words(expected), ascii(
                text
            )  # the same pieces in each word, so the same score
            ties += 1
    assert ties <= len(benchmark_texts) / 1000


def test_real_tokenizers_equal_transformers(real, tmp_path):
    transformers = pytest.importorskip("transformers")
    if not (real / "config.json").exists():
        real = shutil.copytree(real, tmp_path / "copy", copy_function=shutil.copyfile)
        real.chmod(0o755)
        is_llama2 = (real / "tokenizer.model").exists()
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
        llama3 = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|eot_id|>"}
        write_json(real / "tokenizer_config.json", settings if is_llama2 else llama3)
    ours, oracle = load_tokenizer(real), transformers.AutoTokenizer.from_pretrained(real)
    assert (ours.size, ours.eos_id, ours.unk_id) == (
        len(oracle),
        oracle.eos_token_id,
        oracle.unk_token_id,
    )
    assert [id for id in oracle.encode("") if id != ours.eos_id] == (
        [] if ours.bos_id is None else [ours.bos_id]
    )
    for text in [
        "The <extra_id_0> sat on<extra_id_1>.",
        "<s>Hi</s>there",
        "<|im_start|>user\nHi<|eot_id|> 12",
    ]:
        assert ours.encode(text, special=True) == oracle.encode(text, add_special_tokens=False), (
            text
        )
    for ids in random_ids(ours.size, 3000):
        assert ours.decode(ids) == oracle.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        ), ids
