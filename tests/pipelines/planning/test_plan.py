"""`plait plan`, as users call it."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import plait
from plait.cli import main
from plait.errors import InputError
from plait.ops.spec import ModelSpec
from plait.pipelines.models.model import Model
from plait.pipelines.planning.costing.page import report_page
from plait.pipelines.planning.costing.report import cost_model
from tests.conftest import ROOT
from tests.launching import TINY, run_inline
from tests.templates import PRESETS, model_of

PUBLISHED = {
    "gpt2_small": 124_439_808,
    "smollm2_135m": 134_515_008,
    "llama3_8b": 8_030_261_248,
    "mixtral_8x7b": 46_702_792_704,
    "roberta_base": 124_645_632,
    "bert_base": 109_482_240,
    "vit_b16": 86_567_656,
    "resnet18": 11_689_512,
    "whisper_tiny": 37_760_640,
}
GIB = 2**30

pytestmark = pytest.mark.usefixtures("folder")


def costs(name, *overrides):
    return plait.plan(overrides, model=name)["model"]


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_its_published_size(name, capsys):
    assert main(["plan", "--model", name, "--json"]) == 0
    model = json.loads(capsys.readouterr().out)["model"]
    assert model["parameters"] == model["tree"]["parameters"] == PUBLISHED[name]
    assert model["active"] == (12_879_925_248 if name == "mixtral_8x7b" else PUBLISHED[name])
    assert not model["estimated"]
    assert (
        sum(part["retained_bytes"] for part in model["tree"]["children"])
        == model["memory"]["activations"]
    )


def test_a_preset_costs_the_same_with_hydra_as_without(capsys, folder):
    assert main(["plan", "--model", "whisper_tiny", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == plait.plan(model="whisper_tiny")
    (folder / "conf" / "model").mkdir(parents=True)
    (folder / "conf" / "model" / "resnet18.yaml").write_text("{defaults: [gpt, _self_], vocab: 65}")
    assert main(["plan", "--model", "resnet18"]) == 0
    assert "804,096" in capsys.readouterr().out


def test_figures_against_closed_forms():
    layers, width, vocab, length, rows = 3, 128, 50, 48, 2
    model = costs(
        "llama", f"model.layers={layers}", f"model.vocab={vocab}", "model.kv_heads=1",
        f"train.context={length}", f"train.micro_batch_size={rows}",
    )  # fmt: skip
    matrices = layers * (2 * width * width + 2 * width * 32 + 3 * width * 3 * width) + vocab * width
    attention = layers * 2 * 2 * length * width  # Every query with every key, causal or not.
    assert model["flops"]["forward"] == 2 * matrices + attention
    assert model["flops"]["training"] == 6 * matrices + 3.5 * attention
    assert model["memory"]["key_value_cache"] == 2 * layers * rows * length * 32 * 4
    assert model["memory"]["weights"] == 4 * (matrices + (2 * layers + 1) * width)


def test_a_decoder_also_caches_what_it_reads_of_its_encoder():
    cache = costs("whisper", "model.vocab=10")["memory"]["key_value_cache"]
    assert cache == 2 * 2 * (32 + 50) * 64 * 4
    assert costs("bert", "model.vocab=10", "model.layers=1")["memory"]["key_value_cache"] == 0


def test_only_fsdp_divides_the_state_among_workers():
    common = ("model.vocab=64", "model.layers=2", "backend=cuda", "train.workers=4")
    whole, sharded = (
        costs("gpt", *common, f"train.strategy={s}")["memory"] for s in ("ddp", "fsdp")
    )
    assert (sharded["weights"], sharded["gradients"]) == (whole["weights"] / 4,) * 2
    assert sharded["optimizer"] == pytest.approx(whole["optimizer"] / 4, rel=1e-3)
    assert sharded["activations"] == whole["activations"]


def test_planning_imports_no_framework_and_allocates_no_weights():
    script = (
        "import sys, psutil; from plait.cli import main;"
        "assert not main(['plan']) and not main(['plan', '--model', 'llama3_8b', 'backend=cuda']);"
        "assert psutil.Process().memory_info().rss < 2**29;"
        "assert not {'torch', 'jax', 'mlx', 'ray', 'mlflow'} & sys.modules.keys()"
    )
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r});"
    done = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "8,030,261,248" in done.stdout


def test_the_character_model_is_exact_before_anything_has_run(real_data, folder):
    model = plait.plan(["experiment=char_lm", f"data.path={real_data}/tinyshakespeare.txt"])[
        "model"
    ]
    assert (model["parameters"], model["estimated"]) == (804_096, False)
    assert not list(folder.glob(".plait/store/*/*"))


def test_an_estimate_is_flagged_until_a_run_has_told_the_size(monkeypatch):
    monkeypatch.setattr("plait.pipelines.planning.costing.dry_run.MAX_BYTES", 100)
    overrides = [*TINY, "tokenizer=bpe", "tokenizer.vocab_size=400", "train.steps=3"]
    before = plait.plan(overrides)
    assert (before["model"]["estimated"], before["model"]["assumed"]) == (True, {"vocab": 400})
    assert not any(step["cached"] for step in before["steps"].values())
    metrics = run_inline(*overrides).result.to_json()["metrics"]

    after = plait.plan([*overrides, "optimizer.lr=0.5"])
    assert (after["model"]["parameters"], after["model"]["estimated"]) == (
        metrics["model/parameters"],
        False,
    )
    assert after["model"]["memory"]["peak"] == metrics["train/predicted_peak_memory_gb"] * GIB
    assert after["steps"]["model"]["cached"]
    assert "optimizer.lr" in after["steps"]["train"]["reason"]


def test_a_config_or_a_yaml_file_is_enough(folder):
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=70, hidden_size=32, intermediate_size=40, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    config.save_pretrained(folder / "hub")
    with torch.device("meta"):
        expected = transformers.LlamaForCausalLM(config).num_parameters()
    assert costs("hub")["parameters"] == costs("hub/config.json")["parameters"] == expected
    settings = "vocab: 70, width: 32, hidden: 40, kv_heads: 2, tied: false"
    (folder / "mine.yaml").write_text(f"{{defaults: [llama, _self_], {settings}}}")
    assert costs("mine.yaml", "model.layers=2")["parameters"] == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "nothing.yaml"], "no such file"),
        (["--model", "text.txt"], "text.txt"),
        (["--model", "gpt", "train.context=65"], "train.context"),
        (["--model", "gpt", "train.micro_batch_size=big"], "auto"),
        (["--model", "gpt", "--html", "no/folder/page.html"], "cannot write"),
    ],
)
def test_bad_input_is_one_message(arguments, words, capsys):
    assert main(["plan", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_a_misspelt_preset_gets_a_suggestion(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="did you mean 'llama3_8b'"):
        costs("llama3-8b")


def test_lowering_says_what_runs_and_why(capsys):
    def verdicts(*overrides):
        lowering = costs("gpt", "model.layers=2", *overrides)["lowering"]
        return {entry["op"]: (entry["runs"], entry["count"], entry["why"]) for entry in lowering}

    cpu, metal = verdicts(), verdicts("backend=metal", "model.dropout=0.1")
    assert cpu["attention.sdpa"][:2] == ("kernel", 2)
    assert cpu["train.optimizer.adamw"][0] == "kernel"
    assert "math.softmax" not in cpu
    assert metal["attention.sdpa"] == ("expansion", 2, "MLX's attention has no dropout")
    assert "math.softmax" in metal
    assert main(["plan", "--model", "gpt", "--lowering", "backend=xla"]) == 0
    (kernel,) = (line for line in capsys.readouterr().out.splitlines() if " kernel " in line)
    assert "attention.sdpa" in kernel


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_keeps_names_as_text(folder):
    label = "<script>alert(1)</script>"
    spec = {
        "inputs": {"x": {"shape": ["batch", 3]}},
        "definitions": {
            label: {
                "graph": {
                    "a": {"op": "projection.linear", "in": "x", "config": {"out_features": 2}}
                }
            }
        },
        "graph": {"block": {"op": label, "in": "x"}},
        "outputs": {"y": "block"},
    }
    page = Page(report_page(cost_model(Model(spec=ModelSpec.model_validate(spec))), label))
    assert page.text.count(label) == 3
    assert "script" not in page.tags
    assert page.attributes <= {"lang", "charset", "http-equiv", "content", "class", "open"}

    assert main(["plan", "--model", "gpt", "model.vocab=65", "--html", "page.html"]) == 0
    page = Page((folder / "page.html").read_text())
    assert "details" in page.tags
    assert all(words in page.text for words in ("804,096", "0-3 (x4)", "float32[batch, time, 65]"))
    assert "url(" not in report_page(cost_model(model_of("resnet")), "resnet")
