"""A run id stands for the one model that the run scored, and the plain metrics describe it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from plait.errors import InputError
from plait.pipelines.building.locating import locate
from plait.pipelines.checkpoints.checkpoint import find_checkpoint
from plait.pipelines.reports.product import Product, check_registration
from plait.pipelines.store import store_at
from plait.pipelines.store.run_index import model_folder, read_run
from tests.launching import TEXT, TINY, run_inline, series
from tests.weights import arrays_in

RUN = "c" * 32
OVERFIT = [*TINY, "data.validation=held_out.txt", "optimizer.lr=0.05", "train.eval_every=2"]
OVERFIT += ["train.steps=20", "train.eval_examples=null", "bench.checkpoint=best"]
BASELINE = [
    "+steps.small={op:model.build,in:{tokenizer:tokenizer},base:'${model}',config:{width:8}}",
    "+steps.small_train={op:train.fit,in:[small,tokens],base:'${train}',config:{steps:3}}",
    "+steps.baseline={op:bench.evaluate,in:[small_train,tokens]}",
]
GUESS = """
from plait.pipelines.artifacts import Artifact
from plait.pipelines.step import Step, step

@step("guess.score")
class Guess(Step):
    def run(self, context, model: Artifact | None = None) -> None:
        context.report({"validation/loss": 99, "validation/bleu": 7, "words": 5})
        context.report({"train/loss": 99}, 1)
