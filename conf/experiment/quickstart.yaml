# @package _global_
# A BPE tokenizer and a small GPT, trained on Python's help topics in about a minute. These are
# the root config's own defaults, so that any group can be swapped without a clash.
{}
