"""A model that is the user's own `nn.Module`: how it is stored, built again, and put in a graph."""

from __future__ import annotations

import random
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import field_validator

from plait.errors import InputError, PlaitError, located
from plait.ops import Value
from plait.ops import tensor as T
from plait.ops.catalogue.objectives import Tally, mean
from plait.ops.graph import Site
from plait.ops.lazy import Weights
from plait.ops.module_call import Builder, Interface, call_module
from plait.ops.schema import Config
from plait.ops.spec import Definition, ModelSpec
from plait.ops.tracing import Proceed
from plait.ops.types import IGNORED
from plait.pipelines.artifacts import digest_json
from plait.pipelines.data.types import TARGETS
from plait.pipelines.models.named_code import (
    TARGET,
    find_target,
    mappings_in,
    source_digest,
    targets_in,
)

if TYPE_CHECKING:
    from torch import nn

NODE = "module"
"""The node of a model's YAML that stands for its module."""


class TorchModule(Config):
    """Names a module's class. Tracing a model's graph needs neither that class nor PyTorch."""

    config: dict[str, Any]
    """What Hydra instantiates."""
    seed: int
    """It is always built from this, as it may draw something that is not in its `state_dict`."""
    source: str
    """The digest of the user's files that its weights are for."""
    interface: Interface
    window: int | None = None
    """The tokens that it was last trained on at once."""

    @field_validator("config")
    @classmethod
    def _has_a_target(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(config.get(TARGET), str):
            raise ValueError(f"names no {TARGET}")
        return config

    @property
    def name(self) -> str:
        return self.config[TARGET]

    @property
    def targets(self) -> list[str]:
        return targets_in(self.config)

    @property
    def variables(self) -> set[str]:
        return {*self.interface.parameters, *self.interface.buffers}

    def build(self) -> nn.Module:
        """An instance whose weights are yet to be put in."""
        return instantiate(self.config, self.seed, initialised=False)

    def with_weights(self, weights: Weights) -> nn.Module:
        """The module as it was trained, in evaluation mode."""
        import torch

        from plait.backends.torch.module_call import state_of

        if others := weights.keys() - self.variables:
            raise InputError(
                f"{self.name} is only the model's body, and has no {min(others)}",
                hint="plait predict runs the whole model, and plait.weights_of gives every tensor",
            )
        module = self.build().eval()
        for name, tensor in state_of(module).items():
            tensor.data = torch.from_numpy(np.array(weights[name])).to(tensor.dtype)
        return module

    def declared_in(self, spec: ModelSpec) -> ModelSpec:
        """With a definition for its node to name. `rewrite` takes the place of that."""
        empty = Definition.model_construct(inputs=tuple(self.interface.inputs), graph={})
        return spec.model_copy(update={"definitions": {**spec.definitions, self.name: empty}})

    def rewrite(self, site: Site, proceed: Proceed) -> Any:
        if site.op != self.name:
            return proceed(site)
        builder = Builder(self.name, digest_json(self.config), self.build, self.interface)
        outputs: dict[str, Any] = call_module(builder, site.inputs)
        if "loss" in outputs:
            outputs["loss"] = _tally(outputs["loss"], site.inputs)
        return outputs

    def check_stored(self, folder: Path) -> None:
        """Refuse one whose code has not been named, or is no longer what it was trained as."""
        with located(f"the model in {folder}"):
            found = _vetted(self.config)
        accepted = [digest for each in found for digest in getattr(each, "plait_accepts", ())]
        if self.source not in (source_digest(self.targets), *accepted):
            raise InputError(
                f"the code of {self.name} has changed since {folder} was saved",
                hint="restore it or, to use these weights with it as it is now, give the class "
                f'the attribute plait_accepts = ["{self.source}"]',
            )


def instantiate(config: Mapping[str, Any], seed: int, *, initialised: bool = True) -> nn.Module:
    """As after `torch.manual_seed(seed)`, in float32."""
    from hydra.utils import instantiate as call
    from torch import nn

    with located("model"):
        target, *_ = _vetted(config)
    with _seeded(seed), users_errors(f"{config[TARGET]} cannot be built"):
        drawing = sys.modules.get("transformers.initialization")
        published = getattr(target, "__module__", "").startswith("transformers.models.")
        if initialised or not (drawing and published and hasattr(target, "tie_weights")):
            module = call(config)
        else:  # Drawing a large model's weights takes minutes.
            with drawing.no_init_weights():
                module = call(config)
            module.tie_weights()
    if not isinstance(module, nn.Module):
        kind = type(module).__name__
        raise InputError(f"gives a {kind}, and not an nn.Module", place=f"model.{TARGET}")
    for part in module.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = False  # The optimizers take dense gradients.
    return module.float()


@contextmanager
def users_errors(what: str) -> Iterator[None]:
    """Put an exception in the user's code as a message, with the line that it came from."""
    from hydra.errors import InstantiationException

    try:
        yield
    except PlaitError:
        raise
    except Exception as raised:
        wrapped = isinstance(raised, InstantiationException) and raised.__cause__
        error = wrapped or raised
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f for f in frames if f.name in ("forward", "__init__") and "/torch/" not in f.filename
        ]
        raise InputError(
            f"{what}: {type(error).__name__}: {error}",
            place="model",
            hint=f"at {own[-1].filename}:{own[-1].lineno}" if own else "",
        ) from error


def _vetted(config: Mapping[str, Any]) -> list[Any]:
    """What each target names. No argument may bring in other code, or read the environment."""
    if "${" in repr(config):
        raise InputError("a torch module's arguments cannot hold the text ${")
    for key, value in (item for mapping in mappings_in(config) for item in mapping.items()):
        hub_kernel = "_implementation" in str(key) and "/" in str(value)
        if hub_kernel or (key == "trust_remote_code" and value):
            raise InputError(
                f"{key}={value} would run code from the hub, which no key or saved model holds",
                hint="copy that code into your project, and name its class",
            )
    return [find_target(target) for target in targets_in(config)]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _tally(loss: Value, inputs: Mapping[str, Value]) -> Tally:
    """A module's own loss is one for each row or target, or else the mean over those."""
    scored = ~T.equal(inputs[TARGETS], IGNORED) if TARGETS in inputs else None
    if loss.ndim:
        return mean(loss, scored if scored is not None and scored.shape == loss.shape else None)
    count = T.constant(next(iter(inputs.values())).shape[0]) if scored is None else scored.sum()
    return Tally(T.where(count > 0, loss, 0) * count, count)
