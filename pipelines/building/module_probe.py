"""Runs a torch module on a few made-up rows, to find what it takes, gives and holds.

Importing this imports PyTorch.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from plait.backends.torch.module_call import run_forward, state_of
from plait.errors import InputError
from plait.ops.module_call import Interface
from plait.ops.schema import validate
from plait.ops.spec import InputSpec
from plait.pipelines.data.types import TOKEN_TYPES, TOKENS
from plait.pipelines.models.torch_module import users_errors

_COLUMN_OF = {"input_ids": TOKENS, "attention_mask": "mask", "token_type_ids": TOKEN_TYPES}
_LENGTHS = (7, 3, 64, 4096)
"""Tried in turn, as a module may have a short table of positions, or a long convolution."""
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Columns:
    """What a module could be given."""

    given: dict[str, InputSpec]
    """Each goes to an argument of its name, if there is one. The first goes to the first."""
    on_request: dict[str, InputSpec]
    """Each goes to an argument of its name that has no default."""
    vocab: int
    """The ids that it is sure to be given are below this."""


class Probe:
    """A module, bound to the columns that its `forward` asks for."""

    def __init__(self, module: nn.Module, name: str, columns: Columns) -> None:
        self._module, self._name, self._vocab = module.eval(), name, columns.vocab
        bound = dict(_arguments(module, name, columns))
        self._inputs = {key: (columns.on_request | columns.given)[key] for key in bound}
        self._keywords = {key: keyword for key, keyword in bound.items() if keyword}
        self._length = self._working_length()

    def interface(self) -> Interface:
        """It leaves the module changed, as by a pass of training."""
        sizes = [self._sizes(2, self._length), self._sizes(3, self._length - 1)]
        layers: list[nn.Module] = []
        for part in filter(_matrices, self._module.modules()):
            part.register_forward_hook(lambda part, inputs, outputs: layers.append(part))
        first, second = (self._run(self._batch(each)) for each in sizes)
        axis_of = {(size, sizes[1][axis]): axis for axis, size in sizes[0].items()}
        outputs = {}
        for name in (name for name in first if name in second and name.isidentifier()):
            pairs = zip(first[name].shape, second[name].shape, strict=False)
            shape = [a if a == b else axis_of.get((a, b)) for a, b in pairs]
            if None not in shape:
                outputs[name] = _declared(first[name], shape)
            elif name in ("logits", "loss"):
                shown = " and ".join(str(list(each[name].shape)) for each in (first, second))
                raise InputError(f"gave {name} of {shown}, for {sizes[0]} and {sizes[1]}")
        self._module.train()
        self._refuse_lost_loss(self._run(self._batch(sizes[1])), outputs)

        state = self._state()
        weights = {n: x for n, x in state.items() if isinstance(x, nn.Parameter) and _is_float(x)}
        fields = {
            "inputs": self._inputs,
            "keywords": self._keywords,
            "outputs": outputs,
            "parameters": {name: _declared(x) for name, x in weights.items()},
            "buffers": {name: _declared(x) for name, x in state.items() if name not in weights},
            "frozen": [name for name, x in weights.items() if not x.requires_grad],
            "hidden_matrices": self._hidden(layers[-1:] if "logits" in outputs else []),
        }
        return validate(Interface, fields, "model")

    def refuse_seeing_ahead(self) -> None:
        """A language model that reads later tokens copies its answers, and its loss is no score."""
        batch = self._batch(self._sizes(2, self._length))
        changed = batch | {TOKENS: batch[TOKENS].clone()}
        changed[TOKENS][:, -2:] = (changed[TOKENS][:, -2:] + 1) % self._vocab
        usual, again, other = (self._run(b)["logits"][:, :-2] for b in (batch, batch, changed))
        if _differ(usual, other) and not _differ(usual, again):
            raise InputError(
                "gives logits that depend on later tokens, which are what it is to predict",
                hint="give its attention a causal mask, and pad its convolutions on the left only",
            )

    def refuse_reading_padding(self, pad: int) -> None:
        batch = self._batch(self._sizes(2, self._length))
        cut, padded = dict(batch), {name: x.clone() for name, x in batch.items()}
        for name in (name for name, given in self._inputs.items() if "time" in given.shape):
            cut[name] = batch[name][:, :-1]
            padded[name][:, -1] = pad if name == TOKENS else 0
        usual, again, other = (self._run(each) for each in (cut, cut, padded))
        for name in (name for name in ("logits", "hidden", "pooled") if name in usual):
            real = other[name][tuple(map(slice, usual[name].shape))]
            if _differ(usual[name], real) and not _differ(usual[name], again[name]):
                raise InputError(
                    "reads the padding, so a row's result would depend on its batch",
                    hint="give forward the argument `mask`, which is true at real tokens, and "
                    "leave the others out with it",
                )

    def refuse_unlike(self, other: Probe) -> None:
        batch = self._batch(self._sizes(2, self._length))
        ours, theirs = self._run(batch), other._run(batch)
        if any(_differ(x, theirs[name]) for name, x in ours.items()):
            raise InputError(
                "computes something else when it is built from its config and given its weights",
                hint="load it inside a class of your own",
            )

    def _working_length(self) -> int:
        errors = []
        for length in _LENGTHS:
            try:
                self._run(self._batch(self._sizes(2, length)))
                self._run(self._batch(self._sizes(3, length - 1)))
                return length
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _sizes(self, rows: int, length: int) -> dict[str, int]:
        """Each open axis has a size of its own, by which it is known in the outputs."""
        axes = (n for given in self._inputs.values() for n in given.shape[1:] if isinstance(n, str))
        return {"batch": rows} | {n: length + 2 * i for i, n in enumerate(dict.fromkeys(axes))}

    def _batch(self, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        draws, batch = torch.Generator().manual_seed(0), {}
        for name, given in self._inputs.items():
            shape = [size if isinstance(size, int) else sizes[size] for size in given.shape]
            if name == TOKENS:
                batch[name] = torch.randint(self._vocab, shape, generator=draws)
                batch[name][0, 0] = self._vocab - 1
            elif given.dtype == "float32":
                batch[name] = torch.rand(shape, generator=draws)
            else:  # Every place is real, and every id is 0.
                batch[name] = torch.full(shape, given.dtype == "bool").to(
                    getattr(torch, given.dtype)
                )
        return batch

    def _run(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in batch.items())
        ids = f", with ids below {self._vocab}" if TOKENS in batch else ""
        own = {name: x.clone() for name, x in batch.items()}
        failure = users_errors(f"{self._name} fails on {shapes}{ids}")
        with failure, torch.no_grad(), torch.random.fork_rng(devices=[]):
            return run_forward(self._module, self._keywords, own)

    def _refuse_lost_loss(self, training: Mapping[str, Tensor], kept: Mapping[str, Any]) -> None:
        scalars = [name for name, x in training.items() if x.ndim == 0 and _is_float(x)]
        if (lost := [*scalars, *training.keys() & {"loss"}]) and "loss" not in kept:
            raise InputError(
                f"gives a loss of its own (its output {lost[0]}), which would not be trained on",
                hint="return only the logits or, in evaluation too, a dict with the whole `loss`",
            )

    def _state(self) -> dict[str, Tensor]:
        state = state_of(self._module)
        held = {id(tensor) for tensor in state.values()}
        for name, entry in self._module.state_dict(keep_vars=True).items():
            if id(entry) not in held:
                raise InputError(
                    f"has the state {name}, which is no parameter or buffer, and so is not saved",
                    hint="register it as a buffer",
                )
            if entry.is_complex() and entry.requires_grad:
                hint = "hold it as real numbers, and use torch.view_as_complex"
                raise InputError(f"has the complex parameter {name}", hint=hint)
        return state

    def _hidden(self, last: list[nn.Module]) -> list[str]:
        """The layers' matrices, but for the tables that are looked up and the last layer's."""
        parts = list(self._module.modules())
        tables = [part for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
        hidden = {id(x) for part in parts for x in _matrices(part)}
        hidden -= {id(x) for part in (*tables, *last) for x in _matrices(part)}
        return [name for name, x in self._module.named_parameters() if id(x) in hidden]


def _arguments(module: nn.Module, name: str, columns: Columns) -> Iterator[tuple[str, str]]:
    """Each column that `forward` takes, with its keyword, or none if it is given by position."""
    offered = columns.on_request | columns.given
    parameters = list(inspect.signature(module.forward).parameters.values())
    named = {_COLUMN_OF.get(each.name, each.name) for each in parameters}
    for position, each in enumerate(parameters):
        column = _COLUMN_OF.get(each.name, each.name)
        spread = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        required = each.default is each.empty and not spread
        first = position == 0 and each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
        if each.name == "pixel_values" and first:
            raise InputError(
                f"{name} takes normalised pixels, but images run from 0 to 255",
                hint="name it as model.source, or wrap it in a module that normalises them",
            )
        if column in columns.given or (required and column in offered):
            yield column, "" if first else each.name
        elif first and (main := next(iter(columns.given), None)) and main not in named:
            yield main, ""
        elif required:
            raise InputError(
                f"forward takes `{each.name}`, and the data has no such column",
                hint=f"it has {', '.join(offered) or 'none'}; or give the argument a default",
            )


def _declared(tensor: Tensor, shape: object = None) -> dict[str, Any]:
    dtype = "float32" if _is_float(tensor) else str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": tuple(tensor.shape) if shape is None else shape}


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point()


def _matrices(part: nn.Module) -> list[Tensor]:
    return [
        x for name, x in part.named_parameters(recurse=False) if "weight" in name and x.ndim > 1
    ]


def _differ(a: Tensor, b: Tensor) -> bool:
    a, b = (x.float().nan_to_num(0, 0, 0) for x in (a, b))
    return bool((a - b).abs().max() > _ROUNDING * a.abs().max())
