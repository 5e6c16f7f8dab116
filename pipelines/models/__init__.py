"""Models as artifacts, and the steps that make them."""

from plait.pipelines.models import build

__all__ = ["build"]
