"""Several workers under real Ray Train, and what happens when their processes are killed."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray

import plait
from plait.errors import InputError, StepError
from tests.launching import TINY, wait_for
from tests.services.traps import caught, set_traps

pytestmark = pytest.mark.usefixtures("ray_cluster", "project")

RANDOM = [*TINY, "model.dropout=0.2", "checkpoint.every=3", "train.batch_size=5"]
SHARDED = [*RANDOM, "train.workers=2", "train.strategy=fsdp"]


def files(result):
    folder = Path(result["steps"]["train"]["path"])
    names = ("model.safetensors", "optimizer.safetensors", "best/model.safetensors")
    return [(folder / name).read_bytes() for name in names]


def kill_worker(project, trapped):
    os.kill(trapped["pid"], signal.SIGKILL)


def terminate_worker(project, trapped):
    """As a node's drain does. The worker is then let out of its trap."""
    os.kill(trapped["pid"], signal.SIGTERM)
    (project / "traps/released").touch()


def kill_in_checkpoint(project, trapped):
    (half,) = project.glob(".plait/store/checkpoints/*/.partial-*")
    assert (half / "model.json").exists() and not (half / "checkpoint.json").exists()
    kill_worker(project, trapped)


def kill_launcher(project, trapped):
    """The task that called Ray Train, found among the processes of this test's own Ray."""
    ours = psutil.Process().children(recursive=True)
    titles = {p: "".join(p.as_dict(["cmdline"])["cmdline"] or ()) for p in ours if p.is_running()}
    (launcher,) = (p for p, title in titles.items() if title.strip().endswith(": train"))
    launcher.kill()


def run_with_faults(project, module, overrides, faults):
    """`faults` maps each trap to what is done once it has sprung."""

    def strike():
        for index, fault in enumerate(faults.values()):
            trapped = wait_for(lambda index=index: caught(project, index), 600)
            try:
                fault(project, trapped)
            except BaseException:
                kill_worker(project, trapped)
                raise

    traps = set_traps(project, module, *faults)
    with ThreadPoolExecutor(1) as pool:
        striking = pool.submit(strike)
        result = plait.run([*overrides, traps, "cache=false"])
        striking.result()
    return result


def assert_nothing_is_held():
    wait_for(lambda: ray.available_resources().get("CPU") == 2, 60)
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}


def notes(result):
    return json.loads(Path(result["steps"]["train"]["path"], "artifact.json").read_text())["notes"]


def losses(mlflow, result):
    return sorted(
        (p.step, p.value) for p in mlflow.get_metric_history(result["run_id"], "train/loss")
    )


@pytest.fixture(scope="module")
def undisturbed():
    """Filled by the sweep, which saves the other tests a launch each."""
    return {}


def reference(undisturbed, mlflow, backend):
    if backend not in undisturbed:
        result = plait.run([*SHARDED, f"backend={backend}"])
        undisturbed[backend] = files(result), losses(mlflow, result)
    return undisturbed[backend]


@pytest.mark.long
def test_two_trials_of_two_workers_take_turns_on_two_cpus(mlflow, undisturbed):
    groups = len(ray.util.placement_group_table())
    trials = plait.run([*SHARDED, "backend=cpu,xla"], multirun=True)["trials"]
    assert [trial["status"] for trial in trials] == ["finished"] * 2
    # Neither was started early, to time out and be started again.
    assert len(ray.util.placement_group_table()) == groups + 2
    assert_nothing_is_held()
    for backend, trial in zip(("cpu", "xla"), trials, strict=True):
        undisturbed[backend] = files(trial), losses(mlflow, trial)


@pytest.mark.parametrize(
    ("backend", "faults"),
    [
        (
            "cpu",
            {
                (1, 5, "update"): kill_worker,
                (0, 6, "checkpoint"): kill_in_checkpoint,
                (0, 8, "update"): kill_launcher,
            },
        ),
        ("xla", {(1, 8, "update"): kill_worker}),
    ],
    ids=["cpu", "xla"],
)
@pytest.mark.long
def test_a_worker_group_recovers_from_kills_to_the_same_bits(
    project, mlflow, undisturbed, backend, faults
):
    expected = reference(undisturbed, mlflow, backend)
    result = run_with_faults(project, f"{backend}_traps", [*SHARDED, f"backend={backend}"], faults)
    assert "going on from update 6" in notes(result)
    assert (files(result), losses(mlflow, result)) == expected
    assert_nothing_is_held()


