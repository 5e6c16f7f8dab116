"""The step that runs lm-evaluation-harness's tasks on a model."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from plait.backends.selection import open_backend, traits_of
from plait.errors import located
from plait.ops.graph import Graph
from plait.ops.types import Precision
from plait.pipelines.artifacts import Artifact, Files, digest_json
from plait.pipelines.context import Context, Setting
from plait.pipelines.data import hub
from plait.pipelines.data.readers.sources import quiet
from plait.pipelines.data.types import VALIDATION
from plait.pipelines.evaluation.harness.task_files import TaskFiles, harness_version
from plait.pipelines.evaluation.milestones import BenchmarkStep
from plait.pipelines.inference.kv_cache import decoding
from plait.pipelines.inference.likelihood import Scoring
from plait.pipelines.inference.prompts import check_prompting
from plait.pipelines.inference.sampling import ONE_OR_MORE, Sampling
from plait.pipelines.metrics.evidence import EVIDENCE_FILE, Evidence
from plait.pipelines.metrics.metric import find_metric
from plait.pipelines.models.model import Model
from plait.pipelines.step import step
from plait.pipelines.store.digests import known_digest

_DECLARED = {"acc": "accuracy", "acc_norm": "accuracy_norm"}
_DECLARED |= {"exact_match": "exact_match", "perplexity": "perplexity"}
"""The harness's metrics that are Plait's too, and so get its intervals and tests."""
_SEED = 1234
"""The harness's own, so that seed 0 draws the same examples as its command does."""


@step("bench.harness")
class Harness(BenchmarkStep):
    """Run tasks of lm-evaluation-harness, and report each result as `validation/TASK/NAME`."""

    libraries = ("tokenizers", "jinja2", "datasets")

    tasks: Annotated[tuple[str, ...], ONE_OR_MORE] = Field(min_length=1)
    """The names of tasks, groups or tags, or the paths of task files."""
    include: str | None = None
    """A folder of your own task files."""
    shots: NonNegativeInt | None = None
    """By default, as each task has it."""
    limit: PositiveInt | None = None
    """How many of each task's rows to score."""
    chat: bool | None = None
    """Whether prompts go through the chat template. By default, as the model was trained."""
    system: str | None = None
    own_settings: bool = True
    """Whether a model's generation_config.json fills in what a task does not set."""
    confirm_run_unsafe_code: bool = False
    """Allows the tasks that run what the model writes."""
    precision: Precision = "fp32"
    """Of likelihoods. Generation is in float32."""

    def scored_split(self) -> str:
        return VALIDATION

    def identity(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        found = self._files()
        return super().identity(inputs) | {
            "harness": harness_version(),  # Its patch releases change tasks.
            "files": digest_json(list(map(known_digest, found.files))),
            "data": [hub.resolve(*source, "dataset").commit for source in found.hub_data],
        }

    def reads(self) -> list[Path]:
        return list(self._files().files)

    def still_holds(self, artifact: Artifact[Any]) -> bool:
        return not self._files().has_unknown_data

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        return [
            *Scoring.of(inputs["model"], self.precision).graphs,
            decoding(inputs["model"]).graph,
        ]

    def check(self, setting: Setting, model: Model) -> Files:
        harness_version()
        check_prompting(model, bool(self.chat))
        for graph in self.graphs_run(setting, {"model": model}):
            traits_of(setting.backend).refuse_unsupported(graph)
        for source in self._files().hub_data:
            hub.resolve(*source, "dataset")
        self.check_milestones(model)
        return Files()

    def run(self, context: Context, model: Artifact[Model]) -> None:
        self.score_each(context, model)

    def score(self, context: Context, model: Artifact[Model], **inputs: Any) -> None:
        backend = open_backend(context.backend)
        context.record(device=backend.device, checkpoint=self.checkpoint, update=model.type.updates)
        chat = model.type.framing.chat if self.chat is None else self.chat
        with _contained(context.seed):
            from lm_eval.evaluator import evaluate

            from plait.pipelines.evaluation.harness.adapter import PlaitLM

            usual = Sampling(chat=chat, own_settings=self.own_settings)
            # Not `simple_evaluate`, which runs pip, and so may ask the index for its new version.
            found = evaluate(
                PlaitLM(model, backend, context, usual, self.precision),
                self._load(context.seed),
                limit=self.limit,
                bootstrap_iters=0,
                system_instruction=self.system,
                apply_chat_template=chat,
                fewshot_as_multiturn=True,
                confirm_run_unsafe_code=self.confirm_run_unsafe_code,
            )
        _report(context, found)

    def _files(self) -> TaskFiles:
        with located("tasks"):
            return TaskFiles(self.tasks, Path(self.include).expanduser() if self.include else None)

    def _load(self, seed: int) -> Any:
        from lm_eval.tasks import TaskManager

        include = self.include and Path(self.include).expanduser()
        manager = TaskManager(include_path=include, include_defaults=self._files().has_built_in)
        loaded = manager.load(list(self.tasks))
        for task in loaded["tasks"].values():
            own = task.get_config("num_fewshot")  # A task that says 0 takes no examples.
            shots = own if self.shots is None or own == 0 else self.shots
            task.set_config(key="num_fewshot", value=shots or 0)
            task.set_fewshot_seed(seed=_SEED + seed)
        return loaded


@contextmanager
def _contained(seed: int) -> Iterator[None]:
    """Tasks shuffle with the global generators, and `datasets` knows a file by its mtime alone."""
    import datasets

    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(_SEED + seed)
    try:
        with (
            TemporaryDirectory(prefix="plait-") as scratch,
            hub.switched(datasets.config, "HF_DATASETS_CACHE", Path(scratch)),
            quiet(datasets),
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _report(context: Context, found: dict[str, Any]) -> None:
    samples: dict[str, list[Any]] = found.pop("samples")
    results, rows, origins = {}, {}, {}
    for task, values in found["results"].items():
        for key, value in values.items():
            metric, _, filter = key.partition(",")
            if not filter or not isinstance(value, int | float | np.number):
                continue
            id = _DECLARED.get(metric)
            name = "/".join([task, *([] if filter == "none" else [filter]), id or metric])
            results[name] = float(value)
            own = [row.get(metric) for row in samples.get(task, ()) if row["filter"] == filter]
            if id and (sums := _sums(id, own, results[name])) is not None:
                rows[name], origins[name] = sums, (id, find_metric(id).statistic(sums))
        if task in found["n-samples"]:
            results[f"{task}/count"] = found["n-samples"][task]["effective"]
    examples = digest_json(
        {task: [row["doc_hash"] for row in own] for task, own in samples.items()}
    )
    evidence = Evidence(VALIDATION, rows, origins, examples)
    context.report({f"{VALIDATION}/{k}": v for k, v in (results | evidence.intervals()).items()})
    evidence.save(context.attachment(EVIDENCE_FILE))
    context.attachment("results.json").write_text(json.dumps(found, indent=1, default=_plain))
    with context.attachment("samples.jsonl").open("w") as file:
        for task, own in samples.items():
            file.writelines(json.dumps({"task": task, **row}, default=_plain) + "\n" for row in own)


def _sums(id: str, values: Sequence[Any], result: float) -> np.ndarray | None:
    """Each row's sum and count, unless the task has its own way from those to its result."""
    if not (values and all(isinstance(v, int | float | np.number | np.bool_) for v in values)):
        return None
    sums = np.array([(-value if id == "perplexity" else value, 1) for value in values], float)
    return sums if math.isclose(find_metric(id).statistic(sums), result, rel_tol=1e-6) else None


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)
