"""Roles that are lists or have several columns, and CoNLL files."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import plait
from plait.errors import InputError
from plait.pipelines.data import task
from plait.pipelines.data.storage import read_rows, rows_file
from tests.pipelines.steps import jsonl

TEXT, TEXTS, INDEX = plait.Task.TEXT, plait.Task.TEXTS, plait.Task.INDEX
SENTENCES = [
    {"words": ["#", "Ann", '"Lee', "left"], "tags": ["O", "B-PER", "I-PER", "O"]},
    {"words": ["Oslo"], "tags": ["B-LOC"]},
]
CONLL = '#\tO\nAnn\tB-PER\n"Lee\tI-PER\nleft\tO\n\nOslo\tB-LOC\n'


def stored(data, split="train"):
    return list(read_rows(rows_file(data.path, split)))


@pytest.mark.parametrize(
    ("name", "contents", "keys"),
    [
        ("a.conll", CONLL, {}),
        ("a.conll", "\ufeff" + CONLL.replace("\n\n", "\n\t\n \n").replace("\n", "\r\n"), {}),
        ("a.conll", "# id = 7\n" + CONLL.replace("\t", "  ").rstrip(), {}),
        ("train.txt", "-DOCSTART- -X- O\n\n" + CONLL.replace("\t", " NN "), {}),
        ("a.conll", CONLL.replace("\n", "\tx\n").replace("\n\tx\n", "\n\n"), {"tags": 1}),
        ("a.tsv", CONLL, {"format": "conll"}),
        ("a.jsonl", jsonl(*SENTENCES), {}),
        ("a.csv", 'words,tags\n"# Ann ""Lee left",O B-PER I-PER O\nOslo,B-LOC\n', {}),
        (
            "a.tsv",
            "w\tt\n['#' 'Ann' '\"Lee' 'left']\t[2 0 1 2]\n['Oslo']\t[3]\n",
            {"words": "w", "tags": "t", "classes": ["B-PER", "I-PER", "O", "B-LOC"]},
        ),
    ],
)
def test_tagged_sentences_are_read_in_each_form(steps, name, contents, keys):
    data = steps.read(name, contents, task="tag", **keys)
    assert stored(data) == SENTENCES
    assert list(data.type.labels) == keys.get("classes", ["B-LOC", "B-PER", "I-PER", "O"])


def test_conll_u_gives_each_word_once_with_its_part_of_speech(steps):
    lines = [("1-2", "du", "_"), ("1", "de", "ADP"), ("2", "le", "DET"), ("2.1", "x", "X")]
    text = "".join("\t".join([n, word, "_", tag, *"______"]) + "\n" for n, word, tag in lines)
    data = steps.read("a.conllu", f"# sent_id = 1\n# text = du\n{text}", task="tag")
    assert stored(data) == [{"words": ["de", "le"], "tags": ["ADP", "DET"]}]


def test_a_hub_data_sets_tags_are_named_by_its_features(steps):
    import datasets

    tags = datasets.List(datasets.ClassLabel(names=["O", "B-LOC", "I-LOC"]))
    features = datasets.Features({"tokens": datasets.List(datasets.Value("string")), "ner": tags})
    table = datasets.Dataset.from_dict({"tokens": [["to", "Oslo"]], "ner": [[0, 1]]}, features)
    table.save_to_disk(steps.folder / "saved")
    data = steps.load(str(steps.folder / "saved"), words="tokens", tags="ner")
    assert stored(data) == [{"words": ["to", "Oslo"], "tags": ["O", "B-LOC"]}]
    assert (data.type.task, data.type.labels) == ("tag", ("O", "B-LOC", "I-LOC"))


@pytest.mark.parametrize(
    "cell",
    ["a b,c", "a b; c", "a b|c", '[""a b"", ""c""]', "['a b', 'c']", "['a b' 'c']", "[a b, c]"],
)
def test_several_labels_are_read_as_people_write_them(steps, cell):
    contents = f'text,topics\nx,"{cell}"\ny,\nz,c\nw,[]\n'
    data = steps.read("a.csv", contents, text="text", label="label", labels="topics")
    assert [row["labels"] for row in stored(data)] == [["a b", "c"], [], ["c"], []]
    assert (data.type.task, data.type.labels) == ("multi_label", ("a b", "c"))


def test_labels_may_each_have_a_column(steps):
    contents = "text,spam,rude,dull\nx,1,TRUE,0\ny,0,0,0\n"
    data = steps.read("a.csv", contents, labels=["spam", "rude", "dull"])
    assert [row["labels"] for row in stored(data)] == [["spam", "rude"], []]
    assert data.type.labels == ("spam", "rude", "dull")


def test_several_columns_are_a_list_or_one_prompt(steps, monkeypatch):
    task.all_tasks()
    monkeypatch.setattr(task, "_TASKS", dict(task._TASKS))

    @plait.task("my.choose")
    class Choose(plait.Task):
        given, answers = {"prompt": TEXT, "options": TEXTS}, {"label": INDEX}

        def check(self, row):
            if row["label"] >= len(row["options"]):
                raise InputError("there is no such option")

    table = {
        "p": ["P"],
        "q": ["Q"],
        "a": ["x, y"],
        "b": ["z"],
        "both": [["x, y", "z"]],
        "label": [1],
    }
    pq.write_table(pa.table(table), path := steps.folder / "a.parquet")
    for options in (["a", "b"], "both"):
        data = steps.load(str(path), prompt=["p", "q"], options=options)
        assert stored(data) == [{"prompt": "P\nQ", "options": ["x, y", "z"], "label": 1}]
    with pytest.raises(InputError, match="no such option") as raised:
        steps.load(str(path), prompt="p", options=["a"])
    assert raised.value.place.endswith("row 1")
    data = steps.read("a.csv", "p,q,r\nP,Q,R\nS,,T\n", prompt=["p", "q"], response="r")
    assert stored(data) == [{"prompt": "P\nQ", "response": "R"}, {"prompt": "S", "response": "T"}]


def test_a_pair_is_held_out_by_both_of_its_texts(steps):
    lines = "".join(f"same,Text {n // 2},{n % 2}\n" for n in range(200))
    data = steps.read("a.csv", lines, text=[0, 1], label=2, validation_fraction=0.3)
    train, held = ({tuple(r["text"]) for r in stored(data, s)} for s in ("train", "validation"))
    assert not train & held
    assert 15 < len(held) < 45


@pytest.mark.parametrize(
    ("name", "contents", "keys", "message", "place"),
    [
        ("a.conll", "a\tO\n\nb\tO\nc\n", {"task": "tag"}, "has 1 cell", ":4"),
        ("a.csv", "words,tags\na,O\nb c,O\n", {"task": "tag"}, "2 word.s. and 1 tag", ":3"),
        ("a.jsonl", jsonl({"words": ["a"], "tags": [0]}), {"task": "tag"}, "is a number", ":1"),
        ("a.jsonl", jsonl({"words": ["a"], "tags": None}), {"task": "tag"}, "tags is empty", ":1"),
        ("a.conll", "a\tO\nb\to\n", {"task": "tag"}, "letter case", ":1"),
        ("a.csv", 'text,l\nx,"[0, 1, 0]"\n', {"labels": "l"}, "listed twice", ":2"),
        ("a.csv", "text,l,m\nx,1,2\n", {"labels": ["l", "m"]}, "m holds '2'", ":2"),
        ("a.csv", "text,l\nx,\n", {"labels": "l"}, "has any labels", ""),
        ("a.csv", "text,target\nx,high\n", {"task": "regress"}, "should be a number", ":2"),
        ("a.csv", "a,b\nx,y\n", {"text": ["a", "b"]}, "is a list of 2", "data.text"),
        ("a.csv", "a,b\nx,y\n", {"target": "a", "tags": "b"}, "another task", ""),
        ("a.csv", "text,a,b\nx,1,y\n", {"target": "a", "label": "b"}, "another task", ""),
    ],
)
def test_a_wrong_row_is_refused_with_its_place(steps, name, contents, keys, message, place):
    with pytest.raises(InputError, match=message) as raised:
        steps.read(name, contents, **keys)
    assert raised.value.place.endswith(place)
