"""Data sets and tokenizers: from files as people save them to the batches that models train on."""
