"""Model folders with random weights, for benchmarks that download nothing."""

import io
import string
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers


def write_model(
    config: Any, folder: Path, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> None:
    """Write a random model. Its tokenizer has only letters, since callers make their own ids."""
    is_t5 = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        kind.from_config(config, dtype=dtype).save_pretrained(folder)

    options = {"model_type": "char", "hard_vocab_limit": False, "minloglevel": 2}
    name = "tokenizer.model"
    if is_t5:
        options |= {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        name = "spiece.model"
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(string.ascii_lowercase), model_writer=proto, **options
    )
    (folder / name).write_bytes(proto.getvalue())
