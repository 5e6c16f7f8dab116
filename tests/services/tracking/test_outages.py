"""A real MLflow server, behind a proxy that makes it busy, slow or unreachable."""

import json
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

import plait
from plait.cli import main
from plait.errors import InputError, PlaitError
from plait.pipelines.store.formats import read_json, write_json
from plait.services.tracking import client as client_module
from plait.services.tracking import outages
from plait.services.tracking.client import TIMEOUT_VARIABLE, open_client
from tests.launching import TINY, run_inline, series
from tests.pipelines.models.test_weights import LORA, save_base
from tests.servers import faulty_proxy, mlflow_server

RUN = [*TINY, "cluster=none"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, _empty_database):
    database = shutil.copy(_empty_database, tmp_path_factory.mktemp("server"))
    with mlflow_server(f"sqlite:///{database}") as server:
        yield server


@pytest.fixture
def proxy(server, folder, monkeypatch):
    monkeypatch.setattr(outages, "_SHORTEST_BACKOFF", 0.01)
    with faulty_proxy(server.uri) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.uri)
        yield proxy


@pytest.fixture
def mlflow(server, folder):
    return open_client(server.uri)


def continuation(uri):
    import mlflow.pyfunc

    model = mlflow.pyfunc.load_model(uri)
    return model.predict(model.input_example, {"max_tokens": 4})


@pytest.mark.long
def test_nothing_is_lost_to_408_429_or_5xx(proxy, mlflow):
    answers, asked = [408, 429, 500, 502, 503, 504, 507], Counter()

    def busy(method, path):
        """Each endpoint but the one that shows that the server is up."""
        endpoint = "artifacts" if "mlflow-artifacts" in path else path.partition("?")[0]
        asked[endpoint] += 1
        turns = answers[: 1 if "experiments/search" in path else None]
        return turns[asked[endpoint] - 1] if asked[endpoint] <= len(turns) else None

    proxy.fault = busy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outages, "_LONGEST_BACKOFF", 0.01)
        patch.setattr(outages, "PATIENCE_SECONDS", 300)  # Logging a model takes many endpoints.
        run = plait.run([*RUN, "tracking.experiment=busy", "tracking.register_as=busy"])["run_id"]
    proxy.fault = lambda method, path: None
    logged = {point.step: point.value for point in mlflow.get_metric_history(run, "train/loss")}
    assert logged == series(run_inline(*TINY), "train/loss")
    assert mlflow.get_run(run).info.status == "FINISHED"
    assert [version.run_id for version in mlflow.search_model_versions("name = 'busy'")] == [run]
    assert continuation("models:/busy/1")


def test_a_refusal_is_an_error_and_is_not_kept(proxy, folder):
    proxy.fault = lambda method, path: 413 if path.endswith("model.safetensors") else None
    with pytest.raises(PlaitError, match="413"):
        plait.run([*RUN, "tracking.register_as=refused"])
    assert not list(folder.glob(".plait/store/spool/*/*"))
    assert not open_client(proxy.uri).search_model_versions("name = 'refused'")


def test_a_registration_that_must_wait_fails_the_command_and_is_made_later(
    proxy, mlflow, folder, monkeypatch, capsys
):
    def go_down(method, path):
        if path.endswith("result.json"):
            proxy.fault = lambda method, path: 503

    proxy.fault = go_down
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.1)
    assert main(["run", *RUN, "tracking.register_as=late", "hydra.run.dir=out"]) == 1
    assert "not yet registered as 'late'" in capsys.readouterr().err
    run = json.loads((folder / "out/result.json").read_text())["run_id"]
    assert main(["cache", "prune", "--all"]) == 0

    proxy.fault = lambda method, path: None
    plait.run([*RUN, "seed=1", "tracking.log_model=false"])
    assert [version.run_id for version in mlflow.search_model_versions("name = 'late'")] == [run]
    assert mlflow.get_run(run).info.status == "FINISHED" and continuation("models:/late/1")


def test_metrics_do_not_wait_for_artifacts(proxy, mlflow, folder, monkeypatch):
    proxy.fault = lambda method, path: 500 if "mlflow-artifacts" in path else None
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.1)
    result = plait.run(RUN)
    run = mlflow.get_run(result["run_id"])
    assert run.info.status == "FINISHED" and result["metrics"].items() <= run.data.metrics.items()
    assert len(list(folder.glob(".plait/store/spool/*/*"))) == 1


def test_weights_may_take_longer_than_other_calls(proxy, monkeypatch):
    uploads = []

    def slow(method, path):
        if method == "PUT" and path.endswith("model.safetensors"):
            uploads.append(time.sleep(4))

    proxy.fault = slow
    monkeypatch.setenv(TIMEOUT_VARIABLE, "3")
    run = plait.run([*RUN, "tracking.checkpoint_gb=0"])["run_id"]
    monkeypatch.setenv(TIMEOUT_VARIABLE, "20")
    assert len(uploads) == 1 and continuation(f"runs:/{run}/model")


