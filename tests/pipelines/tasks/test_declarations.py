"""Each part of a task's declaration, through tasks that need it."""

import json

import numpy as np
import pytest
import torch

import plait
from plait.errors import InputError
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.conversations import Conversation
from plait.pipelines.data.task import find_task
from plait.pipelines.inference.prediction import Predictor, Usage
from plait.pipelines.models.feed import Feed
from plait.pipelines.models.heads import head_nodes
from plait.pipelines.models.templates import template
from tests.pipelines.models.twins import backend_named, byte_tokenizer, save_twin
from tests.pipelines.steps import jsonl, rows
from tests.templates import model_of
from tests.weights import read_weights

TEXT = plait.Task.TEXT


def prepared(steps, name, records, family="gpt2"):
    twin = save_twin(steps.folder / "twin", family)
    data = steps.read("rows.jsonl", jsonl(*records), task=name)
    model = steps.run("model.build", {"source": str(steps.folder / "twin")}, data=data)
    return twin, model, steps.encode(data, model)


def outputs(model, data):
    examples, backend = open_split(data, "train", context=24), backend_named("cpu")
    batch = Feed(model.type, data.type, examples, backend.bucket)(
        examples.batch(range(len(examples)))
    )
    return backend.run(model.type.graph(), read_weights(model) | batch)


def test_a_task_has_its_own_classes_and_a_target_for_each_token(steps):
    @plait.task("my.tag")
    class Tag(plait.Task):
        answers = {"marks": TEXT}
        columns = {"tokens": plait.PerToken(), "tags": plait.PerToken(pad=-100)}
        predicts = {"tags": list[int]}
        head = """
        inputs: {tags: {dtype: int64, shape: [batch, time]}}
        graph:
          head: {op: projection.linear, in: hidden, config: {out_features: $classes}}
          objective: {op: objective.language_model, in: [head, tags]}
        outputs: {tags: objective.predictions, logits: head, loss: objective.loss}
        """

        def classes(self, rows):
            return sorted({mark for row in rows for mark in row["marks"]})

        def encode(self, rows, encoder):
            encoded = encoder.inputs([row["text"] for row in rows])
            for row, columns in zip(rows, encoded, strict=True):
                marks = row.get("marks", encoder.labels[0] * len(row["text"]))
                columns["tags"] = np.array([encoder.labels.index(mark) for mark in marks])
            return encoded

    twin, model, data = prepared(
        steps, "my.tag", [{"text": "ab1", "marks": "LLD"}, {"text": "2", "marks": "D"}]
    )
    assert model.type.labels == ("D", "L") and data.type.scored_tokens == {"train": 4}
    assert outputs(model, data)["loss.count"].tolist() == [3, 1]

    weights = read_weights(model)
    hidden = (
        twin.base_model(torch.tensor([byte_tokenizer().encode("xy 12").ids]))[0][0].detach().numpy()
    )
    expected = (hidden @ weights["head.weight"].T + weights["head.bias"]).argmax(1).tolist()
    assert Predictor(model.path, backend_named("cpu"), Usage())({"text": ["xy 12"]}) == {
        "tags": [expected]
    }


