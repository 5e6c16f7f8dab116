import os
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from omegaconf import OmegaConf

from plait.errors import InputError, StepError
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.load import LoadData
from plait.pipelines.data.readers import sources
from plait.pipelines.data.readers.built_in import BUILT_IN
from plait.pipelines.data.task import all_tasks
from plait.pipelines.data.types import Column
from tests.pipelines.steps import jsonl, rows

NUMBERED = jsonl(*({"text": f"row {n}"} for n in range(50)))


def texts(data, split="train"):
    return [row["text"] for row in rows(data, split)]


def test_the_default_config_lists_every_key_and_reads_the_python_docs(steps):
    config = OmegaConf.to_container(OmegaConf.load(files("plait.conf") / "data/python_docs.yaml"))
    # Each role is a key by itself, and only a mixture has `mix`.
    roles = {role for task in all_tasks().values() for role in task.roles}
    assert config.keys() == LoadData.model_fields.keys() - {"roles", "mix"} | roles
    data = steps.run("data.huggingface", config)
    assert data.type.document
    assert 'The "assert" statement' in (data.path / "train.txt").read_text("utf-8")


def test_the_last_characters_of_a_document_are_held_out(steps):
    data = steps.read("a.txt", "é" * 20 + "ab\ncdefghi", validation_fraction=0.3)
    assert data.type.splits == {"train": 21, "validation": 9}
    assert (data.path / "validation.txt").read_text() == "b\ncdefghi"


@pytest.mark.parametrize(("name", "contents"), [("a.jsonl", NUMBERED), ("a.txt", "x" * 50)])
def test_all_or_none_may_be_held_out(steps, name, contents):
    assert steps.read(name, contents, validation_fraction=1).type.splits == {"validation": 50}
    assert steps.read(name, contents, validation_fraction=0).type.splits == {"train": 50}
    assert steps.read(name, contents, limit=7).type.splits == {"train": 7}


def test_folders_and_globs_are_read_in_natural_order(steps, tmp_path):
    for n in (10, 2, 1):
        steps.file(f"parts/part{n}.csv", f"text\nrow {n}\n")
    for junk in ("README.md", ".DS_Store", "__MACOSX/part1.csv", "LICENSE", "Thumbs.db"):
        steps.file(f"parts/{junk}", "junk")
    for path in ("parts", "parts/part*.csv"):
        assert texts(steps.load(str(tmp_path / path))) == ["row 1", "row 2", "row 10"]


def test_a_file_of_unknown_format_in_a_folder_is_read_or_refused(steps, tmp_path):
    steps.file("set/a.csv", "text\none\n")
    steps.file("set/b.dat", "text\ntwo\n")
    with pytest.raises(InputError, match=r"(?s)no known format, such as .*b\.dat.*data\.format"):
        steps.load(str(tmp_path / "set"))
    assert texts(steps.load(str(tmp_path / "set"), format="csv")) == ["one", "two"]
    assert texts(steps.load(str(tmp_path / "set/**/*.csv"))) == ["one"]


def test_no_file_of_a_folder_goes_missing(steps, tmp_path):
    for name in ("set/license.csv", "set/readme/a.csv", "elsewhere/b.csv"):
        steps.file(name, f"text\n{name}\n")
    (tmp_path / "set/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/readme/loop").symlink_to(tmp_path / "set")
    found = texts(steps.load(str(tmp_path / "set")))
    assert sorted(found) == ["elsewhere/b.csv", "set/license.csv", "set/readme/a.csv"]
    (tmp_path / "set/gone.csv").symlink_to(tmp_path / "nowhere.csv")
    with pytest.raises(InputError, match=r"gone\.csv: cannot be read"):
        steps.load(str(tmp_path / "set"))


def test_a_text_file_can_be_read_as_rows(steps):
    assert texts(steps.read("a.txt", 'a, "b\n\nc\n', format="lines")) == ['a, "b', "c"]


