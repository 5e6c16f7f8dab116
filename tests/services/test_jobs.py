"""Jobs and joined clusters, on real Ray nodes with token auth."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
from omegaconf import OmegaConf

from plait.api.composition import App
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.store import store_at
from plait.services.cluster import auth_token
from plait.services.jobs import package
from plait.services.jobs.submission import Submission
from plait.services.tracking.client import open_client, tracking_uri
from tests.cluster import Cluster
from tests.gates import Gates
from tests.launching import TEXT, TINY, wait_for
from tests.ports import free_port
from tests.servers import s3_server

STEP = """
import os
import plait
from wording import shout

@plait.step("my.leak")
class Leak(plait.Step):
    text: str
    database: str
    login: str

    def run(self, context):
        said = f"{shout(self.text)} {self.database} {self.login} {os.environ['NODE_API_KEY']}"
        print(said)
        context.record(said=said)
        context.attachment("seen.txt").write_text(shout(self.text))
"""
PLAIN_STEP = """
import plait

@plait.step("my.plain")
class Plain(plait.Step):
    path: str = ""

    def run(self, context):
        context.report({"done": 1})
"""
WATCHING_STEP = """
import json, os, pathlib
import plait

@plait.step("my.watch")
class Watch(plait.Step):
    prompt: str
    given: dict

    def run(self, context):
        print(self.given, os.environ["HF_TOKEN"])
        context.record(**self.given)
        token = pathlib.Path(os.environ["RAY_AUTH_TOKEN_PATH"])
        files = (f for f in pathlib.Path().rglob("*.*") if f.is_file() and f.suffix != ".pyc")
        seen = {
            "token": [path.stat().st_mode & 0o777 for path in (token, token.parent)],
            "folder": os.stat(".").st_mode & 0o777,
            "files": sorted(str(f) for f in files if not str(f).startswith((".", "outputs"))),
            "hub": os.environ["HF_TOKEN"].startswith("made-up"),
        }
        (context.output / "seen").write_text(json.dumps(seen))
