"""Runs as a colleague meets them: in the dashboard, relaunched, compared, loaded and served.

All tests share one project, one set of runs and one server.
"""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

import plait
from plait.cli import main
from plait.errors import InputError
from plait.services.loopback import HOST
from plait.services.tracking.client import open_client
from plait.services.tracking.dashboard import landing_page, serving
from tests.conftest import ROOT
from tests.launching import (
    AWKWARD_LABELS,
    TEXT,
    TINY,
    TOPICS,
    logged_folder,
    states,
    wait_for,
    write_topics,
)
from tests.ports import free_port
from tests.servers import chromium_page

QUICKSTART = [
    *TINY[1:],
    "generate.max_tokens=12",
    "generate.temperature=0",
    "generate.prompts=[the]",
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, _empty_database, ray_cluster):
    folder = tmp_path_factory.mktemp("review")
    (folder / ".plait").mkdir()
    uri = f"sqlite:///{shutil.copy(_empty_database, folder / '.plait' / 'mlflow.db')}"
    (folder / "text.txt").write_text(TEXT)
    write_topics(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PLAIT_HOME", str(folder / ".plait"))
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.delenv("PLAIT_STORE", raising=False)
        patch.setattr(sys, "path", list(sys.path))
        grid = [*TINY, "optimizer.lr=1e-3,3e-2", "seed=1,2", "tracking.register_as=swept"]
        yield SimpleNamespace(
            uri=uri,
            client=open_client(uri),
            quickstart=plait.run([*QUICKSTART, "optimizer.lr=0.03"]),
            classifier=plait.run([*TOPICS, "tracking.register_as=topics"]),
            sweep=plait.run(grid, multirun=True),
        )


@pytest.fixture(scope="module")
def server(runs):
    with serving(runs.uri, free_port()) as dashboard:
        yield dashboard.address


def answer(url, body=None):
    """None while nothing listens there."""
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read() or True
    except urllib.error.URLError as error:
        if not isinstance(error.reason, ConnectionRefusedError):
            raise
        return None


def load(uri):
    import mlflow.pyfunc

    return mlflow.pyfunc.load_model(uri)


def sample_of(result):
    return json.loads(Path(result["steps"]["sample"]["path"], "samples.json").read_text())[0][
        "text"
    ]


def relaunch(capsys, result, *overrides):
    assert main(["run", "--from", result["run_id"], *overrides]) == 0
    printed = capsys.readouterr().out
    return json.loads(Path(re.search(r"result +(.*)", printed)[1]).read_text()), printed


def test_a_run_says_what_it_was(runs):
    run = runs.client.get_run(runs.quickstart["run_id"])
    perplexity = runs.quickstart["metrics"]["validation/perplexity"]
    assert run.info.run_name.startswith("quickstart ")
    assert " lr=0.03 " in run.info.run_name
    assert f"perplexity {perplexity:.4g} (" in run.data.tags["mlflow.note.content"]
    assert {"optimizer.lr", "model.width", "seed", "data.path"} <= run.data.params.keys()
    assert len(run.data.params) < 50
    charted = ("loss", "lr", "gradient_norm", "tokens_per_second", "memory_gb", "cpu_percent")
    for name in charted:
        assert len(runs.client.get_metric_history(run.info.run_id, f"train/{name}")) >= 10

    trial = runs.client.get_run(runs.sweep["trials"][-1]["run_id"])
    assert trial.info.run_name == "lr=0.03 seed=2 char_lm"
    ours, theirs = (
        {used.dataset.name: used.dataset.digest for used in r.inputs.dataset_inputs}
        for r in (run, trial)
    )
    assert ours == theirs
    assert ours["text.txt (train)"] != ours["text.txt (validation)"]


def test_a_language_model_continues_text_as_the_sample_step_did(runs):
    model = load(f"runs:/{runs.quickstart['run_id']}/model")
    assert model.predict(["the"], {"max_tokens": 12}) == [sample_of(runs.quickstart)]
    drawn = [model.predict(model.input_example, {"temperature": 2.0, "seed": s}) for s in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


def test_a_classifier_is_served_from_the_registry_and_scores_as_it_did(runs, tmp_path):
    from plait.pipelines.data.storage import read_rows

    rows = list(read_rows(Path(runs.classifier["steps"]["data"]["path"], "validation.arrow")))
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/topics/1"]
    command += ["--env-manager", "local", "--host", HOST, "--port", str(port)]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.Popen(command, env={**os.environ, "PATH": path}, start_new_session=True)
    try:
        wait_for(lambda: process.poll() is not None or answer(f"http://{HOST}:{port}/ping"))
        body = json.dumps({"inputs": [row["text"] for row in rows]}).encode()
        found = json.loads(answer(f"http://{HOST}:{port}/invocations", body))["predictions"]
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    pairs = [(AWKWARD_LABELS[row["label"]], one) for row, one in zip(rows, found, strict=True)]
    metrics = runs.classifier["metrics"]
    accuracy = sum(one["label"] == label for label, one in pairs) / len(pairs)
    assert accuracy == pytest.approx(metrics["validation/accuracy"])
    loss = -sum(math.log(one["probabilities"][label]) for label, one in pairs) / len(pairs)
    assert loss == pytest.approx(metrics["validation/loss"], rel=1e-5)
    with pytest.raises(InputError, match="has 300 tokens, but the model takes 64"):
        load("models:/topics/1").predict(["123" * 100])


def test_a_sweep_registers_its_best_setting_alone(runs):
    (version,) = runs.client.search_model_versions("name = 'swept'")
    assert version.run_id == runs.sweep["ranking"][0]["run_ids"][0]


def test_a_cached_rerun_stays_light_and_copies_no_weights(runs):
    script = (
        "import plait, sys; run = plait.run(sys.argv[1:])['run_id'];"
        "print(run, *{'torch', 'ray', 'matplotlib', 'jax'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, *TOPICS, "tracking.register_as=topics"]
    run_id, *heavy = subprocess.check_output(command, text=True).split()
    assert heavy == []
    logged = logged_folder(runs.client, run_id) / "model.safetensors"
    assert logged.samefile(Path(runs.classifier["steps"]["train"]["path"], "model.safetensors"))
    assert load(f"runs:/{run_id}/model").predict(["123 123 123"])["label"].tolist() == ["=1+1"]
    assert len(runs.client.search_model_versions("name = 'topics'")) == 1


def test_a_relaunch_takes_overrides_and_tells_what_has_changed(runs, capsys):
    same, printed = relaunch(capsys, runs.quickstart)
    assert set(states(same).values()) == {"cached"}
    assert "the code, versions and data are the same" in printed
    assert (
        runs.client.get_run(same["run_id"]).data.tags["plait.relaunch_of"]
        == (runs.quickstart["run_id"])
    )
    first, *_, last = runs.sweep["trials"]
    moved, _ = relaunch(capsys, first, "optimizer.lr=3e-2", "seed=2", "backend=cpu")
    assert moved["metrics"] == last["metrics"]

    Path("text.txt").write_text(TEXT.replace("fox", "cat"))
    try:
        changed, printed = relaunch(capsys, first)
    finally:
        Path("text.txt").write_text(TEXT)
    assert re.search(r"data: data.path was \w{12}, and is \w{12}", printed)
    assert main(["compare", first["run_id"], changed["run_id"]]) == 0
    assert "they scored different data" in capsys.readouterr().out


def test_a_relaunch_pins_resolvers_and_asks_for_credentials_again(runs, capsys, monkeypatch):
    monkeypatch.setenv("GREETING", r"\${not.a.key}")
    secret = "name='https://me:hunter2hunter2@example.invalid'"
    hidden = plait.run([*TINY, "optimizer.lr=1e-3", "seed=1", secret])
    assert main(["run", "--from", hidden["run_id"]]) == 2
    assert "name: held a credential" in capsys.readouterr().err
    greeted, _ = relaunch(capsys, hidden, "name=${oc.env:GREETING}")
    monkeypatch.delenv("GREETING")
    again, _ = relaunch(capsys, greeted)
    manifest = OmegaConf.load(runs.client.download_artifacts(again["run_id"], "manifest.yaml"))
    assert manifest.name == r"\${not.a.key}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --from 12ab", "there is no run 12ab"),
        (f"compare {'0' * 32} {{run}}", "there is no run 0000"),
        ("run --from {sweep}", "name one of its trials"),
        ("run --from {run} experiment=digits", "leave out --from"),
        ("run --from {run} optimizer.rl=1", "optimizer.rl: unknown key"),
    ],
)
def test_mistakes_are_refused(runs, capsys, arguments, message):
    ids = {"run": runs.quickstart["run_id"], "sweep": runs.sweep["run_id"]}
    assert main(arguments.format(**ids).split()) == 2
    assert message in capsys.readouterr().err


