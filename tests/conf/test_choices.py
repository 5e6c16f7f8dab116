"""A group's option that was asked for is used, or refused."""

import pytest

from plait.api.composition import App
from plait.errors import InputError
from tests.launching import TOPICS, run_inline, write_topics

PRETRAINED = ["lora", "instruct", "evaluate_lm", "evaluate_classifier"]


def write(folder, name, text):
    (path := folder / "conf" / f"{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("experiment", PRETRAINED)
@pytest.mark.parametrize("template", ["bert", "gpt", "gpt2_small"])
def test_a_template_is_not_displaced_by_an_experiments_source(folder, experiment, template):
    with pytest.raises(InputError, match="is a template, with no weights") as raised:
        App().compose([f"experiment={experiment}", f"model={template}", "data.path=text.txt"])
    assert raised.value.place == "model"


def test_nor_is_one_that_an_experiment_file_chooses(folder):
    text = "# @package _global_\ndefaults: [lora, {override /model: bert}]\n"
    write(folder, "experiment/mine", text)
    with pytest.raises(InputError, match="is a template, with no weights"):
        App().compose(["experiment=mine", "data.path=text.txt"])


@pytest.mark.parametrize(
    "chosen",
    [
        ["experiment=classify"],
        ["experiment=classify", "pipeline=language_model"],
        ["experiment=classify", "pipeline=language_model", "+steps.model.in.data=data"],
        [],  # The quickstart, less its sample of text.
    ],
)
def test_labelled_text_trains_a_template_from_scratch(folder, chosen):
    write_topics(folder)
    small = [override for override in TOPICS if not override.startswith(("train.", "pipeline="))]
    trial = run_inline(*chosen, "model=bert", *small, "train.steps=2")
    model = trial.records["train"].type
    assert (model.lineage, model.spec.settings["segments"], len(model.labels)) == (None, 2, 3)
    assert trial.plan.steps.keys() == {"data", "tokenizer", "tokens", "model", "train", "bench"}


def test_a_language_model_does_not_wait_for_the_data(folder):
    for overrides in (
        [],
        ["experiment=pretrain", "data.path=a"],
        ["data.prompt=a", "data.response=b"],
    ):
        assert App().compose(overrides).values["steps"]["model"]["in"] == {"tokenizer": "tokenizer"}


@pytest.mark.parametrize("experiment", ["quickstart", "classify"])
def test_a_template_and_a_source_together_are_refused(folder, experiment):
    with pytest.raises(InputError, match="model=llama was asked for"):
        App().compose([f"experiment={experiment}", "model=llama", "model.source=somewhere"])


def test_a_revision_needs_a_source(folder):
    with pytest.raises(InputError, match=r"without model\.source"):
        run_inline("data.path=text.txt", "model.revision=v2")


def test_a_published_architecture_keeps_its_sizes(folder):
    model = App().compose(["experiment=llama", "model=smollm2_135m"]).values["model"]
    assert (model["layers"], model["kv_heads"]) == (30, 3)
    model = (
        App().compose(["experiment=digits_vit", "model=vit_b16", "model.heads=6"]).values["model"]
    )
    assert (model["layers"], model["heads"], model["channels"]) == (12, 6, 1)


def test_the_users_own_files_win_over_a_packaged_experiment(folder):
    write(folder, "model/mine", "source: my-folder\n")
    write(folder, "data/mine", "path: reviews.csv\ntext: review\nlabel: stars\n")
    write(folder, "optimizer/mine", "defaults: [sgd]\nlr: 0.5\n")
    chosen = ["experiment=classify", "model=mine", "data=mine", "optimizer=mine"]
    values = App().compose([*chosen, "data.label=mood"]).values
    assert values["model"]["source"] == "my-folder"
    assert values["data"] == {"path": "reviews.csv", "text": "review", "label": "mood", "mix": None}
    assert values["train"]["optimizer"]["lr"] == 0.5


def test_an_experiment_still_sets_a_templates_or_an_optimizers_defaults(folder):
    values = App().compose(["experiment=llama", "model=mixtral", "optimizer=adam"]).values
    assert (values["model"]["layers"], values["optimizer"]["lr"]) == (2, 3e-3)
    write(folder, "experiment/mine", "# @package _global_\nmodel: {layers: 1}\n")
    assert App().compose(["experiment=mine", "model=gpt2_small"]).values["model"]["layers"] == 1


def test_a_name_in_your_own_file_may_have_a_dot_or_be_a_number(folder):
    write(folder, "model/mine", "defaults: [gpt]\nlayers: 7\ntie: {head.weight: embed.weight}")
    write(folder, "data/mine", "mix: {a.b: {path: text.txt, weight: {1: 3, 20: 1}}}")
    values = App().compose(["experiment=char_lm", "model=mine", "data=mine"]).values
    assert values["model"]["layers"] == 7
    assert values["model"]["tie"] == {"head.weight": "embed.weight"}
    assert values["data"]["mix"] == {"a.b": {"path": "text.txt", "weight": {1: 3, 20: 1}}}
