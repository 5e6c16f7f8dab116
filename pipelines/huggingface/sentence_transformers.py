"""What a sentence-transformers folder says beside its transformer: how to pool and to cut."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from plait.errors import InputError, located
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.hub import Repository
from plait.pipelines.data.task import find_task
from plait.pipelines.huggingface.config_keys import as_list, not_implemented
from plait.pipelines.models.model import Model
from plait.pipelines.models.templates import amended
from plait.pipelines.tokenization.codec import Codec

MODULES_FILE = "modules.json"
_TRANSFORMER_FILE, _MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_POOLING_FILE = "1_Pooling/config.json"
FILES = (MODULES_FILE, _TRANSFORMER_FILE, _MODEL_FILE, _POOLING_FILE)

_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
"""Those that are implemented, in order and with their folders. The last may be left out."""
_MODES = {"mean": "mean", "cls": "first", "lasttoken": "last", "max": "max"}
_FLAG = re.compile(r"pooling_mode_(.+?)(_tokens?)?")
"""How releases before 5.4 name a mode, as in `pooling_mode_cls_token: true`."""
_ONLY = {
    "do_lower_case": False,
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "model_type": "SentenceTransformer",
    "similarity_fn_name": "cosine",
}
# Prompts apply only where a caller names one, unless there is a `default_prompt_name`.
_HARMLESS = ("__version__", "prompts", "unpad_inputs")


def as_embedder(body: Model, repository: Repository, codec: Codec | None) -> Model:
    """The body under the head that the folder's modules make."""
    with located(f"{repository.name}/{MODULES_FILE}"):
        normalize = _normalizes(_read(repository, MODULES_FILE, list))
    with located(f"{repository.name}/{_POOLING_FILE}"):
        pooling = _mode(_read(repository, _POOLING_FILE, dict))
    settings = repository.read_json(_TRANSFORMER_FILE) | repository.read_json(_MODEL_FILE)
    limit = settings.pop("max_seq_length", None) or (codec and codec.config.get("model_max_length"))
    with located(repository.name):
        _check(settings, codec, normalize=normalize)
    lengths = [length for length in (limit, body.context) if isinstance(length, int) and length > 0]
    framing = Framing(max_length=min(lengths), truncate=True)
    model = body.with_head(find_task("embed"))
    spec = amended(model.spec, {"pooling": pooling, "normalize": normalize})
    return model.model_copy(update={"spec": spec, "framing": framing})


def module_files(model: Model) -> dict[str, Any]:
    """What each file holds, in the form that every release reads."""
    settings, framing = model.settings(), model.framing
    modules = list(_MODULES.items())[: 3 if settings["normalize"] else 2]
    flags = {"mean_tokens": "mean", "cls_token": "first", "lasttoken": "last", "max_tokens": "max"}
    return {
        MODULES_FILE: [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(modules)
        ],
        _POOLING_FILE: {
            "word_embedding_dimension": settings["width"],
            **{f"pooling_mode_{flag}": mode == settings["pooling"] for flag, mode in flags.items()},
        },
        _TRANSFORMER_FILE: {
            "max_seq_length": framing.max_length or model.context,
            "do_lower_case": False,
        },
    }


def _read(repository: Repository, file: str, kind: type) -> Any:
    try:
        contents = json.loads(repository.fetch(file).read_bytes())
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from error
    if not isinstance(contents, kind):
        raise InputError(f"expected a JSON {'array' if kind is list else 'object'}")
    return contents


def _normalizes(modules: list[Any]) -> bool:
    named = [module if isinstance(module, dict) else {} for module in modules]
    found = [(str(module.get("type")), module.get("path")) for module in named]
    for (name, path), usual in zip(found, [*_MODULES.items(), None], strict=False):
        is_theirs = name.startswith("sentence_transformers.")
        if not is_theirs or (name.rpartition(".")[2], path) != usual:
            raise InputError(
                f"the module {name}, in the folder {path!r}, is not implemented",
                hint=f"these are, in this order: {', '.join(_MODULES)}. Any other task can still "
                "train a new head on this body",
            )
    if len(found) < 2:
        raise InputError("it lists no Pooling module")
    return len(found) == len(_MODULES)


def _mode(config: Mapping[str, Any]) -> str:
    flagged = [found[1] for key in config if config[key] and (found := _FLAG.fullmatch(key))]
    modes = as_list(config.get("pooling_mode") or flagged or "mean")
    if len(modes) > 1 or str(modes[0]) not in _MODES:
        raise not_implemented("pooling_mode", modes, f"it may be one of: {', '.join(_MODES)}")
    return _MODES[modes[0]]


def _check(settings: Mapping[str, Any], codec: Codec | None, *, normalize: bool) -> None:
    """Every key is known to leave the embeddings and their order alone, or is refused."""
    changes_nothing = {
        "do_lower_case": codec and codec.knows("A") and len({*map(tuple, codec.encode("Aa"))}) == 1,
        "similarity_fn_name": normalize,
    }
    for key, value in settings.items():
        if value and not (key in _HARMLESS or value == _ONLY.get(key) or changes_nothing.get(key)):
            hint = "to do without it, delete it in a copy of the model's folder"
            raise not_implemented(key, value, hint)
