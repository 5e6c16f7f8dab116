"""Ops for research beyond the usual layers, one module for each family, with its blocks."""
