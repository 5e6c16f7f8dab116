"""Models as artifacts, and the steps that make, edit and sample them."""

from plait.pipelines.models import build
from plait.pipelines.models.edits import surgery, transplants, tuning
from plait.pipelines.models.generation import samples

__all__ = ["build", "samples", "surgery", "transplants", "tuning"]
