"""Makes a model of the torch module that a manifest names by `_target_`."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from plait.errors import InputError, located
from plait.ops.lazy import Weights
from plait.ops.module_call import Interface
from plait.ops.spec import InputSpec
from plait.ops.types import IGNORED, is_float
from plait.pipelines.artifacts import digest_json
from plait.pipelines.building.module_heads import with_objective
from plait.pipelines.data import hub
from plait.pipelines.data.task import NEXT_TOKEN, has_pairs, task_of
from plait.pipelines.data.types import TOKEN_TYPES, TOKENS, Column, Dataset, Tokenizer
from plait.pipelines.huggingface.from_pretrained import (
    Pretrained,
    is_pretrained,
    pretrained_in,
    replaced,
)
from plait.pipelines.huggingface.published import Published
from plait.pipelines.models.model import Model, assumed_size
from plait.pipelines.models.named_code import (
    TARGET,
    find_target,
    mappings_in,
    source_digest,
    targets_in,
)
from plait.pipelines.models.torch_module import TorchModule, instantiate
from plait.pipelines.tokenization.codec import Codec

if TYPE_CHECKING:
    from torch import nn

    from plait.pipelines.building.module_probe import Columns

_SIZES = {"vocab": "a tokenizer", "classes": "labelled data"}
_FOUND: dict[str, tuple[Interface, int | None]] = {}
"""What probing has told. A launch checks its plan several times, and building takes seconds."""


@dataclass(frozen=True)
class FromModule:
    """A `model` section that has a `_target_`, and the inputs of its model.build."""

    section: Mapping[str, Any]
    given_tokenizer: Tokenizer | None = None
    data: Dataset | None = None

    def model(self, seed: int) -> Model:
        """A size that only a run can tell has a stand-in, until model.build runs."""
        config = replaced(self._config, Pretrained.described)
        interface, longest = self._probed(config, seed)
        window = config.get("context")
        module = TorchModule(
            config=config,
            seed=seed,
            source=source_digest(targets_in(config)),
            interface=interface,
            window=window if isinstance(window, int) else None,
        )
        pretrained = pretrained_in(self._config)
        model = with_objective(module, longest, self._tokenizer, self.data, self._labels)
        return model.model_copy(update={"lineage": pretrained and pretrained.lineage()})

    def weights(self, model: Model, codec: Codec | None) -> Weights:
        """As its constructor leaves them, once it is seen to give a score that means something."""
        import torch

        from plait.backends.torch.module_call import state_of
        from plait.pipelines.building.module_probe import Probe

        assert model.module
        stored = model.module
        loading = replaced(self._config, Pretrained.loading)
        module = instantiate(loading, stored.seed)
        _check_backbones(module, model.tokenizer)
        # Running it may move its buffers, but is also what gives a lazy layer its weights.
        buffers = {
            n: x.clone() for n, x in module.named_buffers() if not torch.nn.parameter.is_lazy(x)
        }
        with located(f"model ({stored.name})"), torch.random.fork_rng(devices=[]):
            probe = Probe(module, stored.name, self._columns)
            if codec and TOKENS in stored.interface.inputs:
                if model.task == "language" and len(stored.interface.outputs["logits"].shape) == 3:
                    probe.refuse_seeing_ahead()
                elif model.has_head:
                    pads = (codec.special("pad"), codec.special("eos"), 0)
                    probe.refuse_reading_padding(next(pad for pad in pads if pad is not None))
            if loading != stored.config:
                twin = stored.build()
                twin.load_state_dict(module.state_dict())
                probe.refuse_unlike(Probe(twin, stored.name, self._columns))
        return {
            name: buffers.get(name, x).numpy(force=True) for name, x in state_of(module).items()
        }

    def require_trained_head(self) -> None:
        whole = Pretrained(self.section) if is_pretrained(self.section) else None
        if whole and whole.classifies and not whole.labels:
            raise InputError(
                "scoring needs a trained head, and this one would be newly drawn",
                place="model",
                hint="name a model that was trained for the task, and leave out num_labels",
            )

    @cached_property
    def codec(self) -> Codec | None:
        """The tokenizer of the pretrained model in it."""
        pretrained = pretrained_in(self.section)
        return Published(pretrained.repository).codec if pretrained else None

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        own, given = self.codec and self.codec.type, self.given_tokenizer
        if own and given and given.digest != own.digest:
            raise InputError(
                "is pretrained with its own tokenizer, but is given another",
                place="model",
                hint="give model.build no tokenizer, and tokenizer.encode the model as its own",
            )
        return own or given

    @cached_property
    def _labels(self) -> tuple[str, ...] | None:
        trained = Pretrained(self.section).labels if is_pretrained(self.section) else None
        return trained or (self.data.labels if self.data else None)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        sizes = {}
        if tokenizer := self._tokenizer:
            sizes["vocab"] = tokenizer.vocab or assumed_size("vocab", tokenizer)
        if self.data and (self.data.labelled or "$classes" in str(task_of(self.data).head)):
            sizes["classes"] = len(self._labels or ()) or assumed_size("classes", None)
        return sizes

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The section, with the sizes that the data gives."""
        config = dict(self.section)
        if not isinstance(target := config[TARGET], str) or target.startswith("__main__."):
            hint = "put the class in a file, which workers can import, as in my_file.Net"
            raise InputError(f"cannot be {target!r}", place=f"model.{TARGET}", hint=hint)
        for key in (key for part in mappings_in(config) for key in part if type(key) is not str):
            raise InputError(
                f"the key {key!r} would be saved as text", place="model", hint="quote it"
            )
        if is_pretrained(config):
            if Pretrained(config).classifies and not Pretrained(config).labels:
                config = {"num_labels": self._sizes.get("classes", 1), **config}
        elif "_args_" not in config:
            with located("model"):
                required = _required_by(find_target(target))
            unset = (n for n in _SIZES if config.get(n) is None and (n in config or n in required))
            config |= {name: f"${name}" for name in unset}
        return self._filled(config)

    def _filled(self, config: Any) -> Any:
        if isinstance(config, Mapping):
            return {key: self._filled(part) for key, part in config.items()}
        if isinstance(config, list):
            return [self._filled(part) for part in config]
        if not (isinstance(config, str) and (name := config[1:]) in _SIZES and config[0] == "$"):
            return config
        if name not in self._sizes:
            hint = f"set it, or give model.build {_SIZES[name]}"
            raise InputError("is not set", place=f"model.{name}", hint=hint)
        return self._sizes[name]

    def _probed(self, config: Mapping[str, Any], seed: int) -> tuple[Interface, int | None]:
        """Its interface, and the most tokens that it says it takes."""
        from plait.pipelines.building.module_probe import Probe

        key = digest_json(
            [json.dumps(config), source_digest(targets_in(config)), repr(self._columns)]
        )
        if key not in _FOUND:
            module = instantiate(config, seed, initialised=False)
            with located(f"model ({config[TARGET]})"):
                interface = Probe(module, config[TARGET], self._columns).interface()
            longest = getattr(getattr(module, "config", None), "max_position_embeddings", None)
            _FOUND[key] = interface, longest if isinstance(longest, int) and longest > 0 else None
        return _FOUND[key]

    @cached_property
    def _columns(self) -> Columns:
        from plait.pipelines.building.module_probe import Columns

        data, tokenizer = self.data, self._tokenizer
        if not (data or tokenizer):
            hint = "add +steps.model.in.data=data"
            raise InputError("a torch module needs the data, to tell its inputs", hint=hint)
        task = task_of(data) if data else None
        answers = task.answers if task else {}
        columns = {
            name: _input_for(column, data, name)
            for name, column in (data.columns.items() if data else ())
            if data and column.numeric
        }
        given = {name: each for name, each in columns.items() if name not in answers}
        if tokenizer:
            ids, mask = (InputSpec(dtype=t, shape=("batch", "time")) for t in ("int64", "bool"))
            per_token = task.columns if task and task.head else NEXT_TOKEN
            if not (data and task and has_pairs(data, task)):
                per_token = {name: how for name, how in per_token.items() if name != TOKEN_TYPES}
            columns |= dict.fromkeys(per_token, ids) | {"mask": mask}
            read = {name: ids for name, how in per_token.items() if how.pad != IGNORED}
            # A language model's padding comes after all that is scored.
            read |= {"mask": mask} if task and task.head else {}
            given = read | {n: each for n, each in given.items() if n not in (*per_token, "mask")}
        return Columns(given, columns, (tokenizer and tokenizer.vocab) or 1)


