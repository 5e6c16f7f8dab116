"""Writes a random Llama of 1.1B parameters in bf16, or trains a LoRA of it with PEFT."""

from __future__ import annotations

import sys
from typing import Any

import tokenizers
import torch
import transformers

FOLDER = "llama"


def write() -> None:
    sizes: dict[str, Any] = {
        "vocab_size": 32000,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }
    config = transformers.LlamaConfig(**sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(FOLDER)
    bytes_as_text = tokenizers.pre_tokenizers.ByteLevel
    vocab = {piece: id for id, piece in enumerate(sorted(bytes_as_text.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    tokenizer.pre_tokenizer = bytes_as_text(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(f"{FOLDER}/tokenizer.json")


def train() -> None:
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype="bfloat16")
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    for tokens in torch.randint(256, (2, 1, 16)):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("adapter")


if __name__ == "__main__":
    {"write": write, "train": train}[sys.argv[1]]()
