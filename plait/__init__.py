"""Plait: checked, cached experiments from one manifest."""
