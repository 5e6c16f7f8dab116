"""Writes a graph as PyTorch source that needs no Plait. Writing it needs no PyTorch."""
