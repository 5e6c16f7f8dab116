"""Each of Hydra's settings and flags works or is refused."""

import pytest
from omegaconf import OmegaConf

from plait.api import prepare
from plait.api.composition import App
from plait.cli import main


@pytest.fixture
def small(folder):
    (folder / "conf").mkdir()
    steps = "steps: {data: {op: data.huggingface, config: {path: text.txt}}}"
    (folder / "conf" / "small.yaml").write_text(f"seed: 0\nname: null\n{steps}\n")
    return App(config_name="small")


QUIET = ["hydra/job_logging=none"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+hydra.job.env_set.A=1", "hydra.job.env_set: would not reach the steps"),
        ("hydra.job.env_copy=[NOT_SET]", "hydra.job.env_copy: would not reach the steps"),
        ("hydra.job.chdir=true", "hydra.job.chdir: steps always run in the current folder"),
        ("-m seed=1,2 hydra.job.chdir=true", "hydra.job.chdir: "),
        ("+hydra.callbacks.a._target_=builtins.dict", "hydra.callbacks: "),
        ("hydra.launcher._target_=my.Launcher", "hydra/launcher: "),
        ("hydra.sweeper._target_=my.Sweeper", "hydra/sweeper: "),
        ("-m hydra.sweeper.max_batch_size=1", "hydra.sweeper.max_batch_size: "),
        ("hydra.verbose=true", "add hydra/job_logging=default"),
        ("hydra.runtime.output_dir=out", "is filled in by Hydra"),
        ("-m hydra.mode=RUN", "hydra.mode: RUN contradicts -m"),
        ("hydra.mode=SOMETIMES", "SOMETIMES"),
        ("-m 'seed=interval(1,2)'", "does not support sweep type"),
        ("-m +hydra.sweeper.params.seed=1", "set that whole mapping in a YAML file"),
        ("--experimental-rerun config.pickle", "use --from RUN"),
        ("--run --multirun", "exclude each other"),
        ("--cfg job --info", "exclude each other"),
        ("--resolve", "--resolve: applies only to --cfg"),
        ("--package data", "--package: applies only to --cfg"),
        ("--config-dir conf --config-path conf", "give only one"),
    ],
)
def test_what_would_do_nothing_is_refused(small, folder, capsys, arguments, message):
    words = [word.strip("'") for word in arguments.split()]
    assert main(["run", "--config-name=small", *QUIET, *words]) == 2
    assert message in capsys.readouterr().err
    assert not (folder / "outputs").exists()


def test_the_mode_and_the_sweepers_params_make_a_sweep(small, folder):
    chosen = ["hydra.sweep.dir=out", "hydra.sweep.subdir=by/${seed}-${name}-${hydra.job.num}"]
    grid = ["hydra.mode=MULTIRUN", "seed=range(1,3)"]
    with (folder / "conf" / "small.yaml").open("a") as file:
        file.write("hydra: {sweeper: {params: {name: 'a,b'}}}")
    sweep = prepare(small, [*QUIET, *chosen, *grid], multirun=False)
    folders = [trial.output.relative_to(folder / "out" / "by").name for trial in sweep.trials]
    assert folders == ["1-a-0", "2-a-1", "1-b-2", "2-b-3"]
    assert OmegaConf.load(folder / "out/by/2-b-3/.hydra/overrides.yaml") == ["name=b", "seed=2"]
    assert OmegaConf.load(folder / "out/multirun.yaml").hydra.sweep.dir == "out"


def test_a_sweep_over_credentials_shows_none(small, folder, project, capsys):
    (folder / "login.py").write_text(
        "import plait\n@plait.step('my.login')\nclass Login(plait.Step):\n    password: str\n"
        "    def run(self, context): context.report({'validation/loss': 1 / (len(self.password) - 7)})"
    )
    grid = ["+imports=[login.py]", "steps.data.op=my.login", "~steps.data.config.path"]
    grid += ["+steps.data.config.password=madeup1,madeup2,madeup-three", "+cluster.ray=false"]
    assert main(["run", "--config-name=small", "-m", *QUIET, *grid]) == 1
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert [file for file in files if b"madeup" in file.read_bytes()] == []
    assert "password=***" in (said := "".join(capsys.readouterr())) and "madeup" not in said


def test_a_runs_folder_is_as_hydra_lays_it_out(small, folder):
    named = ["hydra.job.name=mine", "hydra.run.dir=out/${hydra.job.name}", "hydra.job.chdir=false"]
    own = ["name=${hydra:runtime.output_dir}", "hydra.output_subdir=kept"]
    trial = prepare(small, [*QUIET, *named, *own], multirun=False)
    assert trial.output == folder / "out" / "mine" and trial.plan.name == str(trial.output)
    saved = {file.name: OmegaConf.load(file) for file in (trial.output / "kept").iterdir()}
    assert saved["config.yaml"].steps.data.config.path == "text.txt"
    assert saved["hydra.yaml"].hydra.mode == "RUN" and saved["overrides.yaml"] == own[:1]


@pytest.mark.parametrize(
    "name", ["fixed", "run-${seed}", "${oc.select:seed}", "${hydra:job.override_dirname}"]
)
def test_a_later_seed_is_as_if_it_had_been_composed_by_itself(small, folder, name):
    shared = [*QUIET, "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    (path := folder / "conf" / "small.yaml").write_text(
        path.read_text().replace("null", f"'{name}'")
    )
    later = prepare(small, [*shared, "hydra.sweep.dir=a", "seed=9,10"], multirun=True).trials[1]
    (alone,) = prepare(small, [*shared, "hydra.sweep.dir=b", "seed=10"], multirun=True).trials
    assert later.plan == alone.plan and later.output.name == alone.output.name
    for file in (".hydra/config.yaml", ".hydra/overrides.yaml"):
        assert OmegaConf.load(later.output / file) == OmegaConf.load(alone.output / file)


def test_a_saved_config_keeps_text_that_looks_like_a_number(small, folder):
    output = prepare(small, [*QUIET, "name='1e-4'"], multirun=False).output
    assert OmegaConf.load(output / ".hydra/config.yaml").name == "1e-4"