"""


@pytest.fixture(autouse=True)
def held_out(folder):
    (folder / "held_out.txt").write_text(TEXT[:200][::-1])


@pytest.fixture(params=[True, False], ids=["recorded", "inferred"])
def index(request):
    """Files a trial under RUN, as it is, or as a result that does not name its model."""

    def save(trial):
        model = trial.result.model if request.param else None
        replace(trial.result, run_id=RUN, model=model).save(store_at())
        return trial

    return save


def test_a_run_that_scored_its_best_gives_that_but_resumes_from_its_last(index):
    trial = index(run_inline(*OVERFIT))
    losses = series(trial, "validation/loss")
    assert locate(RUN).model().updates == min(losses, key=losses.get) < 20
    assert model_folder(RUN) == trial.result.to_json()["model"]["path"]
    assert Product.of(trial).fetch("model.safetensors").parent == Path(model_folder(RUN))
    assert find_checkpoint(RUN).position.update == 20

    again = run_inline("experiment=evaluate_lm", f"model.source={RUN}", "data.path=held_out.txt")
    assert again.result.metrics["validation/loss"] == trial.result.metrics["validation/loss"]


def test_samples_and_loaded_weights_are_of_the_best_too(index):
    sampled = [*OVERFIT, "pipeline=sampled_language_model", "generate.max_tokens=20"]
    logits = "+steps.logits={op:graph.run,in:[train,tokens],config:{outputs:[logits],splits:[validation],checkpoint:best}}"  # fmt: skip
    best = index(run_inline(*sampled, logits)).records
    load = f"+steps.load={{op:train.checkpoint.load,config:{{path:{RUN},optimizer:false}}}}"
    rewired = [f"steps.{name}.in.model=load" for name in ("sample", "bench")]
    logits = logits.replace("[train,", "[load,").replace("checkpoint:best", "checkpoint:last")
    loaded = run_inline(*sampled, load, logits, *rewired, "bench.checkpoint=last").records
    assert (
        loaded["load"].files["model.safetensors"] == best["train"].files["best/model.safetensors"]
    )
    for step in ("sample", "logits"):
        assert loaded[step].files == best[step].files


def test_a_baseline_is_not_the_runs_model(index):
    trial = index(run_inline(*TINY, *BASELINE))
    assert model_folder(RUN) == trial.result.steps["train"].path
    assert Product.of(trial).step == "train"
    assert find_checkpoint(RUN).position.update == 10


def test_a_loaded_baseline_takes_neither_the_run_id_nor_a_plain_name(index):
    alone = run_inline(*TINY).result.metrics
    other = run_inline(*TINY, "model.width=8").result
    baseline = f"+steps.baseline={{op:model.load,config:{{source:'{other.steps['train'].path}'}}}}"
    result = index(run_inline(*TINY, baseline)).result
    assert model_folder(RUN) == result.steps["train"].path
    assert result.metrics == {
        **alone,
        "baseline/model/parameters": other.metrics["model/parameters"],
    }


def test_the_model_is_the_one_that_bench_scores_wherever_it_is(index):
    tune = "+steps.tune={op:train.fit,in:[train,tokens],base:'${train}',config:{steps:3}}"
    for scored, updates in (("train", 10), ("tune", 3)):
        index(run_inline(*TINY, tune, f"steps.bench.in.model={scored}"))
        assert locate(RUN).model().updates == find_checkpoint(RUN).position.update == updates


def test_a_score_from_before_training_is_not_the_runs(index):
    before = "+steps.before={op:bench.evaluate,in:[model,tokens]}"
    metrics = index(run_inline(*TINY, before, "steps.bench=null")).result.metrics
    assert locate(RUN).model().updates == 10
    assert "before/validation/loss" in metrics
    assert "validation/loss" not in metrics


def test_models_with_an_equal_claim_are_refused(index):
    forks = [f"+steps.{name}={{op:model.freeze,in:train,config:{{pattern:{name}}}}}" for name in ("embed", "norm")]  # fmt: skip
    trial = index(run_inline(*TINY, *forks, "steps.bench=null", "tracking.register_as=x"))
    with pytest.raises(InputError, match="made several models"):
        locate(RUN)
    with pytest.raises(InputError, match="makes several models"):
        check_registration(trial.plan)


def test_a_pruned_benchmark_leaves_a_recorded_model_known_and_no_other(index):
    steps = index(run_inline(*OVERFIT)).result.steps
    shutil.rmtree(steps["bench"].path)
    if read_run(RUN).model:
        assert model_folder(RUN) == f"{steps['train'].path}/best"
    else:
        with pytest.raises(InputError, match="whether the last or the best"):
            locate(RUN)


@pytest.mark.parametrize("reads", ["", ",in:train"], ids=["apart", "of the model"])
def test_a_users_step_takes_no_name_from_the_benchmark(folder, reads):
    (folder / "guess_steps.py").write_text(GUESS)
    alone = run_inline(*TINY).result.metrics
    # Written before `bench`, so that it finishes first.
    bench = "+steps.bench={op:bench.evaluate,in:[train,tokens]}"
    guess = ["imports=[guess_steps]", "~steps.bench", f"+steps.guess={{op:guess.score{reads}}}"]
    trial = run_inline(*TINY, *guess, bench)
    own = {
        "guess/validation/loss": 99,
        f"{'' if reads else 'guess/'}validation/bleu": 7,
        "words": 5,
    }
    assert trial.result.metrics == {**alone, **own}


def test_the_size_is_that_of_the_model_as_edited(folder):
    cut = "+steps.cut={op:model.surgery,in:model,config:{action:remove,at:layers.1}}"
    result = run_inline(*TINY, "model.layers=2", cut, "steps.train.in.model=cut").result
    weights = load_file(Path(result.steps["train"].path, "model.safetensors"))
    assert result.metrics["model/parameters"] == sum(array.size for array in weights.values())
    assert result.metrics["base/parameters"] > result.metrics["model/parameters"]


def test_fine_tuning_a_lora_run_trains_every_weight(folder):
    base = run_inline(*TINY).result.steps["train"].path
    text = ["experiment=lora", "data.path=text.txt", "train.context=8", "train.steps=2"]
    lora = run_inline(*text, f"model.source={base}").result.steps["train"].path
    result = run_inline(*text, f"model.source={lora}", "pipeline=fine_tune").result
    before, after = (arrays_in(Path(path)) for path in (lora, result.steps["train"].path))
    assert not [name for name in before if np.array_equal(before[name], after[name])]
    assert "trainable/parameters" not in result.metrics


def test_an_imported_graft_stays_frozen(folder):
    steer = "{at:layers.0,target:activations,mode:add,tensor:0.5}"
    edits = [f"+steps.steer={{op:model.graft,in:model,config:{steer}}}"]
    edits += ["+steps.freeze={op:model.freeze,in:steer,config:{pattern:embed}}"]
    path = run_inline(*TINY, *edits, "steps.train.in.model=freeze").result.steps["train"].path
    again = run_inline("experiment=evaluate_lm", f"model.source={path}", "data.path=held_out.txt")
    assert again.records["model"].type.frozen == ("layers.0.graft.tensor",)
