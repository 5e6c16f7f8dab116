"""ViT and ResNet give transformers' logits for the same image files, and go back to it."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sklearn.datasets import load_sample_images

from plait.errors import InputError
from plait.ops.expressions import resolve
from plait.ops.passes import select
from plait.pipelines.building.locating import locate
from plait.pipelines.data.media.decoding import decoded
from plait.pipelines.huggingface.configs import model_from_config
from plait.pipelines.huggingface.families import RESNET
from plait.pipelines.huggingface.image_processor import processor_of, with_processor
from plait.pipelines.models.templates import template
from tests.pipelines.huggingface.test_export import export, load
from tests.pipelines.models.twins import PROBE, backend_named, stirred
from tests.pipelines.models.vision import (
    CLASSIFIER,
    TWINS,
    photographs,
    save_twin,
    their_logits,
    their_pixels,
    write_classes,
)
from tests.weights import read_weights

CONVNEXT, VIT = ({"image_processor_type": f"{kind}ImageProcessor"} for kind in ("ConvNext", "ViT"))


def our(name, model, weights, files, backend="cpu"):
    images = np.stack([decoded(file, model.media) for file in files])
    return backend_named(backend).run(select(model.graph(), [name]), weights | {"image": images})[
        name
    ]


@pytest.mark.parametrize("name", TWINS)
def test_import_and_export_keep_the_logits(name, steps, tmp_path):
    twin, files = save_twin(tmp_path / "twin", name), photographs(tmp_path)
    expected = their_logits(twin, tmp_path / "twin", files)
    model = steps.run("model.build", {"source": str(tmp_path / "twin")})
    assert (model.type.task, model.type.labels) == ("classify_images", ("z", "a", "m"))
    assert steps.metrics["model/parameters"] == twin.num_parameters()
    for backend in ("cpu", "xla"):
        assert_allclose(our("logits", model.type, read_weights(model), files, backend), expected, **PROBE)  # fmt: skip
    out = export(model, tmp_path / "out")
    assert_allclose(their_logits(load(out, CLASSIFIER), out, files), expected, **PROBE)
    assert locate(str(out)).model().media == model.type.media


@pytest.mark.parametrize(
    ("name", "settings"), [("vit", {"layers": 1, "width": 8}), ("resnet", {"stem": 7, "width": 2})]
)
@pytest.mark.long
def test_the_templates_are_exported(name, settings, steps, tmp_path):
    data = steps.run("data.images", {"path": str(write_classes(tmp_path / "in")), "label": "label"})
    model = stirred(steps.run("model.build", {**template(name), **settings}, data=data), "weight")
    images = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32))
    graph = select(model.type.graph(), ["logits"])
    ours = backend_named("cpu").run(graph, read_weights(model) | {"image": images})["logits"]
    loaded = load(export(model, tmp_path / "out"), CLASSIFIER)
    assert_allclose(loaded(torch.tensor(images / 127.5 - 1).float()).logits.detach(), ours, **PROBE)


def test_a_body_without_a_head_gives_its_class_token(tmp_path):
    twin = save_twin(tmp_path / "twin", "vit", transformers.AutoModel, qkv_bias=False)
    source, files = locate(str(tmp_path / "twin")), photographs(tmp_path)
    expected = twin(their_pixels({**VIT, "size": 16}, files)).last_hidden_state[:, 0].detach()
    found = our("pooled", source.model(), source.weights(source.model()), files)
    assert_allclose(found, expected, **PROBE)


def test_classes_of_one_name_are_told_apart():
    names = {"0": "crane", "1": "owl", "2": "crane"}
    config = {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "id2label": names,
    }
    assert model_from_config(config).labels == ("crane (0)", "owl", "crane (2)")


@pytest.mark.parametrize(
    "config",
    [
        {**CONVNEXT, "size": 224, "resample": 1},
        {**CONVNEXT, "size": 31, "crop_pct": 0.95, "do_normalize": False},
        {**CONVNEXT, "size": 384},
        {**VIT, "size": {"height": 9, "width": 9}, "do_rescale": False, "resample": 0},
        {**VIT, "size": 12, "do_center_crop": True, "crop_size": 9, "rescale_factor": 1 / 127.5},
    ],
)
def test_images_are_prepared_as_the_processor_does_it(config, tmp_path):
    files = photographs(tmp_path)
    model = with_processor(model_from_config({"model_type": "resnet"}), RESNET, config)
    white, mean, std = resolve(["$white", "$pixel_mean", "$pixel_std"], model.settings())
    ours = (np.stack([decoded(file, model.media) for file in files]) / white - mean) / std
    for written in (config, processor_of(model)):
        assert_allclose(ours, their_pixels(written, files), atol=1e-6)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"image_processor_type": "CLIPImageProcessor"}, "CLIPImageProcessor"),
        ({"do_resize": False}, "do_resize"),
        ({"do_flip_channel_order": True}, "do_flip_channel_order"),
        ({**VIT, "size": {"height": 8, "width": 9}}, "square"),
        ({**VIT, "size": {"shortest_edge": 8}}, "square"),
    ],
)
def test_other_preprocessing_is_refused_by_name(config, named):
    with pytest.raises(InputError, match=named):
        with_processor(model_from_config({"model_type": "resnet"}), RESNET, config)


@pytest.mark.long
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_published_models_agree_on_photographs(name, on_hub):
    source, files = locate(on_hub(name)), [*map(Path, load_sample_images().filenames)]
    model, folder = source.model(), source.repository.fetch("config.json").parent
    expected = their_logits(CLASSIFIER.from_pretrained(name).eval(), folder, files)
    for backend in ("cpu", "xla"):
        found = our("logits", model, source.weights(model), files, backend)
        assert_allclose(found, expected, atol=1e-4)
