"""Every model file in conf/model, so that a new one is tested without anyone remembering to."""

from importlib.resources import files

from plait.ops.spec import ModelSpec, merged
from plait.pipelines.models.model import Model
from plait.pipelines.models.templates import template
from plait.pipelines.training.budget import open_axes, sizes_for

_FILES = [file.name for file in (files("plait.conf") / "model").iterdir() if file.is_file()]
GRAPHS = sorted(
    name for name in (f.removesuffix(".yaml") for f in _FILES) if "graph" in template(name)
)
# A preset has the size of a published model, so it fixes what a template leaves to the data.
PRESETS = [name for name in GRAPHS if template(name).get("vocab") or template(name).get("classes")]
TEMPLATES = [name for name in GRAPHS if name not in PRESETS]
VARIANTS = {
    "gpt with dropout and biases": ("gpt", {"dropout": 0.1, "bias": True, "tied": False}),
    "llama with shared heads": ("llama", {"kv_heads": 2}),
    "llama with a window": ("llama", {"kv_heads": 2, "window": 8}),
    "resnet with pooling": ("resnet", {"stem": 7, "depths": [2, 2, 0, 0], "block": "bottleneck"}),
}
CASES = [*TEMPLATES, *VARIANTS]


def model_of(case, **settings):
    name, changes = VARIANTS.get(case, (case, {}))
    config = merged(template(name), {**changes, **settings})
    if name in TEMPLATES and "layers" in config and "layers" not in settings:
        config["layers"] = 2
    return Model(spec=ModelSpec.model_validate(config), sizes={"vocab": 100, "classes": 5})


def small_batch(graph, rows=4):
    lengths = {size: 4000 if size == "samples" else 32 for size in open_axes(graph)}
    return sizes_for(graph, rows, lengths)
