"""A language model's page of its worst-predicted passages."""

import html
import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from plait.pipelines.evaluation.passages import WorstPassage
from tests.launching import TEXT, TINY, run_inline
from tests.pipelines.evaluation.test_benchmark import attachment
from tests.pipelines.training.test_against_pytorch import first_weights, gpt

UNTRAINED = [o for o in TINY if not o.startswith("train.")]
UNTRAINED += ["steps.train=null", "steps.bench.in.model=model", "model.std=0.5"]
AWKWARD = "<script>x</script> &amp; {{ 7 }} é€"


def passages(trial):
    """Each one's leading cells, and its pieces with their losses."""
    page = attachment(trial, "worst.html").read_text("utf-8")
    assert "<script" not in page
    table = page.partition('<table class="passages">')[2].partition("</table>")[0]
    found = []
    for row in table.split("<tr>")[2:]:
        spans = re.findall(r'<span[^>]*?(?:title="([^"]*)"[^>]*)?>([^<]*)</span>', row)
        pieces = [(html.unescape(text), float(loss) if loss else None) for loss, text in spans]
        found.append((re.findall(r"<td[^>]*>([^<]+)</td>", row), pieces))
    return found


@pytest.mark.parametrize(
    "more",
    [
        pytest.param([], id="plain"),
        pytest.param(["model.vocab=4096"], id="fused head", marks=pytest.mark.long),
        pytest.param(["model.vocab=4096", "backend=xla"], id="xla", marks=pytest.mark.long),
    ],
)
def test_a_texts_worst_passages_have_pytorchs_losses(folder, more):
    (folder / "text.txt").write_text(text := AWKWARD + TEXT + AWKWARD * 3, "utf-8")
    trial = run_inline(*UNTRAINED, "model.layers=2", "model.context=40", *more)
    held_out = text[int(0.9 * len(text)) :]
    ids, w = torch.tensor([sorted(set(text)).index(c) for c in held_out]), first_weights(trial)
    expected = []
    for number, (tokens, targets) in enumerate(
        zip(ids[:-1].split(40), ids[1:].split(40), strict=True)
    ):
        losses = F.cross_entropy(gpt(w, tokens[None])[0], targets, reduction="none").tolist()
        start = max(range(max(len(losses) - 31, 1)), key=lambda at: sum(losses[at : at + 32]))
        own = losses[start : start + 32]
        expected.append(
            (np.mean(own), number, held_out[40 * number + start + 1 :][: len(own)], own)
        )

    for (cells, pieces), (mean, number, words, losses) in zip(
        passages(trial), sorted(expected, reverse=True), strict=True
    ):
        scored = [(piece, loss) for piece, loss in pieces if loss is not None]
        assert list(map(float, cells)) == pytest.approx([number, mean], rel=1e-3)
        assert "".join(piece for piece, _ in scored) == words
        assert [loss for _, loss in scored] == pytest.approx(losses, rel=1e-3)
        assert "".join(piece for piece, _ in pieces) in held_out
    assert not any("passages" in name for name in trial.result.metrics)


def test_only_a_reply_is_scored_and_its_characters_stay_whole(folder):
    rows = (json.dumps({"q": f"question {n}?", "a": AWKWARD[-9:]}) for n in range(20))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    data = ["data.path=rows.jsonl", "data.prompt=q", "data.response=a", "tokenizer=byte"]
    trial = run_inline(*UNTRAINED, *data, "model.context=64")
    found = passages(trial)
    assert found
    for _, pieces in found:
        assert "question" in "".join(piece for piece, loss in pieces if loss is None)
        assert AWKWARD[-9:] in "".join(piece for piece, loss in pieces if loss is not None)
    assert 'class="mistakes"' in attachment(trial, "worst.html").read_text("utf-8")


def test_what_is_not_scored_is_no_part_of_a_passages_loss():
    losses, targets = np.array([[9.0, 1, 2]]), np.array([[-100, 4, 5]])
    np.testing.assert_equal(
        WorstPassage().values(losses, targets)[0, :5], [0, np.nan, 1, 2, np.nan]
    )