"""
PRIVATE_ROW = "the patient has a made up illness."
VARIABLES = {"HF_TOKEN": "made-up-hub-login", "CLOUD": "q8Zr/T1mmade0up+Kk7w/Yb3xNotAKey9Lw2c"}
SETTINGS = {
    "slack_token": "made-up-for-slack",
    "openai_key": "made-up-for-openai",
    "headers.Authorization": "Bearer made-up-for-a-header",
}
NODE_KEY = "only-the-nodes-know-this"


@pytest.fixture(scope="module")
def s3():
    with s3_server() as env:
        yield env


@pytest.fixture(scope="module")
def _cluster():
    """Its head runs drivers alone, so steps run from another node's copy of a job's files."""
    with Cluster(cpus=0, env={"NODE_API_KEY": NODE_KEY}) as cluster:
        cluster.add_node(cpus=2)
        yield cluster


@pytest.fixture
def cluster(_cluster, project, monkeypatch):
    for name, value in {**_cluster.env, "RAY_API_SERVER_ADDRESS": _cluster.url}.items():
        monkeypatch.setenv(name, value)
    return _cluster


@pytest.fixture
def plait(capfd):
    def command(*arguments, status=0):
        capfd.readouterr()
        ended, said = main(arguments), "".join(capfd.readouterr())
        assert ended == status, said
        return said

    return command


@pytest.fixture
def plain(project):
    """A manifest of one quick step."""
    (project / "plain.py").write_text(PLAIN_STEP)
    (project / "conf").mkdir()
    manifest = {"imports": ["plain"], "steps": {"only": {"op": "my.plain"}}}
    (project / "conf" / "plain.yaml").write_text(json.dumps(manifest))
    return ["--config-name=plain"]


def test_a_job_gets_its_files_and_overrides_and_leaks_no_credential(
    cluster, s3, project, plait, monkeypatch
):
    for name, text in {
        ".gitignore": "data/\n*.py\n",
        "data/my train.txt": TEXT,
        "data/unused.txt": "",
        "conf/data/mine.yaml": "path: data/my train.txt\n",
        "lib/leak.py": STEP,
        "lib/wording.py": "shout = str.upper\n",
    }.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    secrets = {"LOGIN": "k3J9-x81Lq0-77ab2", "DB": "postgresql://me:open-sesame@db/x"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    overrides = [o for o in TINY if not o.startswith("data.")] + [
        *("data=mine", "imports=[lib/leak.py]", "seed=3", "store=s3://plait/job"),
        "+steps.leak.op=my.leak",
        """+steps.leak.config.text="it's [a, b] \\"c\\" $HOME; ${seed}\"""",
        "+steps.leak.config.database=${oc.env:DB}",
        "+steps.leak.config.login=${oc.env:LOGIN}",
    ]
    monkeypatch.setattr(package, "MAX_BYTES", len(TEXT))  # So the text goes by way of the store.
    monkeypatch.setenv("PLAIT_USER", "ada")
    log = plait("submit", *overrides, *(f"--env={name}" for name in (*s3, *secrets)))
    assert "uploading 2.6 KiB to s3://plait/job" in log

    assert "with 4 file(s)" in log and "[train] ran" in log and log.endswith("SUCCEEDED\n")
    assert """IT'S [A, B] "C" $HOME; 3 postgresql://me:***@db/x *** ***""" in log
    name, run_id = (re.search(p, log)[1] for p in (r"submitted (\S+)", r"run id +(\w+)"))
    assert re.search(
        rf"{name} +SUCCEEDED .* plait run {re.escape(shlex.join(overrides))}", plait("jobs")
    )
    assert "[train] ran" in plait("jobs", "logs", name)
    (job,) = (job for job in json.loads(plait("jobs", "list", "--json")) if job["id"] == name)
    assert (job["user"], job["name"], job["run_ids"]) == ("ada", "char_lm", [run_id])
    monkeypatch.setenv("PLAIT_USER", "bob")
    assert f"{name} is ada's" in plait("jobs", "stop", name, status=2)

    # The job shares this PLAIT_HOME, so the run is where a local one would be.
    mlflow = open_client(tracking_uri())
    run = mlflow.get_run(run_id)
    assert (run.info.status, run.info.user_id, run.data.tags["plait.job"]) == (
        "FINISHED",
        "ada",
        name,
    )
    logged = OmegaConf.load(mlflow.download_artifacts(run_id, "manifest.yaml"))
    local = App().compose(overrides).values
    assert logged.steps.leak.config.text == local["steps"]["leak"]["config"]["text"]
    assert OmegaConf.to_container(logged.data, resolve=True) == local["data"]
    assert Path(mlflow.download_artifacts(run_id, "leak/seen.txt")).read_text().startswith("IT'S")

    volume = store_at("s3://plait").volume
    for stored in volume.sizes("job"):
        volume.download(f"job/{stored}", project / ".plait" / "copy" / stored)
    written = [*(project / ".plait").rglob("*"), *cluster.folder.rglob("outputs/**/*")]
    written += cluster.folder.rglob("job-driver-*.log")
    everything = b"".join(file.read_bytes() for file in written if file.is_file())
    assert b"me:***@db" in everything
    for secret in ("open-sesame", secrets["LOGIN"], NODE_KEY, s3["AWS_SECRET_ACCESS_KEY"]):
        assert secret.encode() not in everything


def readable_by_others(folder):
    """The files below `folder` that a user who can enter it can read."""
    for path in folder.iterdir():
        if path.is_symlink():
            continue
        if path.is_dir() and path.stat().st_mode & 0o011:
            yield from readable_by_others(path)
        elif path.is_file() and path.stat().st_mode & 0o044:
            yield path


def contents(files):
    return b"\n".join(file.read_bytes() for file in files if file.is_file())


