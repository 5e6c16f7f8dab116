"""Fine-tuning on a folder of classes: the model's own preprocessing, and seeded augmentation."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from plait.api.composition import App
from plait.errors import InputError
from plait.pipelines.data.media.augmentation import Augmentation, augmented
from plait.pipelines.models.labels import extended
from plait.pipelines.planning.plan import compile_plan
from tests.launching import TINY, run_inline, series
from tests.pipelines.models.vision import save_twin, their_logits, write_classes

IMAGES = ["experiment=classify_images", "model.source=twin", "data.path=photos"]
SHORT = ["train.steps=4", "train.batch_size=4", "train.log_every=1", "optimizer.lr=0.01"]


def test_scoring_alone_gives_the_loss_of_transformers(folder):
    twin = save_twin(folder / "twin", "bottleneck")
    files = sorted(write_classes(folder / "photos", ("a", "m"), 4).glob("*/*"))
    trial = run_inline(*IMAGES, "pipeline=evaluate")
    logits = torch.tensor(their_logits(twin, folder / "twin", files))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([1] * 4 + [2] * 4)).item()
    assert "train" not in trial.records
    assert trial.result.metrics["validation/loss"] == pytest.approx(loss, rel=1e-5)
    page = Path(trial.result.steps["bench"].path, "attachments", "classifier.html").read_text()
    assert "data:image/png" in page


def test_augmentation_is_the_same_after_resuming_and_in_micro_batches(folder):
    save_twin(folder / "twin", "vit")
    write_classes(folder / "photos")
    whole = run_inline(*IMAGES, *SHORT, "checkpoint.milestones=[2]")
    trained, losses = Path(whole.result.steps["train"].path), series(whole, "train/loss")
    assert whole.records["train"].type.labels == ("dark", "light")
    middle = next(trained.glob("checkpoints/*2"))
    resumed = run_inline(*IMAGES, *SHORT, f"checkpoint.resume={middle}")
    weights = (each.records["train"].files["model.safetensors"] for each in (whole, resumed))
    assert len({digest for _, digest in weights}) == 1
    split = run_inline(*IMAGES, *SHORT, "train.micro_batch_size=1", "cache=false")
    assert series(split, "train/loss") == pytest.approx(losses, rel=1e-4)
    assert series(run_inline(*IMAGES, *SHORT, "train.augment=null"), "train/loss")[1] != losses[1]


def test_another_size_cuts_the_same_share_away(folder):
    save_twin(folder / "twin", "basic")
    write_classes(folder / "photos")
    types = compile_plan(App().compose([*IMAGES, "+model.image_size=40"])).types
    assert (types["train"].media.shape, types["train"].media.resize.side) == ((3, 40, 40), 44)
    lora = compile_plan(App().compose([*IMAGES, "pipeline=lora", "lora.targets=head"]))
    assert lora.steps["before"].inputs["data"] == "data"


def test_what_cannot_be_right_is_refused(folder):
    save_twin(folder / "twin", "basic")
    write_classes(folder / "photos", ("a", "m"))
    with pytest.raises(InputError, match="scaled and cut in another way"):
        run_inline(*IMAGES, "pipeline=evaluate", "+data.resize.side=20")
    with pytest.raises(InputError, match="the data has no images"):
        run_inline(*TINY, "train.augment={flip: true}")
    (folder / "twin" / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="does not say how images are prepared"):
        run_inline(*IMAGES)


def test_crops_have_the_area_and_shape_that_were_asked_for():
    down, across = np.mgrid[:250, :250].astype(np.uint8)
    batch = {"image": np.stack([[across, down]] * 200)}
    images = augmented(batch, Augmentation(min_area=0.3), 0, 1, np.arange(200))["image"].astype(int)
    widths = (images[:, 0, 0, -1] - images[:, 0, 0, 0]) / 249
    heights = (images[:, 1, -1, 0] - images[:, 1, 0, 0]) / 249
    areas, ratios = abs(widths) * heights, abs(widths) / heights
    assert 0.29 < areas.min() < 0.35 and 0.95 < areas.max() <= 1
    assert 0.74 < ratios.min() < 0.8 and 1.25 < ratios.max() < 1.35
    assert 70 < (widths < 0).sum() < 130
    idle = Augmentation(min_area=1, flip=False)
    assert_array_equal(augmented(batch, idle, 0, 1, np.arange(200))["image"], batch["image"])


def test_a_few_names_in_common_keep_no_large_head():
    classes = [f"class {n}" for n in range(1000)]
    assert extended(classes, ["class 7", "tulip"]) is None
    assert extended(classes, ["class 7", "class 9"]) == tuple(classes)
