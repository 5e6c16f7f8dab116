"""Data sets and tokenizers: from files as people save them to the batches that models train on."""

from plait.pipelines.data import decode, encode, load, tokenizer_load, tokenizer_train

__all__ = ["decode", "encode", "load", "tokenizer_load", "tokenizer_train"]