@pytest.mark.long
def test_each_model_stands_alone_and_one_that_points_to_another_still_loads(proxy, server, mlflow):
    def files(run):
        (output,) = mlflow.get_run(run).outputs.model_outputs
        (found,) = server.artifacts.glob(f"*/models/{output.model_id}/artifacts")
        return Path(found)

    run = [*RUN, "tracking.register_as=alone"]
    first, second = (plait.run(run)["run_id"] for _ in range(2))
    expected = continuation(f"runs:/{first}/model")
    mlflow.delete_run(first)
    shutil.rmtree(files(first))
    assert continuation(f"runs:/{second}/model") == expected
    third = plait.run(run)["run_id"]
    assert continuation("models:/alone/2") == expected

    usage = files(third) / "usage.json"
    write_json(usage, read_json(usage) | {"weights": f"runs:/{second}/model"})
    (files(third) / "model.safetensors").unlink()
    assert continuation(f"runs:/{third}/model") == expected


def test_a_sweep_uploads_its_best_trials_model_alone_with_its_base(proxy, mlflow, folder):
    save_base(folder)
    sweep = plait.run([*LORA, "cluster=none", "optimizer.lr=1e-5,1e-2"], multirun=True)
    best = min(sweep["trials"], key=lambda trial: trial["metrics"]["validation/loss"])
    runs = [trial["run_id"] for trial in sweep["trials"]]
    logged = [run for run in runs if mlflow.get_run(run).outputs.model_outputs]
    assert logged == [best["run_id"]]
    shutil.rmtree(folder / ".plait/store")
    shutil.rmtree(folder / "base")
    assert continuation(f"runs:/{best['run_id']}/model")


def test_an_s3_artifact_root_without_boto3_is_refused_before_any_step(proxy, mlflow, monkeypatch):
    mlflow.create_experiment("on-s3", "s3://plait/artifacts")
    monkeypatch.setattr(client_module, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"(?s)takes boto3.*plait\[s3\]"):
        plait.run([*RUN, "tracking.experiment=on-s3"])
    assert not list(Path().glob(".plait/store/artifacts/*"))


def test_a_run_works_from_a_laptop_that_has_only_the_tracking_uri(
    proxy, mlflow, folder, monkeypatch, capsys
):
    def generated(reference):
        assert main(["generate", reference, "--max-tokens=9"]) == 0
        return capsys.readouterr().out

    def weights(result):
        return Path(result["steps"]["train"]["path"], "model.safetensors").read_bytes()

    recipe = [*RUN, "train.schedule.steps=14", "model.dropout=0.1"]
    whole = weights(plait.run([*recipe, "train.steps=14", "tracking.log_model=false"]))
    run = plait.run([*recipe, "name=travels", "tracking.register_as=travels"])["run_id"]
    light = plait.run([*recipe, "tracking.checkpoint_gb=0"])["run_id"]
    expected = generated(run)
    mlflow.set_registered_model_alias("travels", "champion", "1")
    (model,) = mlflow.get_run(run).outputs.model_outputs
    assert "validation/loss" in {m.key for m in mlflow.get_logged_model(model.model_id).metrics}
    assert len(mlflow.get_metric_history(run, "validation/loss")) <= 3

    shutil.rmtree(folder / ".plait")
    monkeypatch.setenv("PLAIT_HOME", str(folder / "laptop"))
    uris = ("models:/travels/1", "models:/travels@champion", f"models:/{model.model_id}")
    for reference in ("travels", f"{run}@last", f"runs:/{run}/model", *uris):
        assert generated(reference) == expected
    assert main(["export", run, "--format=torch", "--out=exported"]) == 0
    resumed = plait.run([*recipe, "train.steps=14", f"checkpoint.resume={run}"])
    assert weights(resumed) == whole
    assert mlflow.get_run(resumed["run_id"]).data.tags["plait.resumed_from"] == run
    with pytest.raises(
        InputError, match=f"(?s)does not have that checkpoint.*model.source={light}"
    ):
        plait.run([*recipe, "train.steps=14", f"checkpoint.resume={light}"])
    assert main(["cache", "prune", "--all"]) == 0
    scored = plait.run(
        ["evaluate_lm", "data.path=text.txt", "cluster=none", f"model.source={light}"]
    )
    assert scored["metrics"]["trained_on/count"] > 0
    assert main(["runs", "delete", light]) == 0
    assert mlflow.get_run(light).info.lifecycle_stage == "deleted"
