"""A model of sound or images meets its input only in the form that it was trained on."""

from pathlib import Path

import numpy as np
import pytest

import plait
from plait.api.composition import App
from plait.errors import InputError
from plait.pipelines.artifacts import Artifact
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.types import Media
from plait.pipelines.planning.plan import compile_plan
from tests.launching import logged_folder, run_inline

SHORT = [
    "data.limit=60",
    "model.width=2",
    "train.steps=2",
    "train.batch_size=4",
    "train.eval_every=0",
]
SCORING = ["steps.train=null", "steps.bench.in.model=model"]


def again(folder, *overrides, medium=("pipeline=audio_classifier", "data=whistles")):
    return [*medium, "model=pretrained", f"model.source={folder}", "data.limit=60", *overrides]


def planned(overrides):
    return compile_plan(App().compose(overrides))


def test_a_model_of_sound_keeps_its_rate_and_length(project):
    run = plait.run(["experiment=audio", "cluster=none", *SHORT])
    model = Path(run["steps"]["train"]["path"])
    scored = run_inline(*again(model, *SCORING))
    assert scored.result.metrics["validation/loss"] == run["metrics"]["validation/loss"]

    same_shape = ["data.sample_rate=16000", "data.seconds=0.25", "data.truncate=true"]
    with pytest.raises(InputError, match=r"is 16000, but .* at 8000 Hz"):
        planned(again(model, *SCORING, *same_shape))
    with pytest.raises(InputError, match=r"is 16000, but .* at 8000 Hz"):
        planned(again(model, "data.sample_rate=16000", "+model.sample_rate=16000"))
    with pytest.raises(InputError, match=r"\[4000\], but the data has \[8000\]\n.*seconds=0\.5,"):
        planned(again(model, *SCORING, "data.seconds=1"))
    tuned = planned(again(model, "data.seconds=1")).types["train"]
    assert tuned.media == Media(column="audio", shape=(8000,), sample_rate=8000)

    import mlflow.pyfunc

    from plait.services.tracking.client import open_client, tracking_uri

    logged = str(logged_folder(open_client(tracking_uri()), run["run_id"]))
    served = mlflow.pyfunc.load_model(logged)
    data = Artifact(Path(scored.result.steps["data"].path), scored.records["data"].type)
    rows = open_split(data, "validation").batch(range(data.type.splits["validation"]))
    answers = served.predict({"audio": rows["audio"]})["probabilities"]
    likelihoods = [row[data.type.labels[n]] for row, n in zip(answers, rows["label"], strict=True)]
    assert -np.log(likelihoods).mean() == pytest.approx(run["metrics"]["validation/loss"], rel=1e-5)
    with pytest.raises(InputError, match="at 8000 Hz"):
        served.predict({"audio": rows["audio"]}, {"sample_rate": 16000})
    with pytest.raises(InputError, match="from -1 to 1"):
        served.predict({"audio": rows["audio"] * 32768})


@pytest.mark.usefixtures("folder")
def test_a_graph_is_held_to_its_own_rate():
    """This also guards a model that was stored with no record of its training data."""
    with pytest.raises(InputError, match="takes sound at 16000 Hz, but the data is at 8000 Hz"):
        planned(["experiment=audio", *SHORT, "model.sample_rate=16000"])


@pytest.mark.usefixtures("folder")
def test_a_model_of_images_is_scored_at_its_size_and_may_be_tuned_at_another():
    model = run_inline("experiment=digits", *SHORT).result.steps["train"].path
    images = ("pipeline=image_classifier", "data=digits")
    larger = again(model, "data.size=16", "+model.image_size=16", medium=images)
    assert planned(larger).types["train"].media.shape == (1, 16, 16)
    with pytest.raises(InputError, match=r"data\.channels=1 data\.size=8"):
        planned([*larger, *SCORING])
