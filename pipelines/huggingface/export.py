"""Writes a model as a folder that transformers loads, or its LoRA as one that PEFT loads."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from plait.errors import InputError
from plait.ops import ZEROS
from plait.ops.catalogue.attention import gqa
from plait.ops.fingerprint import fingerprint
from plait.ops.graph import Site
from plait.ops.lazy import Derived, Weights, widened
from plait.ops.passes import select
from plait.ops.tracing import Proceed
from plait.pipelines.data import hub
from plait.pipelines.data.task import find_task
from plait.pipelines.files import write_tensors
from plait.pipelines.huggingface.configs import (
    CONFIG_FILE,
    GENERATION_FILE,
    config_of,
    model_from_config,
)
from plait.pipelines.huggingface.families import FAMILIES
from plait.pipelines.huggingface.families.family import Family
from plait.pipelines.huggingface.heads import head_kind
from plait.pipelines.huggingface.image_processor import PROCESSOR_FILE, processor_of, with_processor
from plait.pipelines.huggingface.published import Published
from plait.pipelines.huggingface.sentence_transformers import module_files
from plait.pipelines.huggingface.tokenizer import exported_codec, with_own_padding
from plait.pipelines.huggingface.weights import at_most_single, their_name, to_checkpoint
from plait.pipelines.models.edits.rewrites import LowRank
from plait.pipelines.models.edits.tuning import factors, low_rank_edits, merged_arrays, merged_model
from plait.pipelines.models.folder import WEIGHTS_FILE
from plait.pipelines.models.heads import HEAD, POOLER
from plait.pipelines.models.model import Model
from plait.pipelines.models.saved import Saved
from plait.pipelines.models.stops import stop_tokens
from plait.pipelines.models.templates import amended
from plait.pipelines.models.weights import in_shards
from plait.pipelines.tokenization.codec import Codec

BASE_FOLDER = "base"
_EMBEDDING = "embed.weight"
_PEFT_PREFIX = "base_model.model."
_PEFT_TASKS = {None: "CAUSAL_LM", "tag": "TOKEN_CLS"}


def export_model(source: Saved | Published, folder: Path) -> None:
    """Fill `folder` with the whole model, with any LoRA merged."""
    model = source.model()
    if model.module:
        return _export_module(model, source, folder)
    plain = merged_model(model).model if low_rank_edits(model) else model
    twin = _twin(plain)
    _write_model(folder, twin, merged_arrays(model, source.weights(model)), source.codec)


def _export_module(model: Model, source: Saved | Published, folder: Path) -> None:
    assert model.module
    module: Any = model.module.with_weights(source.weights(model))
    if not hasattr(module, "save_pretrained"):
        raise InputError(
            f"the torch module {model.module.name} is no transformers model",
            hint="--format torch writes its state_dict",
        )
    if model.labels:
        module.config.id2label = dict(enumerate(model.labels))
        module.config.label2id = {label: number for number, label in enumerate(model.labels)}
    module.config.use_cache = True
    module.save_pretrained(folder)
    if source.codec:
        exported_codec(model, source.codec).save(folder)


def export_adapter(source: Saved | Published, folder: Path, final: Path) -> None:
    """Fill `folder`, which is to become `final`, with the model's LoRA.

    It points to the model that was imported. If that is not exactly what the LoRA sits on, it
    points to a copy of the real base, which is written beside it.
    """
    model = source.model()
    if not (edits := low_rank_edits(model)):
        raise InputError("the model has no LoRA", hint="export it whole, without --adapter")
    others = tuple(edit for edit in model.edits if not isinstance(edit, LowRank))
    twin, arrays = _twin(model.model_copy(update={"edits": others})), source.weights(model)
    family, graph = _family(twin), twin.graph()
    if family.image_processor:  # transformers renames their layers as it loads them.
        raise InputError(f"no adapter is written for {family.title}", hint="export it merged")
    if (kind := head_kind(twin)) == "embed":
        raise InputError("no adapter is written for an embedding model", hint="export it merged")

    stored: Weights = {}
    ranks, alphas = {}, {}
    for path, a, b, scale in factors(model, arrays):
        if path.endswith(".router"):
            raise InputError(f"PEFT cannot adapt {path}", hint="export it merged instead")
        module = their_name(family, graph, path)
        stored |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        ranks[module], alphas[module] = len(a), scale * len(a)
    heads = [scope for scope in (POOLER, HEAD) if kind and scope in graph.sites]
    saved = [their_name(family, graph, scope) for scope in heads]
    if both := ranks.keys() & saved:
        raise InputError(f"PEFT cannot both adapt and save {min(both)}", hint="export it merged")
    # PEFT saves `classifier` whole, and RoBERTa's is two layers.
    saved = list(dict.fromkeys(re.sub(r"^classifier\..*", "classifier", name) for name in saved))
    trained = {name: arrays[name] for name in graph.parameters if name.split(".")[0] in heads}
    stored |= to_checkpoint(family, graph, trained)

    assert twin.lineage
    base, revision = twin.lineage.source, twin.lineage.commit
    codec = source.codec and exported_codec(twin, source.codec)
    # The imported model would take such a token for padding, and pool the one before it.
    ends_in_padding = _pools_last(twin) and codec and codec.frame[1]
    body = {name: array for name, array in arrays.items() if name not in trained}
    if ends_in_padding or not _is_as_imported(twin, body):
        (folder / BASE_FOLDER).mkdir()
        codec = _write_model(folder / BASE_FOLDER, twin, arrays, source.codec)
        base, revision = str(final.resolve() / BASE_FOLDER), None
    rank, alpha = next(zip(ranks.values(), alphas.values(), strict=True))
    config = {
        "peft_type": "LORA",
        "task_type": _PEFT_TASKS.get(kind, "SEQ_CLS") if kind or family.language_model else None,
        "base_model_name_or_path": base,
        "revision": revision,
        "target_modules": list(ranks),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: r for module, r in ranks.items() if r != rank},
        "alpha_pattern": {module: x for module, x in alphas.items() if x != alpha},
        "lora_dropout": edits[0].dropout,
        "fan_in_fan_out": family.transposed,
        "modules_to_save": saved or None,
        "inference_mode": True,
    }
    _write_json(folder / "adapter_config.json", config)
    _write_tensors(folder / "adapter_model.safetensors", stored, _PEFT_PREFIX)
    if codec:
        codec.save(folder)


def _twin(model: Model) -> Model:
    """The model as it would be imported again, if some family computes just what it does."""
    model = model.for_pairs(pairs=False)  # transformers' models take either.
    own = model.lineage.family if model.lineage else None
    for family in sorted(FAMILIES.values(), key=lambda family: family.model_type != own):
        if not family.settings.keys() - {"head_dropout"} <= model.spec.settings.keys():
            continue
        # A family's biases can stand for none at all, by being zero.
        biases = {name: True for name in family.constants if name.endswith("bias")}
        biased = model.model_copy(update={"spec": amended(model.spec, biases)})
        config = config_of(model, family)
        if "tied" in family.settings:
            config[family.settings["tied"].name] = bool(model.ties())
        twin = model_from_config(config)
        if family.image_processor:
            twin = with_processor(twin, family, processor_of(model))
        if head_kind(model) == "embed":
            twin = twin.with_head(find_task("embed"))
            pooling = {name: model.spec.settings.get(name) for name in ("pooling", "normalize")}
            twin = twin.model_copy(update={"spec": amended(twin.spec, pooling)})
        if _computation(twin) == _computation(biased):
            lineage = model.lineage or twin.lineage
            assert lineage
            renewed = lineage.model_copy(update={"family": family.model_type})
            return twin.model_copy(update={"lineage": renewed, "framing": model.framing})
    edits = ", ".join(f"{edit.kind} at {next(iter(edit.targets))}" for edit in model.edits)
    raise InputError(
        "transformers has no model with this graph"
        + (f", which has edits: {edits}" if edits else ""),
        hint=f"only the graphs of {', '.join(FAMILIES)} can be written; try --format torch",
    )


def _computation(model: Model) -> str:
    """A digest of what it computes in evaluation, however it started and was trained."""
    graph = model.graph(rewrites=[_plain_attention])
    results = ("logits", "hidden", "pooled", "embedding")
    graph = select(graph, [name for name in results if name in graph.outputs])
    parameters = {n: replace(v, init=ZEROS, trainable=True) for n, v in graph.parameters.items()}
    return fingerprint(replace(graph, parameters=parameters, checks=()))


def _plain_attention(site: Site, proceed: Proceed) -> Any:
    if site.op not in ("attention.sdpa", "attention.mqa", "attention.flash"):
        return proceed(site)
    return gqa(**site.inputs, causal=site.config["causal"], scale=site.config["scale"])


def _family(twin: Model) -> Family:
    assert twin.lineage
    return FAMILIES[twin.lineage.family]


def _is_as_imported(twin: Model, arrays: Weights) -> bool:
    lineage = twin.lineage
    if not (lineage and lineage.source and (lineage.commit or Path(lineage.source).is_dir())):
        return False
    base = Published(hub.resolve(lineage.source, lineage.commit or "main"))
    model = base.model(new_head=twin.has_head)
    if twin.has_head:
        model = model.with_head(find_task(twin.task))
        model = model.with_labels(twin.labels) if twin.labels else model
    if _computation(model) != _computation(twin):
        return False
    theirs = base.weights(model, head=not twin.has_head)
    return all(
        n in theirs and np.array_equal(widened(arrays[n]), widened(theirs[n]))
        for n in arrays.keys() & model.graph().parameters
    )


def _pools_last(twin: Model) -> bool:
    """transformers classifies with a decoder from the last token that is not its pad token."""
    pools = head_kind(twin) not in (None, "tag", "embed")
    return pools and bool(_family(twin).language_model)


def _write_model(folder: Path, twin: Model, arrays: Weights, codec: Codec | None) -> Codec | None:
    """Gives the tokenizer as it was written."""
    stops = stop_tokens(twin, codec)
    codec = codec and exported_codec(twin, codec)
    if codec and _pools_last(twin):
        codec = with_own_padding(codec)
        twin, arrays = _with_rows_for(codec.vocab, twin, arrays)
    family, graph = _family(twin), twin.graph()
    whole = {
        name: arrays[name] if name in arrays else np.zeros([int(n) for n in v.value.shape])
        for name, v in graph.variables.items()
    }
    _write_shards(folder, to_checkpoint(family, graph, whole))
    if family.image_processor:
        _write_json(folder / PROCESSOR_FILE, processor_of(twin))
    tokens: dict[str, Any] = {f"{r}_token_id": codec and codec.special(r) for r in ("bos", "pad")}
    tokens["eos_token_id"] = stops if len(stops) > 1 else next(iter(stops), None)
    # RoBERTa's pad token is part of its maths, and so is the config's and not the tokenizer's.
    files = {CONFIG_FILE: tokens | config_of(twin, family)}
    if head_kind(twin) == "embed":
        files |= module_files(twin)
    elif twin.lineage and twin.lineage.generation and not head_kind(twin):
        files[GENERATION_FILE] = twin.lineage.generation | tokens
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        _write_json(folder / name, contents)
    if codec:
        codec.save(folder)
    return codec


def _with_rows_for(vocab: int, twin: Model, arrays: Weights) -> tuple[Model, Weights]:
    table = arrays[_EMBEDDING]
    if (missing := vocab - table.shape[0]) <= 0:
        return twin, arrays
    grown = twin.model_copy(update={"spec": amended(twin.spec, {"vocab": vocab})})
    padded = Derived(
        (vocab, table.shape[1]), table.dtype, lambda: np.pad(widened(table), [(0, missing), (0, 0)])
    )
    return grown, arrays | {_EMBEDDING: padded}


def _write_shards(folder: Path, arrays: Weights) -> None:
    """One shard is in memory at a time."""
    shards = in_shards({name: at_most_single(array) for name, array in arrays.items()})
    if len(shards) == 1:
        return _write_tensors(folder / WEIGHTS_FILE, shards[0])
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_tensors(folder / file, shard)
        places |= dict.fromkeys(shard, file)
    size = sum(array.nbytes for shard in shards for array in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    _write_json(folder / f"{WEIGHTS_FILE}.index.json", index)


def _write_tensors(path: Path, arrays: Weights, prefix: str = "") -> None:
    laid_out = {prefix + n: np.asarray(at_most_single(a), order="C") for n, a in arrays.items()}
    write_tensors(path, laid_out, {"format": "pt"})


def _write_json(path: Path, fields: object) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
