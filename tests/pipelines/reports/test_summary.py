"""Names, descriptions and curves."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.api.composition import App
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.reports.curves import curve
from plait.pipelines.reports.product import Product
from plait.pipelines.reports.summary import literal, run_name, sweep_name
from plait.pipelines.scheduling.sweep import Sweep
from tests.launching import TINY, run_inline, series


def test_a_name_says_what_differs(folder):
    plan = compile_plan(App().compose(TINY))
    for overrides, name in {
        "experiment=char_lm optimizer.lr=0.003 seed=2 cache=false": "lr=0.003 seed=2",
        "data.seed=1 train.batch_size=2 bench.batch_size=4": (
            "train.batch_size=2 bench.batch_size=4 data.seed=1"
        ),
        "+data.token=abc ~steps.sample": "~steps.sample token=***",
        "data.path=/a/very/long/way/to/the/corpus.txt": "path=corpus.txt",
        "model.source=owner/gpt2 data.path=wikitext2-test.txt bench.context=256 backend=xla": (
            "source=gpt2 bench.context=256 backend=xla path=wikitext2-test.txt"
        ),
        "steps.bench.backend=xla +steps.lora.config.rank=4": "bench.backend=xla lora.rank=4",
    }.items():
        assert run_name(plan, overrides.split()) == f"char_lm {name}"


@settings(derandomize=True, max_examples=200)
@given(st.text("<>&*_`[]()!#|~:@\\\n a1;w.") | st.text())
def test_literal_text_reads_the_same_and_has_no_markup(text):
    written = literal(text)
    assert re.sub(r"&#(\d+);", lambda code: chr(int(code[1])), written) == text
    assert not re.search(r"[<>&*`\[\]#|~:@\\\n]|\b_|_\b", re.sub(r"&#\d+;", " ", written))


def test_a_sweeps_band_spans_its_seeds(folder):
    trials = [run_inline(*TINY, f"seed={seed}") for seed in (1, 2, 3)]
    for seed, trial in enumerate(trials, 1):
        trial.varied = ("data.path=<script>", f"seed={seed}")
    losses = np.array([list(series(trial, "train/loss").values()) for trial in trials])
    expected = np.stack([range(1, 11), losses.min(0), losses.mean(0), losses.max(0)], 1)
    assert np.array(curve(trials, "train/loss")) == pytest.approx(expected)

    sweep = Sweep(trials[0].plan, folder, (), trials)
    assert sweep_name(sweep) == "char_lm sweep over path, seed"


def test_the_model_that_is_logged_is_the_checkpoint_that_was_scored(folder):
    for checkpoint, part in (("last", ""), ("best", "best")):
        trial = run_inline(*TINY, f"bench.checkpoint={checkpoint}")
        stored = Path(trial.result.steps["train"].path, part, "model.safetensors")
        assert Product.of(trial).fetch("model.safetensors") == stored
