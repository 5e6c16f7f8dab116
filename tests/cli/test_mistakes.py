"""A wrong manifest gets one clear message and exit status 2, before anything starts."""

import re
from importlib.resources import files

import pytest

import plait
from plait.api.composition import App
from plait.cli import main
from tests.launching import TINY

MISTAKES = [
    ("train.stpes=3", r"train.stpes: unknown key\n  did you mean 'steps'"),
    ("+train.stpes=3", r"train.stpes: unknown key\n  did you mean 'steps'"),
    ("+optimiser.lr=3", r"optimiser: unknown key\n  did you mean 'optimizer'"),
    ("+optimizer.betta1=0.5", r"optimizer.betta1: unknown key\n  did you mean 'beta1'"),
    ("+model.widht=3", r"model.widht: nothing in the model uses this\n  did you mean 'width'"),
    ("experiment=char_ml", r"no experiment named 'char_ml'\n  did you mean 'char_lm'"),
    ("train.steps=many", r"train.steps: should be a valid integer.*got 'many'"),
    ("checkpoint.every=-1", r"error: checkpoint.every: should be greater"),
    ("optimizer.lr=fast", r"optimizer.lr: should be a valid number"),
    ("seed=true", r"seed: expected a number"),
    ("model.heads=3", r"model.layers.0.attn.q \(shape.view_as_heads\): .* 3 heads"),
    ("model.activation.op=activation.gleu", r"layers.0.mlp.act: unknown op .*\n.*activation.g"),
    ("steps.train.op=train.fitt", r"steps.train.op: unknown step .*\n.*'train.fit'"),
    ("steps.train.in.model=bench", r"cycle: train -> bench -> train"),
    ("steps.train.in.data=tokenizer", r"`data` must be a dataset, but tokenizer gives a tokenizer"),
    ("steps.train.in.data=data", r"model.inputs.tokens: the data has no column 'tokens'"),
    ("steps.bench.in.model=trian", r"unknown step 'trian'\n.*'train'"),
    ("data.path=txet.txt", r"no such file.*txet.txt"),
    ("data.path=table.csv data.text=txt", r"(?s)txt.*'text'"),
    ("data.validation_fraction=0", r"no validation split"),
    ("bench.context=99", r"bench.context: is 99, but the model takes 8"),
    ("bench.metrics=[acuracy]", r"bench.metrics: .*\n.*'accuracy'"),
    ("optimizer.groups.vectors.ndim=[1] +optimizer.groups.vectors.match=nope", r"matches nothing"),
    ("checkpoint.resume=nowhere", r"checkpoint.resume: there is no checkpoint at nowhere"),
    ("steps.train.base.steps=3", r"would replace the step's whole base"),
    ("train.optimizer.lr=3", r"would replace all of `optimizer`"),
    ("~steps.bench bench.stride=2", r"no step of this pipeline uses `bench`"),
    ("seed=${nothing}", r"nothing"),
    ("seed=???", r"seed: a value is required"),
    ("seed=[1", r"error: "),
    ("seed=1,2", r"--multirun"),
    ("train.lr=0.1", r"train.lr: unknown key\n  did you mean optimizer.lr\?"),
    ("optimiser.lr=0.1", r"did you mean optimizer.lr\?"),
    ("learning_rate=0.1", r"did you mean optimizer.lr\?"),
    ("--seed 3", r"--seed: unknown option\n.*write seed=3"),
    ("--lr=0.1", r"write optimizer.lr=0.1"),
    ("--multi-run", r"did you mean '--multirun'"),
    ("char_ml", r"no experiment named 'char_ml'\n  did you mean 'char_lm'"),
    ("text.txt", r"a setting is written as data.path=text.txt"),
    ("mine.yaml", r"there is no file mine.yaml"),
    ("--from=manifest.yaml", r"there is no file manifest.yaml"),
    ("steps.bnech.backend=xla", r"steps.bnech: there is no such step\n  did you mean 'bench'"),
]


@pytest.mark.fast
@pytest.mark.parametrize(("overrides", "message"), MISTAKES)
def test_mistakes(folder, capsys, overrides, message):
    (folder / "table.csv").write_text("text,label\nhello there,a\ngood bye,b\n")
    assert main(["run", *TINY, *overrides.split()]) == 2
    printed = capsys.readouterr().err
    assert re.search(message, printed), printed
    assert printed.count("error: ") == (3 if overrides == "model.heads=3" else 1)  # Of q, k and v.
    assert not (folder / ".plait").exists()


