"""The experiments that benchmark a language model and tune it on preferences, on a tiny one."""

import math

import pytest

from plait.errors import InputError
from tests.launching import run_inline, series, states
from tests.pipelines.models.twins import save_twin
from tests.pipelines.steps import jsonl

SUMS = ["model.source=twin", "data.limit=24"]
SHORT = ["train.steps=3", "train.batch_size=2", "train.schedule.warmup=1"]


@pytest.fixture(autouse=True)
def _twin(folder):
    save_twin(folder / "twin", "gpt2", n_layer=1)


@pytest.mark.long
def test_another_beta_reruns_only_dpo_and_what_follows_it():
    overrides = ["experiment=post_training", *SUMS, *SHORT, "sft.steps=2", "bench.milestones=[1]"]
    first = run_inline(*overrides)
    assert series(first, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert list(series(first, "milestones/accuracy", "bench")) == [1, 3]
    scores = {"validation/accuracy", "writing/validation/exact_match"}
    scores |= {"before/validation/accuracy", "before_writing/validation/exact_match"}
    assert scores <= first.result.metrics.keys()
    again = states(run_inline(*overrides, "dpo.beta=0.5"))
    assert {name for name in again if again[name] == "ran"} == {"dpo", "train", "bench", "writing"}
    with pytest.raises(InputError, match="is to score update 1, but the step train keeps no such"):
        run_inline(*overrides, "checkpoint.milestones=[2]")


@pytest.mark.long
def test_full_weights_and_a_lora_share_the_references_scores():
    overrides = ["experiment=dpo", *SUMS, *SHORT, "data.path=builtin:sums"]
    full, lora = run_inline(*overrides), run_inline(*overrides, "pipeline=lora", "dpo.beta=1")
    assert states(lora)["reference"] == "cached"
    for trial in (full, lora):
        assert series(trial, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-4)
        assert "validation/interval/reward_margin_low" in trial.result.metrics


@pytest.mark.parametrize("experiment", ["multiple_choice", "cloze", "exact_match"])
def test_a_benchmark_scores_all_of_its_file(experiment):
    trial = run_inline(f"experiment={experiment}", *SUMS, "data.path=builtin:sums")
    assert trial.result.metrics["validation/count"] == 24
    assert trial.plan.manifest.objective.metric in trial.result.metrics


@pytest.mark.long
def test_the_harness_is_cached_until_a_tasks_data_changes(folder):
    (folder / "quiz.yaml").write_text(
        "{task: quiz, dataset_path: json, dataset_kwargs: {data_files: {test: quiz.jsonl}},"
        " test_split: test, output_type: loglikelihood, doc_to_text: q, doc_to_target: a,"
        " metric_list: [{metric: perplexity}]}"
    )
    found = []
    for answer in "xxy":
        (folder / "quiz.jsonl").write_text(jsonl({"q": "why", "a": answer}))
        trial = run_inline("experiment=harness", "model.source=twin", "harness.tasks=quiz.yaml")
        found.append((states(trial)["bench"], trial.result.metrics["validation/quiz/perplexity"]))
    assert [state for state, _ in found] == ["ran", "cached", "ran"]
    assert found[0][1] == found[1][1] != found[2][1]
