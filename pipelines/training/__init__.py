"""The one training loop, evaluation, and checkpoints."""

from plait.pipelines.training import bench, checkpoint_steps, fit

__all__ = ["bench", "checkpoint_steps", "fit"]
