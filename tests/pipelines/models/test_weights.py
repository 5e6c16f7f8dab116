"""What a model's folder stores, and what it only links to or draws."""

import json
import shutil
from itertools import pairwise, product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from plait.cli import main
from plait.errors import InputError
from plait.pipelines.models import weights
from plait.pipelines.models.folder import open_model, weights_of
from plait.pipelines.models.weights import open_weights, write_blocks, write_index, write_weights
from plait.pipelines.store import store_at
from plait.pipelines.training import fit
from tests.launching import TINY, run_inline, series
from tests.pipelines.checkpoints.test_checkpoints import stop_at
from tests.pipelines.models.twins import PROBE, output, save_twin, their_logits
from tests.weights import arrays_in

LORA = ["experiment=lora", "model.source=base", "data.path=text.txt", "data.validation_fraction=.1"]
LORA += ["train.steps=4", "train.context=8", "train.eval_every=2", "checkpoint.every=1"]


def save_base(folder):
    save_twin(folder / "base", "llama3").to(torch.bfloat16).save_pretrained(folder / "base")


def folder_of(trial, step):
    return Path(trial.result.steps[step].path)


@given(st.data(), st.sampled_from([np.float32, ml_dtypes.bfloat16, np.int64]))
def test_any_slice_is_read_from_any_division_among_workers(tmp_path_factory, data, dtype):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    whole = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    cuts = [sorted({0, n, *data.draw(st.sets(st.integers(0, n), max_size=1))}) for n in shape]
    folder, places = tmp_path_factory.mktemp("weights"), []
    for rank, box in enumerate(product(*map(pairwise, cuts))):
        block = [(tuple(start for start, _ in box), whole[tuple(slice(*run) for run in box)])]
        places += write_blocks(folder, "model", {"w": block}, rank)["w"]
    write_index(folder, "model", {"w": places})
    index = tuple(slice(*sorted(data.draw(st.tuples(*[st.integers(0, n)] * 2)))) for n in shape)
    assert_array_equal(open_weights(folder)["w"][index], whole[index], strict=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda pieces: pieces.pop(0), "lacks a part of w"),
        (lambda pieces: pieces[0].__setitem__(0, "../model.safetensors"), "is damaged"),
        (lambda pieces: pieces[0].__setitem__(1, "other"), "is damaged"),
        (lambda pieces: pieces[0].__setitem__(0, "model-00007-00000.safetensors"), "is missing"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, change, words):
    blocks = {"w": [((0,), np.zeros(2)), ((2,), np.ones(2))]}
    pieces = [list(piece) for piece in write_blocks(tmp_path, "model", blocks, 0)["w"]]
    change(pieces)
    write_index(tmp_path, "model", {"w": pieces})
    with pytest.raises(InputError, match=words):
        open_weights(tmp_path)


def test_a_file_that_is_mostly_of_other_use_is_not_linked(tmp_path):
    write_weights(tmp_path, {"large": np.zeros(9), "small": np.ones(2)})
    stored = open_weights(tmp_path, shared=True)
    for name, linked in (("large", True), ("small", False)):
        (folder := tmp_path / name).mkdir()
        write_weights(folder, {name: stored[name]})
        assert bool(list(folder.glob("base-*"))) == linked
        assert_array_equal(arrays_in(folder)[name], stored[name])


def test_a_fresh_model_is_its_seed_and_a_trained_one_never_is(folder):
    freeze = "+steps.freeze={op:model.freeze,in:{model:model},config:{pattern:embed}}"
    trial = run_inline(*TINY, freeze, "steps.train.in.model=freeze")
    fresh, trained = (folder_of(trial, step) for step in ("model", "train"))
    assert not list(fresh.glob("*.safetensors"))
    assert not json.loads((trained / "model.index.json").read_text())["drawn"]
    assert_array_equal(arrays_in(trained)["embed.weight"], arrays_in(fresh)["embed.weight"])


def test_a_lora_stores_what_differs_and_its_folder_stands_alone(folder, monkeypatch, capsys):
    save_base(folder)
    stop_at(3, monkeypatch, *LORA)
    trial = run_inline(*LORA)
    assert "going on from update 2" in trial.records["train"].notes
    (base,), trained = folder_of(trial, "model").glob("*.safetensors"), folder_of(trial, "train")
    reseeded = run_inline(*LORA, "seed=2", "train.steps=1", "steps.before=null")
    links = [*trained.rglob("base-*"), *folder_of(reseeded, "lora").glob("base-*")]
    assert len(links) == 5 and all(link.samefile(base) for link in links)
    stored = weights_of(open_model(trained))
    for name, weight in stored.items():
        (piece,) = weight.pieces
        assert piece.file.path.samefile(base) == ("lora" not in name)
        assert weight.dtype.name == ("float32" if "lora" in name else "bfloat16")

    monkeypatch.setenv("PLAIT_HOME", str(folder / "other"))
    assert run_inline(*LORA).records["train"].digest == trial.records["train"].digest

    monkeypatch.setenv("PLAIT_HOME", str(folder / ".plait"))
    expected, copy = output(open_model(trained)), shutil.copytree(trained, folder / "copy")
    main(["cache", "prune"])
    assert store_at().describe(trial.records["model"].key)
    assert not store_at().describe(trial.records["lora"].key)
    main(["cache", "prune", "--models"])
    assert not base.exists()
    assert_array_equal(output(open_model(copy)), expected)


def test_bf16_training_holds_frozen_weights_as_stored_and_moves_as_if_widened(folder, monkeypatch):
    def spy(*arguments, opened=fit.open_learner, **options):
        learners.append(opened(*arguments, **options))
        return learners[-1]

    learners = []
    monkeypatch.setattr(fit, "open_learner", spy)
    save_base(folder)
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    shutil.copytree(folder / "base", folder / "wide")
    twin.float().save_pretrained(folder / "wide")
    mixed = [*LORA, "train.precision=bf16", "steps.before=null"]
    narrow, wide = run_inline(*mixed), run_inline(*mixed, "model.source=wide")
    for name in ("train/loss", "validation/loss"):
        assert series(narrow, name) == series(wide, name)
    assert narrow.records["bench"].metrics == wide.records["bench"].metrics
    held = [learner.arrays["layers.0.mlp.up.weight"].dtype for learner in learners]
    assert held == [torch.bfloat16, torch.float32]


def test_a_large_model_is_imported_trained_and_exported_in_shards(folder, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 4096)
    save_base(folder)
    trial = run_inline(*LORA, "optimizer.lr=0.05")
    trained = folder_of(trial, "train")
    assert len(list(trained.glob("base-*"))) > 2 and len(list(trained.glob("optimizer-*"))) > 1
    assert main(["export", str(trained), "--out", "out"]) == 0
    assert len(list(folder.glob("out/model-*-of-*.safetensors"))) > 2
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder / "out")
    assert_allclose(their_logits(theirs), output(open_model(trained)), **PROBE)
