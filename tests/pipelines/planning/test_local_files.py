"""Which files a step is taken to read, and which of them a job is sent."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from plait.api.composition import App
from plait.pipelines.context import Setting
from plait.pipelines.data.load import LoadData
from plait.pipelines.planning.local_files import files_read, step_files
from plait.pipelines.planning.manifest import Resources
from plait.pipelines.planning.plan import PlannedStep, compile_plan
from plait.pipelines.step import Step
from plait.pipelines.store.home import private_folder
from plait.services.jobs import package
from tests.launching import TEXT, TINY, run_inline


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(TEXT)


def read_by(step):
    return list(map(str, step_files(PlannedStep("mine", step, {}, Setting(), Resources()))))


class Mine(Step):
    op = "my.step"
    destinations = ("report",)
    model_config = {"extra": "allow"}  # noqa: RUF012

    report: str = "words.txt"
    located: Path | None = None


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"path": "words.txt"}, ["words.txt"]),
        ({"vocab": "words.txt", "again": ["words.txt"]}, ["words.txt"]),
        ({"stop_list": "WORDS"}, ["WORDS"]),
        ({"folder": "train"}, ["train/a.txt", "train/deep/b.txt"]),
        ({"anything": "train/"}, ["train/a.txt", "train/deep/b.txt"]),
        ({"located": Path("train/deep")}, ["train/deep/b.txt"]),
        ({"files": {"first": "train/deep"}}, ["train/deep/b.txt"]),
        ({"pattern": "*.txt"}, ["text.txt", "words.txt"]),
        ({"glob": "**/[ac].txt"}, ["train/a.txt", "train/up/a.txt"]),
        ({"dir": "."}, ["WORDS", "text.txt", "train/a.txt", "train/deep/b.txt", "words.txt"]),
        ({"path": "train/.env"}, ["train/.env"]),
        ({"path": "outputs/c.txt"}, ["outputs/c.txt"]),
        ({"prompt_file": "words.txt"}, ["words.txt"]),
        ({"split": "train", "sep": "/", "match": ".*", "path": "absent.txt"}, []),
        ({"prompt": "words.txt", "prompts": {"a": "*.txt"}, "text": "train/a.txt"}, []),
        ({"output_dir": "train", "cache_file": "words.txt"}, []),
    ],
)
def test_a_users_step_reads_what_its_fields_name(folder, config, files):
    write("words.txt", "WORDS", "train/a.txt", "train/deep/b.txt", "train/.env")
    write("train/__pycache__/a.txt", private_folder(Path("outputs"), "") / "c.txt")
    if "glob" in config:
        write("train/up/a.txt")
    else:
        Path("train/up").symlink_to(".")
    assert read_by(Mine(**config)) == files


def test_a_users_step_may_say_what_it_reads_or_extend_a_built_in_one(folder):
    class Exact(Mine):
        def reads(self):
            return [Path("train")]

    class Filtered(LoadData):
        op = "my.filtered"
        stop_words: Any

    write("words.txt", "train/a.txt")
    assert read_by(Exact(path="words.txt")) == ["train/a.txt"]
    extended = Filtered(path="text.txt", stop_words="words.txt", config="train/a.txt")
    assert read_by(extended) == ["text.txt", "words.txt"]


def test_a_job_is_sent_what_it_reads_and_what_is_included(folder):
    write("data/a.txt", "data/.env", "conf/.env", "conf/notes.txt", "diary.txt")
    write("extra/b.txt", "extra/.env", "extra/server.pem", "extra/client.pem", "other/data/no.yaml")
    for name in ("conf/data/mine.yaml", "conf/data/unused.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("path: data\n")
    Path("other/optimizer").mkdir()
    Path("other/optimizer/mine.yaml").write_text("defaults: [adamw]\n")
    overrides = ["data=mine", "optimizer=mine", "generate.prompts=[diary.txt]"]
    app = App("other")
    plan = compile_plan(app.compose(overrides))
    sent = package.gather(
        [plan], app.files(overrides), app.other_folders, ["extra", "extra/client.pem"], {}
    )
    assert set(map(str, sent.files)) == {
        *("conf/data/mine.yaml", f"{package.CONFIG_DIR}/optimizer/mine.yaml", "data/a.txt"),
        *("extra/b.txt", "extra/client.pem"),
    }
    assert sent.withheld == [Path("extra/server.pem")]


def test_built_in_steps_name_all_that_they_need_and_nothing_beside_it(folder, monkeypatch):
    trained = run_inline(*TINY, "train.steps=2").result.steps["train"].path
    for copy in ("model", "tokenizer", "weights", "resumed/update-000000002", "loaded"):
        shutil.copytree(trained, copy)
        write(f"{copy}/notes.txt")
    np.save("shift.npy", np.ones(16, "float32"))
    more = {
        "imported": {"op": "model.build", "config": {"source": "model"}},
        "codec": {"op": "tokenizer.load", "config": {"source": "tokenizer/tokenizer.json"}},
        "bound": {"op": "model.load", "in": "model", "config": {"source": "weights/model.safetensors"}},
        "loaded": {"op": "train.checkpoint.load", "config": {"path": "loaded"}},
        "shifted": {"op": "model.graft", "in": "model", "config": {"at": "norm.weight", "tensor": "shift.npy"}},
    }  # fmt: skip
    added = [
        f"+steps.{name}={json.dumps(spec).replace(chr(34), '')}" for name, spec in more.items()
    ]
    overrides = [*TINY, "train.steps=3", "checkpoint.resume=resumed", *added]
    files = files_read(compile_plan(App().compose(overrides)))
    assert not [file for file in files if file.name == "notes.txt"]
    assert [file.name for file in files if file.parts[0] == "weights"] == ["model.safetensors"]

    for file in files:
        (copy := folder / "job" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    monkeypatch.chdir("job")
    monkeypatch.setenv("PLAIT_HOME", str(folder / "job" / ".plait"))
    assert run_inline(*overrides).result.status == "finished"