def write_experiment(folder, data, name="mine", root="conf"):
    (folder / root / "experiment").mkdir(parents=True, exist_ok=True)
    (folder / root / "experiment" / f"{name}.yaml").write_bytes(data)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1250"])
def test_a_users_file_in_another_encoding_is_refused(folder, capsys, encoding):
    write_experiment(folder, "# @package _global_\nname: żółć\n".encode(encoding))
    assert main(["run", "experiment=mine", "--cfg", "job"]) == 2
    assert "mine.yaml: is not UTF-8 text" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_users_file_reads_the_same_however_it_was_saved(folder, capsys, encoding):
    text = "# Mine.\r\n# @package _global_\r\nname: café\r\noptimizer:\r\n  lr: 1e-4\r\n"
    write_experiment(folder, text.encode(encoding))
    assert main(["run", "experiment=mine", "--cfg", "job"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("name: café")
    assert "lr: 0.0001" in printed


def test_a_users_groups_win_over_the_packaged_ones(folder):
    def steps(**options):
        return set(plait.plan(**options)["steps"])

    write_experiment(folder, b"# @package _global_\nsteps: {bench: null}", "quickstart")
    write_experiment(
        folder, b"# @package _global_\nsteps: {x: '${steps.bench}'}", "quickstart", "more"
    )
    assert "bench" not in steps()
    assert {"bench", "x"} <= steps(config_dir="more")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, r"mine.yaml:\d+: expands past the limit"),
        ("a: &a [*a]", r"expands past the limit"),
        ("a: " + "[" * 500 + "]" * 500, r"mine.yaml:1: is nested deeper"),
        ("#" * 2**21, r"mine.yaml: is larger than the limit"),
        ("a: 1\n\tb: 2", r"mine.yaml:2: is not valid YAML"),
        ("seed: 1\nseed: 2", r"mine.yaml:2: .*duplicate key seed"),
        ("train: {steps: 3}", r"experiment: unknown key\n.*@package _global_"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_by_name(folder, capsys, text, message):
    write_experiment(folder, text.encode())
    assert main(["plan", "experiment=mine"]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_help_lists_the_groups(folder, capsys):
    assert main(["run", "--help"]) == 0
    assert re.search(r"backend: cpu, cuda, metal, xla", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("file", "word"),
    [
        ("conf/experiment/mine.yaml", "mine"),
        *[(name, name) for name in ("conf/experiment/mine.yaml", "mine.yaml", "é (1)/été 2.yaml")],
    ],
)
def test_an_experiment_is_named_bare_or_by_its_file_and_an_error_has_its_line(
    folder, capsys, file, word
):
    (path := folder / file).parent.mkdir(parents=True, exist_ok=True)
    text = "# @package _global_\ndata: {path: text.txt}\ntrain:\n  steps: %s\n"
    path.write_text(text % 7)
    assert main(["run", word, "--cfg", "job"]) == 0
    assert re.search(r"\ntrain:\n  steps: 7\n", capsys.readouterr().out)
    path.write_text(text % "many")
    for command in ("run", "plan"):
        assert main([command, word]) == 2
        assert f"error: {file}:4: train.steps: should be" in capsys.readouterr().err
    assert main(["plan", word, "train.steps=few"]) == 2
    assert "error: train.steps: should be" in capsys.readouterr().err


def test_an_error_in_a_users_model_has_its_nodes_line(folder, capsys):
    (folder / "conf/model").mkdir(parents=True)
    text = (files("plait.conf") / "model/gpt.yaml").read_text()
    (folder / "conf/model/mine.yaml").write_text(text.replace("attention.sdpa", "attention.spda"))
    line = next(n for n, words in enumerate(text.splitlines(), 1) if "mix:" in words)
    assert main(["plan", "model=mine", "data.path=text.txt"]) == 2
    assert f"error: conf/model/mine.yaml:{line}: model.layers" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["données.csv", "reviews (1).csv", "it's, a=b.csv", "x(1)"])
def test_a_path_needs_no_quotes(folder, name):
    (folder / name).touch()
    app = App()
    assert app.compose(app.as_overrides([f"data.path={name}"])).values["data"]["path"] == name


def test_any_step_takes_a_backend_and_resources(folder):
    given = ["steps.sample.backend=metal", "steps.sample.backend.device=cpu"]
    steps = App().compose([*given, "steps.data.resources.cpus=2"]).values["steps"]
    assert steps["sample"]["backend"] == {"name": "metal", "device": "cpu"}
    assert steps["data"]["resources"] == {"cpus": 2}