def test_identity_follows_contents_not_paths_or_times(steps):
    def identity(name, contents):
        path = steps.file(name, contents)
        os.utime(path, (len(name), len(name)))
        return LoadData(path=path).identity({})

    assert identity("a.txt", "one") == identity("moved.txt", "one") != identity("a.txt", "two")
    assert identity("a.txt", "one") != identity("a.csv", "one")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"path": "reviews.cvs.csv"}, "(?s)no such file.*did you mean 'reviews.csv'"),
        ({"path": "./nowhere/data"}, "no such file"),
        ({"path": "*.tsv"}, "no file matches"),
        ({"path": "builtin:python-doc"}, "did you mean 'python-docs'"),
        ({"path": "builtin:python-docs", "label": "label"}, "one continuous text"),
        ({"text": "txt"}, "(?s)no column 'txt'.*did you mean 'text'"),
        ({"prompt": "text"}, "go together"),
        ({"text": "text", "messages": "label"}, "for another task"),
        ({"text": "text", "label": "text"}, "the same column"),
        ({"validation": "reviews.csv", "validation_fraction": 1}, "all of data.path"),
        ({"validation": "builtin:python-docs"}, "both be texts, or both tables"),
        ({"validation": "./reviews.csv"}, "leaves none to train on"),
        ({"path": "builtin:python-docs", "limit": 1}, "leaves none to train on"),
        ({"columns": {"lable": {"dtype": "int8"}}}, "did you mean 'label'"),
    ],
)
def test_checking_refuses(steps, tmp_path, monkeypatch, config, message):
    steps.file("reviews.csv", "text,label\na,0\nb,1\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        LoadData.model_validate({"path": "reviews.csv", **config}).check(Setting())


def test_checking_local_files_imports_nothing_heavy(steps):
    script = """
import sys
from plait.pipelines.context import Setting
from plait.pipelines.step import find_step
step = find_step("data.huggingface")(path=sys.argv[1])
step.check(Setting()), step.identity({})
print({"datasets", "torch", "huggingface_hub", "pandas"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, steps.file("a.jsonl", NUMBERED)]
    assert subprocess.check_output(command, text=True).strip() == "set()"


EVENTS = [
    {"times": [0.5, 1.0, 4.0], "grid": [[1, 2], [3, 4]], "end": 5, "seen": True},
    {"times": [], "grid": [[5, 6], [7, 8]], "end": 2.5, "seen": False},
    {"times": [2], "grid": [[9, 0], [1, 2]], "end": 3, "seen": True},
]


@pytest.mark.parametrize("format", ["jsonl", "parquet", "csv"])
def test_numbers_and_lists_become_padded_arrays(steps, tmp_path, format):
    path = tmp_path / f"a.{format}"
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(EVENTS), path)
    elif format == "csv":
        lines = [EVENTS[0].keys(), *(event.values() for event in EVENTS)]
        path.write_text("".join(";".join(map(str, line)) + "\n" for line in lines))
    else:
        path.write_text(jsonl(*EVENTS))
    data = steps.load(str(path))
    assert data.type.columns == {
        "times": Column(dtype="float32", shape=(None,)),
        "grid": Column(dtype="int64", shape=(2, 2)),
        "end": Column(dtype="float32"),
        "seen": Column(dtype="bool"),
        "times_mask": Column(dtype="bool", shape=(None,)),
    }
    batch = open_split(data, "train").batch([2, 1, 0])
    assert {name: array.dtype.name for name, array in batch.items()} == {
        name: column.dtype for name, column in data.type.columns.items()
    }
    assert batch["times"].tolist() == [[2, 0, 0], [0, 0, 0], [0.5, 1, 4]]
    assert batch["times_mask"].sum(1).tolist() == [1, 0, 3]
    assert batch["grid"].tolist() == [event["grid"] for event in reversed(EVENTS)]
    assert batch["end"].tolist() == [3, 2.5, 5]


@pytest.mark.parametrize(
    ("cells", "config", "message"),
    [
        (["1", "n/a"], {}, "a.csv:3: x holds 'n/a'; it should be a number"),
        (["", "1"], {}, "a.csv:2: x is empty; it should be a number"),
        (["1,5", "2,5"], {}, "data.decimal"),
        (["1.234", "2,5"], {"decimal": ","}, "a.csv:2: x holds '1.234'"),
        (["1", "1e60"], {"columns": {"x": {"dtype": "float32"}}}, "a.csv:3: .*range of float32"),
        (["1", "1e999"], {}, "a.csv:3: .*finite"),
        (["1", str(2**63)], {}, "a.csv:3: .*range of int64"),
        (["0.5", str(2**53 + 1)], {}, "a.csv:3: .*a number that float64 keeps"),
        (["1", "300"], {"columns": {"x": {"dtype": "uint8"}}}, "a.csv:3: .*range of uint8"),
        (["1", "1.5"], {"columns": {"x": {"dtype": "int64"}}}, "a.csv:3: "),
        (["[1]", "2"], {}, r"a.csv:3: .*shape \[1\]"),
    ],
)
def test_a_doubtful_number_is_never_guessed(steps, cells, config, message):
    with pytest.raises(InputError, match=message):
        steps.read("a.csv", "x;y\n" + "".join(f"{x};0\n" for x in cells), fields=["x"], **config)


def test_declared_types_win(steps):
    columns = {"t": {"dtype": "float64", "shape": [None]}, "zip": {"dtype": "string"}}
    contents = "t;zip;x\n[1700000000.25];007;1,5\n"
    data = steps.read("a.csv", contents, columns=columns, decimal=",")
    assert rows(data) == [{"t": [1700000000.25], "zip": "007", "x": 1.5}]
    assert "t_mask" in data.type.columns


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0.5, 0.1, -123.456, 3, 0], "float32"),
        ([1700000000.25, 1700000001.5], "float64"),
        ([1700000100.0], "float64"),
        ([1700000001, 0.5], "float64"),
        ([[1700000001, 1700000002], [0.5]], "float64"),
        ([37.7749295, 1.5], "float64"),
        ([1e-60, 1e60], "float64"),
        ([1700000000123456789, 2], "int64"),
    ],
)
def test_a_number_keeps_the_digits_that_it_was_written_with(steps, name, values, dtype):
    contents = "x;y\n" + "".join(f"{value};0\n" for value in values)
    contents = contents if name == "a.csv" else jsonl(*({"x": value} for value in values))
    data = steps.read(name, contents, fields=["x"])
    assert data.type.columns["x"].dtype == dtype
    stored = [row["x"] for row in rows(data)]
    assert [float(str(np.float32(x))) if dtype == "float32" else x for x in stored] == values


def test_an_id_too_long_for_a_number_stays_text_unless_it_is_asked_for(steps):
    assert rows(steps.read("a.csv", f"id,x\n{10**25 + 1},1\n")) == [{"id": str(10**25 + 1), "x": 1}]


def test_a_built_in_source_may_hold_arrays(steps, monkeypatch):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    table = [{"image": image, "digit": np.int64(9 - n)} for n, image in enumerate(images)]
    monkeypatch.setitem(BUILT_IN, "two", lambda: table)
    data = steps.load("builtin:two", label="digit", fields=["image"])
    batch = open_split(data, "train").batch([0, 1])
    np.testing.assert_array_equal(batch["image"], images, strict=True)
    assert [data.type.labels[index] for index in batch["label"]] == ["9", "8"]


def test_a_source_that_changes_while_it_is_read_is_not_stored(steps, monkeypatch):
    path, original = steps.file("a.txt", "before"), sources.read_text

    def read_then_edit(*args):
        yield from original(*args)
        steps.file("a.txt", "edited")

    monkeypatch.setattr(sources, "read_text", read_then_edit)
    with pytest.raises(StepError, match="changed while it was being read"):
        LoadData(path=path).run(Context(output=steps.folder))
