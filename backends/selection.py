"""From a manifest's choice to a backend. What is absent is refused; nothing falls back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pkgutil import resolve_name

from plait.backends.choice import DEVICES, BackendChoice, BackendName
from plait.backends.collectives import FrameworkGroup
from plait.backends.interface import Backend
from plait.backends.jax.traits import jax_traits
from plait.backends.learner import Learner
from plait.backends.line_search import SearchingLearner
from plait.backends.mlx.traits import mlx_traits
from plait.backends.parallel import Strategy
from plait.backends.process_group import ALONE, ProcessGroup, Rendezvous
from plait.backends.torch.traits import torch_traits
from plait.backends.traits import Traits
from plait.errors import InputError
from plait.ops.lazy import Weight
from plait.ops.update import Update

_TRAITS: dict[BackendName, Callable[..., Traits]] = {
    "cpu": lambda device: torch_traits("cpu"),
    "cuda": lambda device, **options: torch_traits("cuda", **options),
    "xla": jax_traits,
    "metal": mlx_traits,
}


def traits_of(choice: BackendChoice) -> Traits:
    """Imports no framework."""
    return _TRAITS[choice.name](choice.device_kind, **choice.options)


def require(choice: BackendChoice) -> None:
    """Refuse a backend or device that this machine does not have."""
    traits_of(choice).require()


def open_backend(choice: BackendChoice) -> Backend:
    traits = traits_of(choice)
    traits.require()
    traits.before_import()
    return resolve_name(traits.backend_class)(traits)


def probe_backends(
    names: Iterable[BackendName] = DEVICES,
) -> dict[BackendChoice, Backend | InputError]:
    """Every backend on every kind of device: opened, or the reason why it cannot be."""
    choices = [
        BackendChoice.model_validate({"name": name, "device": device})
        for name in names
        for device in DEVICES[name]
    ]
    found: dict[BackendChoice, Backend | InputError] = {}
    # Accelerators first, or JAX would already be kept on the host.
    for choice in sorted(choices, key=lambda choice: choice.device == "cpu"):
        try:
            found[choice] = open_backend(choice)
        except InputError as refusal:
            found[choice] = refusal
    return {choice: found[choice] for choice in choices}


def join_process_group(choice: BackendChoice, rendezvous: Rendezvous) -> ProcessGroup:
    """Waits for the other workers. Call it before anything else opens the backend."""
    traits = traits_of(choice)
    traits.require()
    assert traits.process_group_class, "planning refuses several workers on this backend"
    return resolve_name(traits.process_group_class)(traits, rendezvous)


def open_learner(
    backend: Backend,
    update: Update,
    arrays: Mapping[str, Weight],
    *,
    compiled: bool = False,
    recompute: bool = False,
    group: ProcessGroup = ALONE,
    strategy: Strategy = "ddp",
) -> Learner:
    """The backend's own learner, inside what several workers or a line search add to it."""
    options = {"compiled": compiled, "recompute": recompute}
    if isinstance(group, FrameworkGroup):
        return group.open_learner(update, arrays, sharded=strategy == "fsdp", **options)
    learner = backend.open_learner(update, arrays, **options)
    return SearchingLearner(learner) if update.search else learner