def test_a_task_passes_two_sequences_through_the_language_model(steps):
    @plait.task("my.prefer")
    class Prefer(plait.Task):
        given, answers = {"prompt": TEXT}, {"chosen": TEXT, "rejected": TEXT}
        columns = {
            "tokens": plait.PerToken(shape=(2,)),
            "targets": plait.PerToken(-100, shape=(2,)),
        }
        head = """
        inputs:
          tokens: {dtype: int64, shape: [batch, time, 2]}
          targets: {dtype: int64, shape: [batch, time, 2]}
        feeds: {tokens: all_tokens}
        definitions:
          side_by_side:
            graph:
              turned: {op: shape.transpose, in: x}
              rows: {op: shape.flatten, in: turned, config: {start_dim: 0, end_dim: 1}}
        graph:
          all_tokens: {op: side_by_side, in: tokens}
          all_targets: {op: side_by_side, in: targets}
          objective: {op: objective.language_model, in: [logits, all_targets]}
        outputs: {loss: objective.loss}
        """

        def encode(self, rows, encoder):
            for row in rows:
                pair = encoder.targets(
                    [Conversation.exchange(row["prompt"], row[role]) for role in self.answers]
                )
                longest = max(len(each["tokens"]) for each in pair)
                yield {
                    name: np.stack([np.pad(each[name], (0, longest - len(each[name])), constant_values=how.pad or 0) for each in pair], 1)
                    for name, how in self.columns.items()
                }  # fmt: skip

    records = [
        {"prompt": "2+2=", "chosen": "4", "rejected": "five"},
        {"prompt": "a", "chosen": "bc", "rejected": "z"},
    ]
    twin, model, data = prepared(steps, "my.prefer", records, "llama3")
    assert "newly drawn" not in steps.notes

    def surprise(prompt, reply):
        ids = torch.tensor(byte_tokenizer().encode(f"{prompt}{reply}<|endoftext|>").ids)
        logits = twin(ids[None]).logits[0, len(prompt) - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum").item()

    expected = [
        surprise(row["prompt"], row[role]) for row in records for role in ("chosen", "rejected")
    ]
    assert outputs(model, data)["loss.sum"] == pytest.approx(expected, rel=1e-4)


def test_rows_are_held_out_by_what_the_task_is_given(steps):
    @plait.task("my.similar")
    class Similar(plait.Task):
        given, answers = {"first": TEXT, "second": TEXT}, {"score": plait.Task.NUMBER}

    records = [{"first": f"a{n // 2}", "second": "b", "score": n % 2} for n in range(200)]
    data = steps.read("rows.jsonl", jsonl(*records), task="my.similar", validation_fraction=0.3)
    train, held_out = rows(data), rows(data, "validation")
    assert not {row["first"] for row in train} & {row["first"] for row in held_out}
    assert {row["score"] for row in held_out} == {row["score"] for row in train} == {0, 1}


def test_a_head_needs_no_node_of_a_certain_name(steps):
    spec = json.loads(json.dumps(template("gpt")))
    spec["graph"]["final"] = spec["graph"].pop("norm")
    spec["graph"]["head"]["in"], spec["body_outputs"] = "final", {"hidden": "final"}
    data = steps.read("rows.csv", "text,label\na,x\nb,y\n", text="text", label="label")
    model = steps.run("model.build", spec, data=data, tokenizer=steps.train(data, "char")).type
    assert (model.task, model.spec.graph["pooled"].inputs[0]) == ("classify", "final")
    assert model.graph().outputs["logits"].shape[1:] == (2,)


def test_a_penalty_on_the_body_outlasts_its_head():
    model = model_of("mixtral").with_head(find_task("classify"))
    for again in (model, model.with_head(find_task("classify"))):
        assert again.spec.graph[again.spec.outputs["loss"]].op == "objective.penalty"
        assert "head" in head_nodes(again.spec)


@pytest.mark.parametrize(
    "case, head, message",
    [
        ("hawkes", "graph: {}", "declares nothing that the head"),
        ("gpt", "graph: [", "is not YAML with a `graph`"),
        ("gpt", "{graph: {norm: {op: math.neg, in: hidden}}, outputs: {loss: norm}}", "the body has a node 'norm' too"),
    ],
)  # fmt: skip
def test_a_head_that_cannot_attach_is_refused(case, head, message):
    plait.task("my.broken")(type("Broken", (plait.Task,), {"head": head}))
    with pytest.raises(InputError, match=message):
        model_of(case).with_head(find_task("my.broken"))


def test_a_built_in_task_cannot_be_replaced():
    with pytest.raises(InputError, match=r"already declared in plait\.pipelines\.tasks"):
        plait.task("classify")(type("Mine", (plait.Task,), {}))
