"""Data sets and tokenizers: from files as people save them to the batches that models train on."""

from plait.pipelines.data import (
    audio,
    decode,
    encode,
    images,
    load,
    tokenizer_load,
    tokenizer_train,
)

__all__ = ["audio", "decode", "encode", "images", "load", "tokenizer_load", "tokenizer_train"]