@pytest.mark.long
def test_a_group_saves_when_one_of_its_workers_is_told_to_end(project, mlflow, undisturbed):
    expected = reference(undisturbed, mlflow, "cpu")
    faults = {(1, 1, "update"): terminate_worker}
    result = run_with_faults(project, "drain_traps", [*SHARDED, "checkpoint.every=0"], faults)
    assert "going on from update 1" in notes(result)
    assert (files(result), losses(mlflow, result)) == expected


def write_pipeline(project, module, source, op):
    """`pipeline=mine`, with the one step `both`."""
    (project / f"{module}.py").write_text(source)
    (project / "conf/pipeline").mkdir(parents=True)
    manifest = json.dumps({"imports": [module], "steps": {"both": {"op": op}}})
    (project / "conf/pipeline/mine.yaml").write_text(f"# @package _global_\n{manifest}")


FAILING = """
import plait

@plait.step("test.group")
class Fail(plait.Step):
    def team_size(self):
        return 2

    def run(self, context):
        ranks = context.team.gather(b"%d" % context.team.rank)
        if context.team.rank == 1:
            raise KeyError(ranks)
"""


def test_one_workers_error_fails_the_step_at_once_and_publishes_nothing(project):
    write_pipeline(project, "failing", FAILING, "test.group")
    groups = len(ray.util.placement_group_table())
    with pytest.raises(StepError, match=r"steps.both .*KeyError: \[b'0', b'1'\]"):
        plait.run("pipeline=mine")
    assert len(ray.util.placement_group_table()) == groups + 1
    assert not list(project.glob(".plait/store/artifacts/[!.]*"))
    assert_nothing_is_held()


SEVERED = """
import plait

@plait.step("test.severed")
class Severed(plait.Step):
    def team_size(self):
        return 2

    def run(self, context):
        context.team.gather(b"")
        raise RuntimeError("NCCL error\\nncclRemoteError\\nLast error:\\nthe cable is out")
"""


@pytest.mark.long
def test_a_lost_peers_error_keeps_its_last_line(project):
    write_pipeline(project, "severed", SEVERED, "test.severed")
    with pytest.raises(StepError, match=r"(?s)died 1 time\(s\): NCCL error.*the cable is out"):
        plait.run(["pipeline=mine", "cluster.retries=0"])


def test_more_workers_than_the_cluster_has_room_for_are_refused_before_any_step_runs(project):
    with pytest.raises(InputError, match=r"steps.train .*3 workers with 1 CPU each.* has 2 CPU"):
        plait.run([*TINY, "train.workers=3"])
    assert not list(project.glob(".plait/store/artifacts/*"))


MAPPING = """
import os, plait

def square(n):
    if n == 5 and os.getpid() != int(open("step.pid").read()):
        os._exit(1)
    return n * n, os.getpid()

@plait.step("test.map")
class Squares(plait.Step):
    shards: int
    def run(self, context):
        with open("step.pid", "w") as file:
            file.write(str(os.getpid()))
        squares, pids = zip(*context.map(square, range(self.shards)))
        assert list(squares) == [n * n for n in range(self.shards)]
        context.report({"elsewhere": sum(pid != os.getpid() for pid in pids)})
"""


def test_many_shards_spread_and_outlive_a_death_and_few_stay_in_the_step(project):
    (project / "mapping.py").write_text(MAPPING)
    (project / "conf/pipeline").mkdir(parents=True)
    steps = (
        "# @package _global_\nimports: [mapping]\nsteps: {map: {op: test.map, config: {shards: 8}}}"
    )
    (project / "conf/pipeline/mine.yaml").write_text(steps)
    assert plait.run("pipeline=mine")["metrics"] == {"elsewhere": 0}
    many = ["pipeline=mine", "steps.map.config.shards=60", "+steps.map.resources.cpus=2"]
    assert 0 < plait.run(many)["metrics"]["elsewhere"] < 60


def test_a_lone_worker_recovers_from_kills_to_the_same_bits(project):
    undisturbed = files(plait.run(RANDOM))
    faults = {(0, 5, "update"): kill_worker, (0, 9, "checkpoint"): kill_in_checkpoint}
    disturbed = run_with_faults(project, "lone_traps", RANDOM, faults)
    assert "going on from update 6" in notes(disturbed)
    assert files(disturbed) == undisturbed
