"""A short loss curve of every packaged experiment that runs offline.

`python -m tests.release.curves` stores them anew, but only those whose steps have a new `version`.
"""

import json
import math
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.launching import run_inline, series

STORED = Path(__file__).with_name("curves.json")
# Processors round sums differently, and a few updates carry that further.
TOLERANCE = 2e-4

_SHORT = ["train.steps=8", "train.batch_size=8", "train.schedule.warmup=2", "train.log_every=1", "train.eval_every=0"]  # fmt: skip
_TEXT = ["data.path=words.txt", "train.context=32", "bench.context=32"]
_SAMPLED = [*_TEXT, "generate.max_tokens=2"]
EXPERIMENTS = {
    "audio": [*_SHORT, "data.limit=120"],
    "char_lm": [*_SHORT, *_TEXT],
    "classify_images": [*_SHORT, "data.path=builtin:digits", "data.limit=200", "model=resnet", "model.image_size=8", "model.width=4"],
    "diffusion": [*_SHORT, "data.limit=200", "sampler.rows=1", "sampler.spec.steps=2"],
    "digits": [*_SHORT, "data.limit=200"],
    "digits_hebbian": [*_SHORT, "data.limit=200"],
    "digits_lbfgs": ["train.steps=2", "optimizer.max_iter=2"],
    "digits_vit": [*_SHORT, "data.limit=200"],
    "hawkes": [*_SHORT, "data.rows=40", "data.spec.horizon=10", "data.spec.max_events=200"],
    "llama": [*_SHORT, *_SAMPLED],
    "mixtral": [*_SHORT, *_SAMPLED],
    "pretrain": [*_SHORT, *_TEXT, "data.path=words.csv", "data.validation_fraction=0.1", "tokenizer.vocab_size=300", "model.layers=1", "model.width=32"],
    "quickstart": [*_SHORT, *_SAMPLED],
}  # fmt: skip
# Python's help topics, which the text experiments read by default, differ between its releases.
_WORDS = "".join(f"{n} squared is {n * n}, and its root is {n**0.5:.2f}.\n" for n in range(300))


def measure(experiment):
    """Run it in the current folder."""
    Path("words.txt").write_text(_WORDS)
    Path("words.csv").write_text("text\n" + _WORDS.replace(",", ""))
    trial = run_inline(f"experiment={experiment}", *EXPERIMENTS[experiment])
    steps = (planned.step for planned in trial.plan.steps.values())
    losses = [*series(trial, "train/loss").values(), trial.result.metrics["validation/loss"]]
    return {
        "versions": {step.op: getattr(step, "version", 1) for step in steps},
        "losses": [float(f"{loss:.7g}") for loss in losses],
    }


def store():
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    for experiment in EXPERIMENTS:
        before, now = stored.get(experiment), measure(experiment)
        pairs = zip(before["losses"], now["losses"], strict=True) if before else ()
        if before and all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in pairs):
            before["versions"] = now["versions"]
        elif before and before["versions"] == now["versions"]:
            print(f"{experiment}: its curve has changed, and no step's version has; not stored")
        else:
            print(f"{experiment}: stored")
            stored[experiment] = now
    lines = (f" {json.dumps(name)}: {json.dumps(curve)}" for name, curve in stored.items())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["PLAIT_HOME"] = scratch
        store()
