"""`model.source` works in each packaged experiment that trains from scratch."""

from pathlib import Path

import pytest

from plait.api.composition import App
from plait.errors import InputError
from plait.pipelines.planning.plan import compile_plan
from tests.launching import run_inline

SHORT = ["train.steps=1", "train.batch_size=4", "train.eval_every=0"]
TEXT = ["data.path=text.txt", "tokenizer=char", "model.width=8", "model.context=8"]
# For each, what only the first run is given: another size than the experiment's, if it has one.
FIRST = {
    "audio": ["model.width=2"],
    "digits": ["model.width=2"],
    "digits_vit": ["model.width=8", "model.layers=1"],
    "digits_hebbian": ["model.hidden=3"],
    "diffusion": ["model.width=8", "model.white=200"],
    "hawkes": [],
    "llama": [*TEXT, "model.layers=1"],
}
DATA = {"hawkes": ["data.rows=20", "data.spec.horizon=3"], "llama": ["data.path=text.txt"]}


@pytest.mark.parametrize("experiment", FIRST)
@pytest.mark.long
def test_an_experiment_starts_from_the_source_and_not_its_own_sizes(folder, experiment):
    common = [f"experiment={experiment}", *SHORT, *DATA.get(experiment, ["data.limit=40"])]
    if experiment == "diffusion":
        common += ["sampler.rows=1", "sampler.spec.steps=2"]
    first = run_inline(*common, *FIRST[experiment])
    again = run_inline(*common, f"model.source={first.result.steps['train'].path}")
    (imported,) = Path(again.result.steps["model"].path).glob("base-*")
    trained = Path(first.result.steps["train"].path, "model.safetensors")
    assert trained.read_bytes() == imported.read_bytes()
    if experiment == "diffusion":
        assert again.plan.steps["grid"].step.white == 200
    if experiment == "hawkes":
        assert again.result.steps["poisson"].state == "cached"


def test_what_the_users_own_files_set_is_applied_or_refused(folder):
    source = run_inline(*SHORT, *TEXT, "pipeline=language_model").result.steps["train"].path
    (folder / "conf" / "experiment").mkdir(parents=True)
    (folder / "conf" / "model").mkdir()
    (folder / "conf/model/mine.yaml").write_text(
        f"defaults: [gpt]\nsource: {source}\ndropout: 0.25"
    )
    model = App().compose(["model=mine"]).values["model"]
    assert model == {"source": source, "revision": "main", "dropout": 0.25}
    (folder / "conf/experiment/llama.yaml").write_text("# @package _global_\nmodel: {layers: 2}")
    with pytest.raises(InputError, match=r"model\.layers: is 2"):
        compile_plan(App().compose(["experiment=llama", f"model.source={source}"]))