def _input_for(column: Column, data: Dataset, name: str) -> InputSpec:
    is_media = data.media is not None and data.media.column == name
    dtype = "float32" if is_media or is_float(column.dtype) else "int64"
    length = f"{data.masks.get(name, name)}_length"
    shape = ("batch", *(length if size is None else size for size in column.shape))
    return InputSpec.model_validate(
        {"dtype": "bool" if column.dtype == "bool" else dtype, "shape": shape}
    )


def _required_by(target: Any) -> set[str]:
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):  # Building it will say what is wrong.
        return set()
    return {each.name for each in parameters if each.default is each.empty}


def _check_backbones(module: nn.Module, tokenizer: Tokenizer | None) -> None:
    """A pretrained model that a constructor loads by itself must be given its own tokens."""
    names = {getattr(part, "name_or_path", "") for part in module.modules()} if tokenizer else ()
    codecs = {name: Published(hub.resolve(name)).codec for name in sorted(filter(None, names))}
    digests = {name: codec.type.digest for name, codec in codecs.items() if codec}
    if tokenizer and digests and tokenizer.digest not in digests.values():
        raise InputError(
            f"holds the pretrained {min(digests)}, but is given another tokenizer than that one's",
            place="model",
            hint="make the backbone an argument, whose _target_ is its from_pretrained",
        )
