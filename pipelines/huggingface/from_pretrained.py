"""A `_target_` that is one of transformers' `from_pretrained`, whatever the model's family.

It is stored as the class and the config that it comes to, so that the model's folder stands alone
and the published weights are read just once. transformers is there only if the user has named it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from plait.errors import InputError
from plait.pipelines.data import hub
from plait.pipelines.huggingface.configs import GENERATION_FILE, stop_ids
from plait.pipelines.huggingface.generation_config import own_settings
from plait.pipelines.models.model import Lineage
from plait.pipelines.models.named_code import TARGET, find_target, mappings_in
from plait.pipelines.models.tensors import files_with_index
from plait.pipelines.models.torch_module import users_errors

_NAME = "pretrained_model_name_or_path"
_FOR_LOADING = ("ignore_mismatched_sizes",)
_NOT_SETTINGS = (TARGET, "_args_", "_convert_", _NAME, "revision", *_FOR_LOADING)
_NOT_STORED = ("model_type", "transformers_version", "dtype", "architectures", "auto_map")


def is_pretrained(node: Mapping[str, Any]) -> bool:
    package, *path = str(node.get(TARGET)).split(".")
    loads = package == "transformers" and len(path) == 2 and path[1] == "from_pretrained"
    return loads and not path[0].endswith(("Config", "Tokenizer", "Processor"))


def pretrained_in(config: Mapping[str, Any]) -> Pretrained | None:
    """The outermost, whose tokenizer the model takes."""
    return next((Pretrained(node) for node in mappings_in(config) if is_pretrained(node)), None)


def replaced(config: Any, by: Callable[[Pretrained], dict[str, Any]]) -> Any:
    if isinstance(config, list):
        return [replaced(part, by) for part in config]
    if not isinstance(config, Mapping):
        return config
    if is_pretrained(config):
        return by(Pretrained(config))
    return {key: replaced(part, by) for key, part in config.items()}


@dataclass(frozen=True)
class Pretrained:
    """One call of `from_pretrained`, as a manifest has it."""

    node: Mapping[str, Any]

    @cached_property
    def repository(self) -> hub.Repository:
        name = self.node.get(_NAME) or next(iter(self.node.get("_args_") or ()), None)
        if not isinstance(name, str):
            raise InputError("a value is required", place=f"model.{_NAME}")
        return hub.resolve(name, self.node.get("revision", "main"))

    @property
    def classifies(self) -> bool:
        return "Classification" in self.node[TARGET]

    @property
    def labels(self) -> tuple[str, ...] | None:
        """Those of its trained head, if it has one of the kind asked for, and that is kept."""
        published = self.repository.read_json("config.json").get("architectures") or ()
        renumbered = self.node.keys() & {"num_labels", "id2label"}
        if not self.classifies or renumbered or self._class_name not in published:
            return None
        return tuple(str(name) for _, name in sorted(self._config.id2label.items()))

    def lineage(self) -> Lineage:
        generation, config = map(self.repository.read_json, (GENERATION_FILE, "config.json"))
        return Lineage(
            family=self._config.model_type,
            stops=stop_ids(generation) or stop_ids(config),
            generation=own_settings(generation),
            labels=self.labels,
            source=self.repository.name,
            commit=self.repository.commit,
        )

    def described(self) -> dict[str, Any]:
        """What builds the same network with no weights."""
        files_with_index(self.repository)  # It refuses pickles.
        fields = json.loads(json.dumps(self._config.to_dict()))
        fields = {k: v for k, v in fields.items() if not (k in _NOT_STORED or k.startswith("_"))}
        fields |= {k: v for k, v in self.node.items() if k.endswith("_implementation")}
        if "use_cache" in fields:
            fields["use_cache"] = False
        config = {TARGET: f"transformers.{type(self._config).__name__}", "_convert_": "all"}
        return {TARGET: f"transformers.{self._class_name}", "config": config | fields}

    def loading(self) -> dict[str, Any]:
        """What builds it with its weights, which are downloaded now."""
        files = [self.repository.fetch(name) for name in files_with_index(self.repository)]
        return {
            **{key: self.node[key] for key in (TARGET, *_FOR_LOADING) if key in self.node},
            _NAME: str(files[0].parent),
            "config": self.described()["config"],
            "dtype": "float32",
            "use_safetensors": True,
        }

    @cached_property
    def _config(self) -> Any:
        folder = self.repository.fetch("config.json").parent
        settings = {key: value for key, value in self.node.items() if key not in _NOT_SETTINGS}
        if "dtype" in settings or "torch_dtype" in settings:
            hint = "weights are trained in float32: for mixed precision, set train.precision=bf16"
            raise InputError("cannot be set", place="model.dtype", hint=hint)
        with users_errors(f"transformers cannot read {self.repository.name}"):
            config, unused = find_target("transformers").AutoConfig.from_pretrained(
                folder, **{**settings, "trust_remote_code": False}, return_unused_kwargs=True
            )
        for key in sorted(unused.keys() & settings.keys()):
            hint = f"only {_FOR_LOADING[0]}, revision and the keys of its config.json are taken"
            raise InputError("unknown key", place=f"model.{key}", hint=hint)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{self.repository.name} is quantised", hint="use the whole model")
        return config

    @cached_property
    def _class_name(self) -> str:
        import torch

        loader = find_target(self.node[TARGET]).__self__
        if not hasattr(loader, "from_config"):
            return loader.__name__
        with users_errors(f"{self.node[TARGET]} cannot be built"), torch.device("meta"):
            return type(loader.from_config(self._config, trust_remote_code=False)).__name__
