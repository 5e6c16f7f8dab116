"""MFU, and the time that the plan estimates on a named device."""

import pytest

import plait
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.training.rated_peaks import rated_flops
from tests.launching import TINY, run_inline, series

pytestmark = pytest.mark.usefixtures("folder")

GPT = ["model.layers=2", "model.width=16", "model.context=8", "model.vocab=300"]


def palm_flops(layers, width, context, vocab):
    """For a token, by appendix B of the PaLM paper: 6 for a weight, and attention."""
    return 6 * (12 * layers * width**2 + vocab * width) + 12 * layers * width * context


@pytest.mark.parametrize(
    ("device", "precision", "workers", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 2, 2 * 989.4),
        ("NVIDIA A100-SXM4-40GB", "tf32", 1, 156),
        ("4 x TPU v5 lite", "bf16", 1, 4 * 197),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", 1, None),
        ("NVIDIA H200 NVL", "bf16", 1, None),
        ("TPU v4", "fp32", 1, None),
        ("cpu", "fp32", 1, None),
    ],
)
def test_a_peak_is_known_only_for_that_very_device_and_precision(
    device, precision, workers, tflops
):
    assert rated_flops(device, precision, workers, None) == pytest.approx(tflops and tflops * 1e12)


def test_mfu_leaves_out_what_is_computed_again():
    small = [*TINY, *GPT, "tokenizer=byte", "train.steps=2", "train.activation_checkpointing=true"]
    rated = run_inline(*small, "train.peak_tflops=0.5")
    metrics = rated.result.metrics
    flops = metrics["train/tokens_per_second"] * palm_flops(2, 16, 8, 300)
    assert metrics["train/mfu"] == pytest.approx(flops / 0.5e12)
    assert flops < metrics["train/flops_per_second"] and list(series(rated, "train/mfu")) == [1, 2]
    unrated = run_inline(*small, "cache=false")
    assert "train/mfu" not in unrated.result.metrics
    assert unrated.records["train"].parts == rated.records["train"].parts


def test_the_plan_estimates_hours_and_says_what_it_assumes(capsys):
    asked = [*GPT, "train.precision=bf16", "train.tokens=1600000000000", "train.workers=2"]
    duration = plait.plan(asked, model="gpt", device="a100", mfu=0.25)["duration"]
    hours = 1.6e12 * palm_flops(2, 16, 8, 300) / (2 * 312e12 * 0.25) / 3600
    assert duration["hours"] == pytest.approx(hours)
    assert main(["plan", "--model", "gpt", *asked, "train.peak_tflops=195"]) == 0
    printed = capsys.readouterr().out
    assert f" {hours:.2f}\n" in printed and "an MFU of 40% of 195 TFLOP/s in bf16" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "h1000"}, "(?s)no rated peak is known.*h100.*train.peak_tflops"),
        ({"device": "tpu-v4"}, "(?s)no rated peak in fp32.*bf16"),
        ({"device": "h100", "mfu": 40}, "at most 1"),
        ({"mfu": 0.3}, "needs a device"),
    ],
)
def test_an_estimate_without_grounds_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        plait.plan(GPT, model="gpt", **options)
