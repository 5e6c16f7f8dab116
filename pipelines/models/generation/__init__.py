"""Text from any language model's graph, one token at a time."""
