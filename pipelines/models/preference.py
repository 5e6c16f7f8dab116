"""A language model's YAML under DPO's objective. What is stored of the model stays as it was."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait.errors import InputError
from plait.ops.expressions import resolve
from plait.ops.graph import members
from plait.ops.spec import InputSpec, ModelSpec, NodeSpec
from plait.pipelines.data.types import TOKENS
from plait.pipelines.models.templates import up_to

PAIR_TOKENS, PAIR_TARGETS = "pair_tokens", "pair_targets"
"""Columns [time, 2] of the chosen and the rejected text."""
REFERENCE = "reference"
"""The column [2] of the reference model's log-likelihoods of the two replies."""

_OUTPUTS = ("loss", "preference_accuracy", "reward_margin", "chosen_reward", "rejected_reward")


def logits_in(spec: ModelSpec, settings: Mapping[str, Any]) -> str | None:
    """The output `logits`, or else what the language-modelling objective reads."""
    scored = [node.inputs for node in spec.graph.values() if node.op == "objective.language_model"]
    usual = next(iter(members(scored[0]).values())) if scored else None
    logits = resolve(spec.outputs.get("logits", usual), settings)
    return logits if isinstance(logits, str) else None


def with_dpo(spec: ModelSpec, settings: Mapping[str, Any], beta: float) -> ModelSpec:
    """Each pair becomes two rows of the batch. Nodes take the names of the model's own inputs."""
    logits = logits_in(spec, settings)
    body = up_to(spec, {"logits": logits or ""})
    own = {given.column or name: name for name, given in body.inputs.items()}
    if TOKENS not in own or own.keys() - {TOKENS, "mask"}:
        raise InputError("DPO needs a language model: one that makes `logits` of tokens alone")
    nodes = {**_as_rows(PAIR_TOKENS, own[TOKENS]), **_as_rows(PAIR_TARGETS, "dpo-targets")}
    if "mask" in own:  # Padding comes after all that is scored, so no token need be masked.
        nodes[own["mask"]] = NodeSpec(op="math.equal", inputs=[own[TOKENS], own[TOKENS]])
    objective = NodeSpec(
        op="objective.dpo", inputs=[logits, "dpo-targets", REFERENCE], config={"beta": beta}
    )
    pairs = InputSpec(dtype="int64", shape=("batch", "time", 2))
    reference = InputSpec(dtype="float32", shape=("batch", 2))
    changes = {
        "inputs": {PAIR_TOKENS: pairs, PAIR_TARGETS: pairs, REFERENCE: reference},
        "graph": {**nodes, **body.graph, "dpo": objective},
        "outputs": {name: f"dpo.{name}" for name in _OUTPUTS},
    }
    return body.model_copy(update=changes)


def _as_rows(pairs: str, name: str) -> dict[str, NodeSpec]:
    sides, first_two = f"{pairs}-sides", {"start_dim": 0, "end_dim": 1}
    return {
        sides: NodeSpec(op="shape.transpose", inputs=pairs),
        name: NodeSpec(op="shape.flatten", inputs=sides, config=first_two),
    }
