"""Drivers that are killed, tracking servers that go away, and launches that race."""

import json
import re
import signal

import pytest

from plait.cli import main
from plait.errors import InputError
from plait.services.tracking.client import open_client, tracking_uri
from tests.cluster import Cluster
from tests.gates import Gates
from tests.launching import TINY, run_inline, series, wait_for
from tests.ports import free_port
from tests.servers import mlflow_server, postgres_server


@pytest.fixture(scope="module")
def joined():
    """The environment of a driver on a cluster that outlives it."""
    with Cluster(cpus=2) as cluster:
        yield {**cluster.env, "RAY_ADDRESS": cluster.address}


def all_runs(mlflow):
    return mlflow.search_runs([mlflow.get_experiment_by_name("plait").experiment_id])


def losses(mlflow, run_id):
    return sorted((m.step, m.value) for m in mlflow.get_metric_history(run_id, "train/loss"))


@pytest.mark.long
def test_a_driver_killed_twice_inside_a_checkpoint_ends_with_the_same_bits(
    joined, project, mlflow, start_plait
):
    gates = Gates(project)
    run = [*TINY, *gates.overrides]
    undisturbed = run_inline(*run, "store=apart")
    gates.shut(4, 8)

    # First as a sweep with a Ray of its own, which dies with it; then alone on a lasting cluster.
    first = start_plait("run", "-m", *run, "seed=0")
    gates.reached(4, first)
    assert main(["cache", "prune", "--models"]) == 0
    first.kill()
    gates.shut(4)
    assert [found.info.status for found in all_runs(mlflow)] == ["RUNNING"] * 2

    second = start_plait("run", *run, env=joined)
    gates.reached(4, second)
    gates.open(4)
    gates.reached(8, second)
    assert [found.info.status for found in all_runs(mlflow)] == ["RUNNING", "KILLED", "KILLED"]
    said = ""
    while not re.search(r"\[train] .*update 2\b", said):  # The driver may lag behind its worker.
        line = second.stdout.readline()
        assert line, said
        said += line
    second.kill()
    second.communicate()
    assert "[tokens] cached" in said
    gates.open(8)

    third = start_plait("run", *run, "hydra.run.dir=out", env=joined)
    said, complaints = third.communicate()
    assert third.returncode == 0 and "its driver has died" in complaints, complaints
    assert [found.info.status for found in all_runs(mlflow)] == ["FINISHED"] + ["KILLED"] * 3
    result = json.loads((project / "out" / "result.json").read_text())
    made, expected = result["steps"]["train"]["path"], undisturbed.result.steps["train"].path
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (project / made / name).read_bytes() == (project / expected / name).read_bytes()
    assert losses(mlflow, result["run_id"]) == list(series(undisturbed, "train/loss").items())
    assert not [*(project / ".plait").rglob(".partial*"), *project.glob(".plait/store/launches/*")]


@pytest.mark.long
def test_no_metric_is_lost_while_the_tracking_server_is_down(
    joined, project, start_plait, monkeypatch, capsys
):
    gates = Gates(project)
    gates.shut(2, 6, 8)
    with postgres_server() as database, mlflow_server(database.uri) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
        mlflow, run = open_client(server.uri), [*TINY, *gates.overrides]
        driver = start_plait("run", *run, "hydra.run.dir=out", env=joined)
        gates.reached(2, driver)
        (run_id,) = (found.info.run_id for found in all_runs(mlflow))

        database.stop(gently=signal.SIGINT)
        gates.open(2)
        gates.reached(6, driver)
        assert "does not answer" in driver.stderr.readline()
        database.start()
        assert "answers again" in driver.stderr.readline()
        wait_for(lambda: len(losses(mlflow, run_id)) >= 6)  # Training does not wait for a gate.

        server.stop()
        gates.open(6)
        gates.open(8)
        complaints = driver.communicate()[1]
        assert driver.returncode == 0 and "the next launch delivers it" in complaints, complaints

        server.start()
        assert mlflow.get_run(run_id).info.status == "RUNNING"
        assert main(["run", *run]) == 0
        assert "delivered the log" in capsys.readouterr().err
        expected = series(run_inline(*run), "train/loss")
        assert losses(mlflow, run_id) == list(expected.items()) and len(expected) == 10
        late, result = mlflow.get_run(run_id), json.loads((project / "out/result.json").read_text())
        assert late.info.status == "FINISHED"
        assert result["metrics"].items() <= late.data.metrics.items()
        assert "result.json" in [file.path for file in mlflow.list_artifacts(run_id)]
        assert not list(project.glob(".plait/store/spool/*/*"))

        wrong = re.sub(r":\w+@", ":not-the-password@", database.uri)
        with pytest.raises(InputError, match=r"mlflow:\*\*\*@.*authentication failed"):
            open_client(wrong)


@pytest.mark.parametrize("scheme", ["http", "postgresql+psycopg2"])
def test_a_tracking_store_that_is_down_from_the_start_is_refused(folder, scheme):
    with pytest.raises(
        InputError, match=r"tracking.uri: cannot use MLflow at .*me:\*\*\*@.*refused"
    ):
        open_client(f"{scheme}://me:hunter2@127.0.0.1:{free_port()}")


@pytest.mark.long
def test_launches_at_once_on_a_new_home_all_succeed_and_share_their_work(
    joined, folder, start_plait
):
    drivers = [
        start_plait("run", *TINY, f"seed={seed}", f"hydra.run.dir=out{n}", env=joined)
        for n, seed in enumerate((1, 1, 2))
    ]
    for driver in drivers:
        complaints = driver.communicate()[1]
        assert driver.returncode == 0, complaints
    results = [json.loads((folder / f"out{n}/result.json").read_text()) for n in range(3)]
    states = {name: [r["steps"][name]["state"] for r in results] for name in ("data", "train")}
    assert sorted(states["data"]) == ["cached", "cached", "ran"]
    assert sorted(states["train"][:2]) == ["cached", "ran"] and states["train"][2] == "ran"
    assert results[0]["metrics"] == results[1]["metrics"] != results[2]["metrics"]
    assert [run.info.status for run in all_runs(open_client(tracking_uri()))] == ["FINISHED"] * 3
