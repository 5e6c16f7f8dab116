"""A classifier's classes, beside data that has other ones or writes them otherwise."""

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InputError
from plait.pipelines.models.labels import extended
from plait.pipelines.models.templates import template
from tests.pipelines.models.twins import byte_tokenizer, output, save_twin, stirred, their_logits
from tests.weights import read_weights

WORDS = ["one", "three", "eleven", "no", "maybe so", "x", "the end", "again"]
SMALL = {**template("gpt"), "layers": 1, "heads": 2, "width": 16}


def labelled(steps, labels, **config):
    rows = "".join(f"{word},{labels[i % len(labels)]}\n" for i, word in enumerate(WORDS))
    columns = {"text": "text", "label": "label", "validation_fraction": 1}
    return steps.read("rows.csv", "text,label\n" + rows, **columns, **config)


def own_classifier(steps, labels):
    tokenizer = steps.train(steps.read("a.txt", "abc"), "byte")
    data = labelled(steps, labels)
    return stirred(steps.run("model.build", SMALL, tokenizer=tokenizer, data=data))


def published(steps, labels):
    named = {"id2label": dict(enumerate(labels)), "label2id": None}
    auto = transformers.AutoModelForSequenceClassification
    twin = save_twin(steps.folder / "twin", "gpt2", auto, **named)
    return twin, steps.run("model.build", {"source": str(steps.folder / "twin")})


def imported(steps, model, labels, **config):
    data = labelled(steps, labels)
    return steps.run("model.build", {"source": str(model.path), **config}, data=data)


def loss(steps, model, data):
    steps.run("bench.evaluate", {}, model=model, data=steps.encode(data, model))
    return steps.metrics["validation/loss"]


def their_loss(twin, targets):
    logits = [their_logits(twin, [byte_tokenizer().encode(word).ids])[0] for word in WORDS]
    chosen = [targets[i % len(targets)] for i in range(len(WORDS))]
    return np.mean(
        [np.logaddexp.reduce(row) - row[t] for row, t in zip(logits, chosen, strict=True)]
    )


def test_numbers_are_not_matched_to_names_that_plait_sorted(steps):
    with pytest.raises(InputError, match="nothing says which number is which name"):
        loss(steps, own_classifier(steps, ["spam", "ham"]), labelled(steps, [0, 1]))


def test_nor_to_those_of_a_head_that_was_put_on_an_imported_model(steps):
    retargeted = imported(steps, published(steps, ["no", "yes"])[1], ["spam", "ham"])
    with pytest.raises(InputError, match="nothing says which number is which name"):
        loss(steps, retargeted, labelled(steps, [0, 1]))


@pytest.mark.parametrize(
    ("names", "written", "targets", "config"),
    [
        (["POSITIVE", "NEGATIVE"], [0, 1], [0, 1], {}),
        (["POSITIVE", "NEGATIVE"], [1], [1], {}),
        (["POSITIVE", "NEGATIVE"], ["negative", "POSITIVE"], [1, 0], {}),
        (["LABEL_0", "LABEL_1", "LABEL_2"], [2, 0], [2, 0], {}),
        (["low", "middle", "high"], [0, 2], [0, 2], {"classes": [0, 1, 2]}),
        (["1.0", "0.0"], [0, 1], [1, 0], {}),
    ],
)
def test_a_published_numbering_scores_as_transformers_does(steps, names, written, targets, config):
    twin, model = published(steps, names)
    found = loss(steps, model, labelled(steps, written, **config))
    assert found == pytest.approx(their_loss(twin, targets), rel=1e-5)


def test_only_some_of_the_numbers_may_be_another_numbering(steps):
    _, model = published(steps, ["negative", "neutral", "positive"])
    with pytest.raises(InputError, match="may be numbered in another way"):
        loss(steps, model, labelled(steps, [0, 1]))


@pytest.mark.parametrize("kind", ["own", "published"])
@pytest.mark.parametrize(
    ("labels", "gained"),
    [(["cat", "hen"], ()), (["HEN", "Dog", "cat"], ()), (["ant", "cat", "dog", "hen"], ("ant",)),
     (["dog", "ant"], ("ant",))],
)  # fmt: skip
def test_a_head_keeps_its_trained_classes(steps, kind, labels, gained):
    names = ["hen", "cat", "dog"]
    before = own_classifier(steps, names) if kind == "own" else published(steps, names)[1]
    after = imported(steps, before, labels)
    assert after.type.labels == (*before.type.labels, *gained)
    assert output(after).shape[1] == 3 + len(gained)
    np.testing.assert_allclose(output(after)[:, :3], output(before), atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "config"), [(["up", "down"], {}), (["cat", "dog"], {"new_head": True})]
)
def test_another_task_gets_a_new_head_on_the_trained_body(steps, labels, config):
    before = own_classifier(steps, ["cat", "dog"])
    after = imported(steps, before, labels, **config)
    assert after.type.labels == tuple(sorted(labels))
    old, new = read_weights(before), read_weights(after)
    changed = {name for name in new if not np.array_equal(new[name], old[name])}
    assert {name.split(".")[0] for name in changed} == {"head"}


def test_a_head_is_not_loaded_under_other_names(steps):
    source, model = own_classifier(steps, ["cat", "dog"]), own_classifier(steps, ["dog", "hen"])
    with pytest.raises(InputError, match=r"is for the classes \['cat', 'dog'\]"):
        steps.run("model.load", {"source": str(source.path)}, model=model)
    body = {"source": str(source.path), "rename": {"head": "unused"}, "strict": False}
    assert steps.run("model.load", body, model=model).type.labels == ("dog", "hen")


NAMES = st.lists(st.text("abc", min_size=1, max_size=2), min_size=1, unique=True)


@settings(derandomize=True, max_examples=100)
@given(NAMES, NAMES)
def test_no_class_is_lost_moved_or_doubled(classes, labels):
    found = extended(classes, [label.upper() for label in labels])
    if set(classes).isdisjoint(labels):
        assert found is None
    else:
        assert list(found[: len(classes)]) == classes
        assert sorted(name.lower() for name in found) == sorted({*classes, *labels})
