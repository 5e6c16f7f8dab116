# @package _global_
# A BPE tokenizer and a small GPT, trained on Python's help topics in about a minute, and a sample
# of its text. The rest is the root config's own defaults, so that any group can be swapped.
defaults:
  - override /pipeline: sampled_language_model
