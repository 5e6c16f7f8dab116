"""Tiny random image classifiers from transformers, and image files for them."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

CLASSIFIER = transformers.AutoModelForImageClassification
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_VIT = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
_RESNET = {"embedding_size": 2, "depths": [2, 1]}
TWINS = {
    "vit": ("vit", {**_VIT, "image_size": 16, "patch_size": 8}, {"size": 16}),
    "bottleneck": ("resnet", {**_RESNET, "hidden_sizes": [8, 16]}, {"size": 16, **_IMAGENET}),
    "basic": ("resnet", {**_RESNET, "hidden_sizes": [2, 4], "layer_type": "basic"}, {"size": {"shortest_edge": 20}, "crop_pct": 0.9}),
}  # fmt: skip
_PROCESSORS = {"vit": "ViTImageProcessor", "resnet": "ConvNextImageProcessor"}


def save_twin(folder, name, auto=CLASSIFIER, **changes):
    """Every weight and running statistic is random."""
    kind, sizes, processor = TWINS[name]
    settings = {**sizes, "id2label": {0: "z", 1: "a", 2: "m"}, **changes}
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * 0.2)
    model.save_pretrained(folder)
    processor = {"image_processor_type": _PROCESSORS[kind], **processor}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def photographs(folder):
    """scikit-learn's two, made smaller: one lies and one stands."""
    first, second = map(Image.fromarray, load_sample_images().images)
    folder.mkdir(parents=True, exist_ok=True)
    first.resize((61, 40)).save(folder / "china.png")
    second.resize((33, 50)).save(folder / "flower.jpg")
    return [folder / "china.png", folder / "flower.jpg"]


def their_pixels(config, files):
    usual = _PROCESSORS["resnet" if "crop_pct" in config else "vit"]
    kind = config.get("image_processor_type", usual)
    processor = getattr(transformers, f"{kind}Pil").from_dict(config)
    return processor([Image.open(file) for file in files], return_tensors="pt").pixel_values


def their_logits(model, folder, files):
    config = json.loads((folder / "preprocessor_config.json").read_text())
    with torch.no_grad():
        return model(their_pixels(config, files)).logits.numpy()


def write_classes(folder, names=("dark", "light"), each=12):
    """A folder for each class, of noise that is brighter from class to class."""
    random = np.random.default_rng(0)
    for number, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = random.integers(100, size=(20 + index, 24, 3)) + 150 * number // (
                len(names) - 1
            )
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder
