"""From a manifest's choice to a backend. What is absent is refused; nothing falls back."""

from __future__ import annotations

from plait.backends.choice import BackendChoice
from plait.backends.interface import Backend
from plait.backends.learner import Learner
from plait.backends.torch.traits import torch_traits
from plait.backends.traits import Traits
from plait.errors import InputError
from plait.ops.graph import Arrays, Graph
from plait.ops.update import Update


def traits_of(choice: BackendChoice) -> Traits:
    """Imports no framework."""
    return torch_traits(choice.name)


def require(choice: BackendChoice) -> None:
    """Refuse a backend or device that this machine does not have."""
    if choice.name != "cpu":
        raise InputError(f"{choice.name} is not available", place="backend")


def open_backend(choice: BackendChoice) -> Backend:
    require(choice)
    from plait.backends.torch.backend import TorchBackend

    return TorchBackend(choice.name)


def open_learner(
    backend: Backend, model: Graph, update: Update, arrays: Arrays, *, compiled: bool = False
) -> Learner:
    return Learner(backend, model, update, arrays)