def test_a_run_that_is_launched_submitted_and_reviewed_shows_nothing_private(
    cluster, folder, plait, start_plait, monkeypatch, _empty_database, tmp_path_factory
):
    shutil.rmtree(folder / ".plait")
    database = shutil.copy(_empty_database, tmp_path_factory.mktemp("tracking"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    subprocess.run(["git", "init", "--quiet"], check=True)
    (folder / "watch.py").write_text(WATCHING_STEP)
    unread = ("conf/.env", "data/.env", "server.pem", "diary.txt")
    for name in (*unread, "data/private.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch(0o600)
        (folder / name).write_text(f"{PRIVATE_ROW}\n{TEXT}")
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    overrides = [*TINY, "train.steps=2", "data.path=data", "imports=[watch.py]"]
    overrides += ["+steps.watch={op:my.watch,config:{prompt:diary.txt}}"]
    overrides += ["+steps.watch.config.given.cloud=${oc.env:CLOUD}"]
    typed = [f"+steps.watch.config.given.{key}='{value}'" for key, value in SETTINGS.items()]

    def watched(said):
        result = store_at().volume.read(f"runs/{re.search(r'run id +([0-9a-f]+)', said)[1]}.json")
        return result["run_id"], json.loads(
            Path(result["steps"]["watch"]["path"], "seen").read_text()
        )

    launch = start_plait("run", *overrides, *typed, "+steps.watch.config.given.password=84736251")
    launched = "".join(launch.communicate())
    assert launch.returncode == 0, launched
    local_run, seen = watched(launched)
    assert seen["token"] == [0o600, 0o700] and seen["hub"]

    submitted = plait("submit", *overrides, *(f"--env={name}" for name in VARIABLES))
    job_run, seen = watched(submitted)
    assert seen["folder"] == 0o700 and seen["hub"]
    sent = re.findall(r"sending (\w\S*)", submitted)
    assert sorted(sent) == seen["files"] == ["data/private.txt", "watch.py"]

    dashboard = start_plait("ui", "--no-browser", f"--port={(port := free_port())}")
    address = next(line for line in dashboard.stdout if "http://" in line).split()[3].split("/#")[0]
    try:
        processes = psutil.Process(dashboard.pid).children(recursive=True)
        commands = [word for process in processes for word in process.cmdline()]
        assert not [word for word in commands if database in word or address[-16:] in word]
        sockets = [c for process in processes for c in process.net_connections("inet")]
        assert not [c for c in sockets if c.status == psutil.CONN_LISTEN]
        web = requests.Session()
        web.trust_env = False
        delete, run = "api/2.0/mlflow/runs/delete", {"run_id": job_run}
        assert web.post(f"http://127.0.0.1:{port}/{delete}", json=run).status_code == 403
        elsewhere = {"Origin": f"http://127.0.0.1:{port + 1}"}
        assert web.post(f"{address}/{delete}", json=run, headers=elsewhere).status_code == 403
        reviewed = "".join(
            web.get(f"{address}/{page}", params={"run_id": id, "path": "manifest.yaml"}).text
            for id in (local_run, job_run)
            for page in ("api/2.0/mlflow/runs/get", "get-artifact")
        )
    finally:
        dashboard.terminate()
        dashboard.wait()
    assert reviewed.count('"active"') == 2 and reviewed.count("cloud: ${oc.env:CLOUD}") == 2

    token = {"Authorization": f"Bearer {auth_token()}"}
    listed = web.get(f"{cluster.url}/api/jobs/", headers=token).text
    assert "PLAIT_VARIABLES_KEY" in listed
    added = subprocess.check_output(["git", "add", "--all", "--dry-run"], text=True)
    assert not re.search(r"\.plait|outputs", added)
    public = [*readable_by_others(folder), *readable_by_others(cluster.folder / "ray")]
    logged = [Path(database), *(folder / ".plait" / "mlruns").rglob("*")]
    shown = {
        "another user": contents(public),
        "MLflow": contents(logged) + reviewed.encode(),
        "the job list": listed.encode(),
        "the terminal": (launched + submitted).encode(),
    }
    own = contents([*folder.glob(".plait/**/*"), *folder.glob("outputs/**/*")])
    assert PRIVATE_ROW.encode() in own
    assert [where for where, text in shown.items() if PRIVATE_ROW.encode() in text] == []
    for secret in (*VARIABLES.values(), *(v.split()[-1] for v in SETTINGS.values()), "84736251"):
        everywhere = {**shown, "the store or Hydra's folder": own}
        assert [where for where, text in everywhere.items() if secret.encode() in text] == []


@pytest.mark.long
def test_a_stopped_sweep_saves_and_ends_killed(cluster, project, plait, start_plait, mlflow):
    (gates := Gates(project)).shut(4)
    said = plait(
        "submit", "--no-wait", "-m", *TINY, "train.steps=9999", *gates.overrides, "seed=1,2"
    )
    name = re.search(r"submitted (\S+)", said)[1]
    gates.reached(4)
    wait_for(lambda: " 1/9" in plait("jobs", "logs", name))
    stopping = start_plait("jobs", "stop", name)
    wait_for(lambda: "saving a checkpoint first" in plait("jobs", "logs", name))
    gates.open(4)
    assert stopping.communicate()[0] == f"{name}: STOPPED\n"
    runs = mlflow.search_runs([mlflow.get_experiment_by_name("plait").experiment_id])
    assert [run.info.status for run in runs] == ["KILLED"] * 3
    assert "saved update" in plait("jobs", "logs", "-f", name, status=143)


@pytest.mark.long
def test_rays_own_submission_works_unless_its_results_would_vanish(cluster, project, plain):
    def submit(*variables):
        ray = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", "--working-dir=."]
        command = [*ray, "--", *variables, "python", "-m", "plait", "run", *plain]
        return subprocess.run(command, capture_output=True, text=True)

    refused = submit()
    assert refused.returncode and "store: the store is in the job's working dir" in refused.stdout
    done = submit(f"PLAIT_HOME={project}/.plait")
    assert done.returncode == 0 and "[only] ran" in done.stdout, done.stdout + done.stderr


@pytest.mark.long
def test_a_job_starts_from_an_experiments_file_or_from_a_run(cluster, project, plait):
    (project / "mine.yaml").write_text("# @package _global_\ndefaults: [char_lm]\nname: mine\n")
    assert "mine: finished" in plait("submit", "mine.yaml", *TINY[1:])
    said = plait("submit", "--from", "mine", "train.steps=12", "checkpoint.resume=last")
    assert "[tokens] cached" in said and "going on from update 10" in said


def test_what_a_cluster_cannot_do_is_refused_by_name(cluster, project, plain, plait, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    said = plait("run", *plain, "+steps.only.resources.gpus=1", status=2)
    assert "steps.only (my.plain): needs 1 CPU, 1 GPU on one node" in said

    # Each process has another file or folder at such a path, as each machine has its own disk.
    with (project / "text.txt").open() as file:
        own = f"/proc/self/fd/{file.fileno()}"
        said = plait("run", *plain, f"+steps.only.config.path={own}", status=2)
    assert re.search(rf"my.plain\): node \w+ at 127.0.0.1 does not have the driver's {own}", said)
    descriptor = os.open(project, os.O_RDONLY)
    said = plait("run", *plain, f"+store=/proc/self/fd/{descriptor}/store", status=2)
    os.close(descriptor)
    assert re.search(r"store: node \w+ at 127.0.0.1 cannot use /proc/self", said)

    monkeypatch.setattr("plait.services.versions.plait_digest", lambda: "0" * 64)
    said = plait("run", *plain, status=2)
    assert re.search(r"node .* has Plait .*, but the driver has \S+ \(code 00000000\)", said)
    assert "on all nodes, pip install 'plait @ file:" in said


def test_a_node_that_the_autoscaler_may_bring_is_waited_for(cluster, plain, start_plait):
    cluster.promise({"CPU": 1, "licence": 1})
    wanting = "+steps.only.resources.custom.licence=1"
    run = start_plait("run", *plain, wanting, env={"RAY_ADDRESS": cluster.address})
    waiting = "[only] waiting for the cluster to grow: needs 1 x 1 CPU, 1 licence\n"
    assert waiting in iter(run.stdout.readline, "")
    cluster.add_node(resources={"licence": 1})
    assert wait_for(lambda: run.poll() is not None) and run.returncode == 0, run.communicate()


def test_submissions_that_are_refused_before_anything_is_sent(
    cluster, project, plait, monkeypatch, tmp_path_factory
):
    (outside := tmp_path_factory.mktemp("outside") / "far.txt").write_text(TEXT)
    saving = "+steps.save={op:train.checkpoint.save,in:{model:train},config:{dir:kept}}"
    before = plait("jobs", "list")
    for arguments, words in {
        ("train.stpes=3",): "did you mean 'steps'",
        ("-m", "model.heads=2,3"): "model.heads=3",
        (f"data.path={os.path.relpath(outside)}",): "far.txt is outside this folder",
        (saving,): "kept would be written to the job's working directory",
        ("tracking.uri=http://me:hunter2@127.0.0.1:9",): "tracking.uri: this holds a credential",
        ("--include=nothing",): "there is no file at nothing",
        ("--pip=./mine",): "./mine is on this machine alone",
        ("--pip=x @ https://me:hunter2@example.invalid/x.zip",): "--pip: this holds a credential",
        ("--slurm", "--pip=six"): "--pip: is not for a Slurm job",
        ("--slurm", "checkpoint.resume=never"): "each time that the job is requeued",
        ("--from=last",): "there is no run last",
        ("--env=NOT_SET",): "NOT_SET is not set here",
        (f"--address=127.0.0.1:{free_port()}",): "no Ray Jobs API answers",
        ("--address=ray://127.0.0.1:9",): "is not the address of a Jobs API",
    }.items():
        said = plait("submit", *TINY, *arguments, status=2)
        assert words in said and "hunter2" not in said
    assert "there is no job nonesuch" in plait("jobs", "stop", "nonesuch", status=2)
    assert plait("jobs", "list") == before and not (project / "outputs").exists()

    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    assert "refuses this token" in plait("jobs", status=2)


@pytest.mark.parametrize("form", ["http://{}", "ray://{}", "{}"])
def test_an_address_that_run_cannot_join_is_refused(plain, plait, monkeypatch, form):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", form.format(f"127.0.0.1:{unanswered.getsockname()[1]}"))
        said = plait("run", *plain, status=2)
    assert ("use `plait submit --address http" if "//" in form else "cannot reach Ray at") in said


def test_a_job_takes_the_submitters_settings_only_where_they_fill_a_gap(folder, monkeypatch):
    monkeypatch.setenv("PLAIT_STORE", "s3://theirs")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:hunter2@tracking")
    sent = Submission.from_here()
    assert "hunter2" not in sent.model_dump_json()

    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(InputError, match="--env MLFLOW_TRACKING_URI"):
        sent.adopt()
    monkeypatch.setattr(os, "environ", env := {"MLFLOW_TRACKING_URI": "http://ours"})
    (folder / ".plait" / "home-id").write_text("another machine's folder of the same name")
    sent.adopt()
    assert (env["MLFLOW_TRACKING_URI"], env["PLAIT_STORE"]) == ("http://ours", "s3://theirs")
    assert "PLAIT_HOME" not in env


def test_a_submitter_may_have_another_commit_but_no_other_steps(folder, monkeypatch, capsys):
    sent = Submission.from_here([compile_plan(App().compose(TINY))])
    monkeypatch.setattr(os, "environ", {})
    sent.model_copy(update={"source": "another"}).adopt()
    assert "running the cluster's own build" in capsys.readouterr().out
    newer = sent.model_copy(update={"versions": sent.versions | {"train.fit": "version 99"}})
    with pytest.raises(InputError, match=r"(?s)train.fit version \d+, but .* 99.*pip install"):
        newer.adopt()


def test_no_launch_keeps_a_worker_from_being_drained(cluster, plain, plait):
    """It comes last, and so sees the event queues of all the launches above."""
    plait("submit", *plain)
    token = {"Authorization": f"Bearer {auth_token()}"}
    listed = requests.get(f"{cluster.url}/api/v0/actors", headers=token).json()["data"]["result"]
    queues = [actor for actor in listed["result"] if actor["class_name"] == "EventQueue"]
    assert {queue["node_id"] for queue in queues} == {cluster.head.id}
