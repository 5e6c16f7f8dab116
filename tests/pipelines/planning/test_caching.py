"""Nothing is computed twice, and nothing stale is served."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import plait
from plait.errors import InputError
from plait.pipelines.planning import versions
from tests.launching import TINY, TOPICS, run_inline, states, write_topics

ALL = {"data", "tokenizer", "tokens", "model", "train", "bench"}


def ran(*overrides):
    return {name for name, state in states(run_inline(*TINY, *overrides)).items() if state == "ran"}


def test_each_change_reruns_just_what_it_bears_on(folder):
    assert ran() == ALL
    for harmless in (
        "train.log_every=3",
        "checkpoint.every=2",
        "train.micro_batch_size=2",
        "+steps.train.resources.cpus=1",
        "name=renamed",
    ):
        assert ran(harmless) == set(), harmless
    assert ran("bench.stride=4") == {"bench"}
    assert ran("train.precision=fp64") == {"train", "bench"}
    assert ran("seed=1") == {"model", "train", "bench"}
    assert ran("cache=false") == ALL
    assert ran("model.dropout=0.1") == {"model", "train", "bench"}
    assert ran("model.dropout=0.1", "train.micro_batch_size=2") == {"train", "bench"}


def test_a_file_counts_by_its_bytes(folder):
    ran()
    text = folder / "text.txt"
    before = text.stat()
    os.utime(text, (1, 1))
    assert ran() == set()
    text.write_text(text.read_text().replace("fox", "fix"))
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    # The characters are the same, so the tokenizer comes out the same and the model is not rebuilt.
    assert ran() == ALL - {"model"}


def test_plan_says_what_is_cached_and_which_field_changed(folder):
    ran()
    steps = plait.plan([*TINY, "train.clip=0.5"])["steps"]
    assert [name for name, step in steps.items() if not step["cached"]] == ["train", "bench"]
    assert steps["train"]["reason"] == "clip: 1.0 -> 0.5"


def test_a_cut_artifact_is_made_again_and_an_altered_one_is_never_used(folder):
    file = Path(run_inline(*TINY).result.steps["train"].path, "model.safetensors")
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    assert ran() == {"train"}
    file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        ran("bench.stride=4")
    assert ran("bench.stride=4") == {"train", "bench"}


def test_a_miss_is_explained_against_the_nearest_run(folder):
    ran()
    ran("optimizer.lr=3e-3", "train.clip=0.5", "name=other")
    assert (
        run_inline(*TINY, "train.eval_every=2").result.steps["train"].reason == "eval_every: 5 -> 2"
    )


def test_plaits_own_source_and_a_patch_release_rerun_nothing(folder, monkeypatch):
    ran()
    copy = copy_of_plait(folder)
    for file in copy.rglob("*.py"):
        file.write_text(file.read_text() + "\n# A comment.\n")
    (copy / "pipelines/reports/unused.py").write_text("ANSWER = 42\n")
    assert uncached_under(copy) == []

    installed = versions.version_of
    monkeypatch.setattr(
        versions, "version_of", lambda name: f"{versions_major_minor(installed(name))}.99+other"
    )
    assert ran() == set()
    monkeypatch.setattr(
        versions, "version_of", lambda name: "99.0" if name == "torch" else installed(name)
    )
    assert ran() == {"train", "bench"}


def versions_major_minor(version):
    return ".".join(version.split(".")[:2])


@pytest.mark.parametrize(
    "file, old, new, overrides, first",
    [
        ("pipelines/tasks/classify.py", "mode: last", "mode: mean", TOPICS, "model"),
        ("ops/catalogue/activation.py", "def gelu(", "def gelu(x: Value, *, approximate: object = None) -> Value:\n    return x\n\n\ndef _gelu(", TINY, "model"),
        ("ops/update.py", "1e-6", "1e-5", TINY, "train"),
        ("pipelines/evaluation/bench.py", "    def check(", "    version = 99\n\n    def check(", TINY, "bench"),
    ],
    ids=["template", "op", "optimizer", "version"],
)  # fmt: skip
def test_a_packaged_change_reruns_what_it_bears_on(folder, file, old, new, overrides, first):
    write_topics(folder)
    run_inline(*overrides)
    changed = copy_of_plait(folder) / file
    source = re.sub(r"\n    version = \d+", "", changed.read_text())
    assert old in source
    changed.write_text(source.replace(old, new, 1))
    assert uncached_under(folder / "copy/plait", overrides)[0] == first


def copy_of_plait(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(plait.__file__).parent, folder / "copy/plait", ignore=ignored)


def uncached_under(copy, overrides=TINY):
    command = [sys.executable, "-m", "plait", "plan", "--json", *overrides]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(copy.parent)})
    return [name for name, step in json.loads(printed)["steps"].items() if not step["cached"]]


def test_a_type_is_keyed_alike_when_fresh_and_when_read_from_the_store(folder):
    """Its nodes without inputs have a default that JSON changes, and its bound has no JSON form."""
    small = ["experiment=hawkes", "data.rows=20", "data.spec.horizon=3", "train.steps=1"]
    small += ["+model.graph.bounded={op:math.clamp,in:surprise,config:{min:-inf,max:1e9}}"]
    small += ["model.outputs.loss.sum=bounded", "train.batch_size=4"]
    run_inline(*small)
    again = run_inline(*small)
    assert set(states(again).values()) == {"cached"}
    assert again.records["train"].type.spec.graph["bounded"].config["min"] == float("-inf")
