"""Embeddings: their two losses, and the folders of sentence-transformers."""

import json

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import transformers
from numpy.testing import assert_allclose

from plait.errors import InputError
from plait.pipelines.inference.prediction import Predictor, Usage
from tests.launching import run_inline, series
from tests.pipelines.huggingface.test_export import export
from tests.pipelines.models.twins import PROBE, backend_named, save_twin, with_word_pieces
from tests.pipelines.tasks.recipes import PLAIN, exported, their_losses
from tests.pipelines.tasks.test_text_tasks import MINILM, write_rows

MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
POOLERS = {
    "mean": lambda hidden: hidden.mean(0),
    "cls": lambda hidden: hidden[0],
    "max": lambda hidden: hidden.amax(0),
    "lasttoken": lambda hidden: hidden[-1],
}


def save_embedder(folder, pooling, modules=MODULES, **settings):
    twin = save_twin(folder, "bert", transformers.AutoModel, pad_token_id=0)
    listed = [{"type": f"sentence_transformers.models.{n}", "path": path} for n, path in modules]
    files = {"modules": listed, "1_Pooling/config": pooling, "sentence_bert_config": settings}
    (folder / "1_Pooling").mkdir()
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return twin, with_word_pieces(folder)


def vectors(model, tokenizer, texts, mode="mean", **options):
    """One text at a time, so that no mask is needed."""
    hidden = (model(**tokenizer(text, return_tensors="pt", **options))[0][0] for text in texts)
    return torch.stack([POOLERS[mode](each) for each in hidden])


def unit_vectors(model, tokenizer, rows):
    columns = zip(*(row["text"] for row in rows), strict=True)
    return [F.normalize(vectors(model, tokenizer, texts)) for texts in columns]


def in_batch(model, tokenizer, rows):
    first, *others = unit_vectors(model, tokenizer, rows)
    return F.cross_entropy(20 * first @ torch.cat(others).T, torch.arange(len(rows)))


def cosent(model, tokenizer, rows):
    scores = zip(20 * torch.linalg.vecdot(*unit_vectors(model, tokenizer, rows)), rows, strict=True)
    scores = [(score, row["target"]) for score, row in scores]
    terms = [low - high for high, a in scores for low, b in scores if a > b]
    return torch.stack([torch.tensor(0.0), *terms]).logsumexp(0)


@pytest.mark.parametrize(
    ("overrides", "loss"),
    [(["data.text=[a,b,text]"], in_batch), (["data.text=[a,b]", "data.target=target"], cosent)],
)
def test_training_follows_the_published_losses(folder, overrides, loss):
    _, tokenizer = save_embedder(folder / "twin", {"pooling_mode": "mean"})
    write_rows(folder / "a.jsonl", 30, 0)
    write_rows(folder / "b.jsonl", 12, 1)
    data = ["data.path=a.jsonl", "data.validation=b.jsonl", "train.steps=3", "train.batch_size=5"]
    trial = run_inline("experiment=embed", "model.source=twin", *overrides, *data, *PLAIN)
    expected = their_losses(trial, transformers.AutoModel, "twin", loss)
    assert series(trial, "train/loss") == pytest.approx(expected, rel=1e-4)
    if loss is in_batch:
        return
    rows = [json.loads(line) for line in (folder / "b.jsonl").read_text().splitlines()]
    rows = [{"text": [row["a"], row["b"]], "target": row["target"]} for row in rows]
    with torch.no_grad():
        twin = exported(trial, "train", transformers.AutoModel)
        cosines = torch.linalg.vecdot(*unit_vectors(twin, tokenizer, rows))
    pearson = scipy.stats.pearsonr(cosines, [row["target"] for row in rows]).statistic
    assert trial.result.metrics["validation/pearson"] == pytest.approx(pearson, abs=1e-4)


@pytest.mark.parametrize(
    ("pooling", "mode", "modules"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean", 3),
        ({"pooling_mode_cls_token": True}, "cls", 2),
        ({"pooling_mode_max_tokens": True}, "max", 2),
        ({"pooling_mode": "lasttoken"}, "lasttoken", 3),
    ],
)
def test_a_folder_is_pooled_and_cut_as_it_says_also_once_exported(steps, pooling, mode, modules):
    folder, texts = steps.folder / "twin", ["ab", "cd efgh ijkl"]
    twin, tokenizer = save_embedder(folder, pooling, MODULES[:modules], max_seq_length=7)
    with torch.no_grad():
        expected = vectors(twin, tokenizer, texts, mode, truncation=True, max_length=7)
    expected = F.normalize(expected) if modules == 3 else expected
    model = steps.run("model.build", {"source": str(folder)})
    model = steps.run("model.build", {"source": str(export(model, steps.folder / "out"))})
    predictor = Predictor(model.path, backend_named("cpu"), Usage(framing=model.type.framing))
    assert_allclose(np.array(predictor({"text": texts})["embedding"]), expected, **PROBE)


@pytest.mark.parametrize(
    ("pooling", "changes", "named"),
    [
        ({}, {"modules": [*MODULES[:2], ("Dense", "2_Dense")]}, "Dense"),
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, {}, "pooling_mode"),
        ({"pooling_mode_weightedmean_tokens": True}, {}, "weightedmean"),
        ({}, {"default_prompt_name": "query"}, "default_prompt_name"),
        ({}, {"modules": MODULES[:2], "similarity_fn_name": "dot"}, "similarity_fn_name"),
    ],
)
def test_what_would_change_the_embeddings_is_refused_by_name(steps, pooling, changes, named):
    save_embedder(steps.folder / "twin", pooling, **changes)
    source, rows = {"source": str(steps.folder / "twin")}, "a,b\nx,y\nz,w\n"
    with pytest.raises(InputError, match=named):
        steps.run(
            "model.build", source, data=steps.read("a.csv", rows, task="embed", text=["a", "b"])
        )
    labelled = steps.read("a.csv", rows, text="a", label="b")
    assert steps.run("model.build", source, data=labelled).type.task == "classify"


def test_an_embedder_can_be_given_another_head(steps):
    save_embedder(steps.folder / "twin", {})
    embedder = steps.run("model.build", {"source": str(steps.folder / "twin")})
    data = steps.read("a.csv", "a,b\nx,y\nz,w\n", text="a", label="b")
    again, direct = (
        steps.run("model.build", {"source": str(source)}, data=data).type
        for source in (embedder.path, steps.folder / "twin")
    )
    assert again.code() == direct.code()


@pytest.mark.long
def test_minilm_has_the_spearman_that_sentence_transformers_gives(folder, real_data, on_hub):
    data = [f"data.path={real_data}/stsb-dev.csv", "data.text=[0,1]", "data.target=2"]
    trial = run_inline(
        "experiment=embed", "pipeline=evaluate", f"model.source={on_hub(MINILM)}", *data
    )
    # From EmbeddingSimilarityEvaluator in sentence-transformers 6.3.0.
    assert trial.result.metrics["validation/spearman"] == pytest.approx(0.867163, abs=1e-5)
    assert trial.result.metrics["validation/pearson"] == pytest.approx(0.869619, abs=1e-5)
