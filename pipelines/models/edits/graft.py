"""The step that mixes another model's weights or activations into a model's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from plait.errors import InputError
from plait.ops.lazy import Derived, Weight, wide_dtype, widened
from plait.ops.patterns import covered, covers
from plait.ops.sizes import Shape, shapes_differ, show
from plait.ops.spec import Name
from plait.pipelines.artifacts import Artifact, ArtifactType, digest_file
from plait.pipelines.context import Context, Setting
from plait.pipelines.models.edits.editing import Edited, checked, nodes_at, store, with_edit
from plait.pipelines.models.edits.rewrites import Blend, Donor, blended
from plait.pipelines.models.folder import weights_of
from plait.pipelines.models.model import Model
from plait.pipelines.models.templates import up_to
from plait.pipelines.models.tensors import listed, renamed
from plait.pipelines.models.trained_on import inherit
from plait.pipelines.models.weights import write_arrays
from plait.pipelines.step import Step, step

READ_FILE = "read.safetensors"


@step("model.graft")
class Graft(Step):
    """Mix a donor's weights or activations, or a tensor, into the model's; or read the model's."""

    seeded = False

    at: str
    origin: str | None = Field(None, alias="from")
    mode: Literal["copy", "add", "read"] = "copy"
    target: Literal["weights", "activations"] = "weights"
    strength: float = Field(1.0, allow_inf_nan=False)
    tensor: str | float | list[Any] | None = None
    """Numbers, or a .npy file, to take the place of a donor."""
    name: Name = "graft"

    def identity(self, inputs: Mapping[str, ArtifactType]) -> dict[str, Any]:
        file = {"tensor": digest_file(Path(self.tensor))} if isinstance(self.tensor, str) else {}
        return {**self.model_dump(mode="json"), **file}

    def reads(self) -> list[Path]:
        return [Path(self.tensor)] if isinstance(self.tensor, str) else []

    def check(self, setting: Setting, model: Model, donor: Model | None = None) -> Model:
        return checked(self._edit(model, donor).model)

    def run(
        self, context: Context, model: Artifact[Model], donor: Artifact[Model] | None = None
    ) -> Model:
        edited, arrays = self._edit(model.type, donor.type if donor else None), weights_of(model)
        given = weights_of(donor) if donor else {"tensor": self._tensor()}
        if donor:
            given |= {name: given[to] for name, to in donor.type.ties().items()}
        if self.mode == "read":
            if self.target == "weights":
                read = {name: widened(arrays[name]) for name in edited.touched}
                write_arrays(context.output / READ_FILE, read)
        elif self.target == "activations":
            scopes = [f"{path}.{self.name}" for path in edited.touched]
            arrays |= {f"{s}.{name}": array for s in scopes for name, array in given.items()}
        else:
            for name in edited.touched:
                other = given[self._counterpart(name) if donor else "tensor"]
                arrays[name] = self._mixed(arrays[name], other)
        grafted = store(context, model, edited, arrays)
        if donor:
            inherit(context.output, donor.path)
        return grafted

    def _mixed(self, own: Weight, other: Weight) -> Weight:
        def compute() -> NDArray[Any]:
            return np.asarray(blended(widened(own), widened(other), self.mode, self.strength))

        return Derived(own.shape, wide_dtype(own), compute)

    def _edit(self, model: Model, donor: Model | None) -> Edited:
        if (donor is not None) + (self.tensor is not None) != (self.mode != "read"):
            raise InputError(
                "copy and add take the input `donor` or a `tensor`; read takes neither"
            )
        if self.origin and not donor:
            raise InputError("`from` needs the input `donor`")
        graph = model.graph(training=True)
        if self.target == "weights":
            names = covered(self.at, graph.variables)
            if self.mode != "read":
                self._check_weights({n: graph.variables[n].value.shape for n in names}, donor)
            return Edited(model, names)
        paths = nodes_at(self.at, graph)
        if self.mode == "read":
            return Edited(model.model_copy(update={"probes": (*model.probes, *paths)}), paths)
        edit = Blend(
            targets=paths,
            name=self.name,
            mode=self.mode,
            strength=self.strength,
            donor=donor and self._donor(model, donor, paths),
            shape=self._tensor().shape,
        )
        added = with_edit(model, edit).graph().parameters.keys() - graph.parameters.keys()
        return Edited(with_edit(model, edit, added), paths)

    def _check_weights(self, shapes: Mapping[str, Shape], donor: Model | None) -> None:
        if donor is None:
            theirs: dict[str, Shape] = dict.fromkeys(shapes, self._tensor().shape)
        else:
            theirs = {n: v.value.shape for n, v in donor.graph(training=True).variables.items()}
            wanted = set(map(self._counterpart, shapes))
            offered = [name for name in theirs if covers(self.origin or self.at, name)]
            if extra := [name for name in offered if name not in wanted]:
                raise InputError(f"the model has no counterpart of the donor's {listed(extra)}")
            theirs |= {name: theirs[to] for name, to in donor.ties().items()}
        for name, shape in shapes.items():
            if (other := self._counterpart(name)) not in theirs:
                raise InputError(f"the donor has no {other}")
            if shapes_differ(shape, theirs[other]):
                raise InputError(f"{name} is {show(shape)}, but the graft is {show(theirs[other])}")

    def _donor(self, model: Model, donor: Model, paths: tuple[str, ...]) -> Donor:
        sources = nodes_at(self.origin or self.at, donor.graph())
        if len(paths) > 1 or len(sources) > 1:
            raise InputError("a donor's activations go from one node to one node")
        digests = {m.tokenizer.digest for m in (model, donor) if m.tokenizer} - {None}
        if len(digests) > 1:
            raise InputError("the donor has another tokenizer, so it cannot read the same tokens")
        spec = up_to(donor.spec, {"result": sources[0]})
        return Donor(spec=spec, sizes=donor.sizes, edits=donor.edits, at=sources[0])

    def _counterpart(self, name: str) -> str:
        other = renamed(name, {self.at: self.origin}) if self.origin else name
        if other is None:
            raise InputError("with `from`, `at` may hold * only as a whole segment, and no **")
        return other

    def _tensor(self) -> NDArray[Any]:
        try:
            given = np.load(self.tensor) if isinstance(self.tensor, str) else self.tensor
            tensor = np.asarray(0 if given is None else given, np.float32)
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise InputError(
                f"tensor is neither numbers nor a .npy file of them: {error}"
            ) from None
        if not np.isfinite(tensor).all():
            raise InputError("tensor holds NaN or infinity")
        return tensor