def test_compare_shows_what_differs_and_whether_it_is_noise(runs, capsys):
    slow, _, fast, _ = (trial["run_id"] for trial in runs.sweep["trials"])
    for first, second, expected in (
        (slow, fast, r"(?s)optimizer.lr +0.001 +0.03\n\n.*is paired.*loss +-[^\n]*exceeds the"),
        (slow, slow, r"(?s)settings are the same.*loss +\+0 [^\n]*1.000 +within the noise"),
        (slow, runs.quickstart["run_id"], r"(?s)unpaired.*only bits per byte.*p\n\S*bits_per_byte"),
    ):
        assert main(["compare", first, second]) == 0
        assert re.search(expected, capsys.readouterr().out)


@pytest.fixture
def page(server):
    with chromium_page(server) as page:
        yield page


def test_the_dashboard_renders_charts_and_pictures(runs, server, page):
    def visit(result, tab):
        page.goto("about:blank")  # A change of the fragment alone keeps the selected artifact.
        page.goto(f"{table}/{result['run_id']}/{tab}?{layout}")

    def artifact(result, path, selector):
        visit(result, f"artifacts/{path}")
        frame = page.frame_locator("iframe#html")
        frame.locator(selector).first.wait_for()
        assert frame.locator("script").count() == 0
        return frame

    table, _, layout = (server + landing_page(runs.uri)).partition("?")
    page.goto(f"{table}?{layout}")
    page.get_by_text("char_lm sweep over lr, seed").first.wait_for()

    visit(runs.quickstart, "")
    page.get_by_text("95% bootstrap intervals").first.wait_for()
    visit(runs.quickstart, "model-metrics")
    page.locator(".js-plotly-plot path.js-line").first.wait_for(state="attached")
    frame = artifact(runs.quickstart, "pipeline.html", "g.ran")
    assert frame.locator("g.ran").count() == len(runs.quickstart["steps"])
    frame = artifact(runs.quickstart, "model.html", "details summary")
    assert "attention.sdpa" in frame.locator("body").text_content()
    visit(runs.quickstart, "artifacts/sample/samples.txt")
    page.get_by_text("the" + sample_of(runs.quickstart).split("\n")[0]).first.wait_for()

    frame = artifact(runs.classifier, "bench/classifier.html", "table.matrix")
    assert tuple(frame.locator("th[scope=row]").all_inner_texts()) == AWKWARD_LABELS

    frame = artifact(runs.sweep, "leaderboard.html", "[id^=curve-]")
    assert frame.locator("[id^=curve-]").count() == frame.locator("[id^=band-]").count() == 4
    assert frame.locator("[id^=curve-]").first.bounding_box()["width"] > 100
