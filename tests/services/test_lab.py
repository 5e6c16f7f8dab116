"""Two users share S3, an MLflow server and nodes of different kinds. A third has only MLflow."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import requests

from plait.services.tracking.client import open_client
from tests.cluster import ROOT, Cluster
from tests.launching import TINY, wait_for
from tests.servers import chromium_page, mlflow_server, s3_server

# Training crawls while the gate exists, and gives way sooner than it would.
HELD = """
import os, sys, time
from plait.pipelines.training.loop import Loop

def slowly(self, update, lr, update_now=Loop._update):
    if os.path.exists({gate!r}):
        with open({gate!r}, "a") as file:
            print(self.context.seed, update, os.environ["NODE"], file=file)
        time.sleep(1)
    update_now(self, update, lr)

if "RAY_RAYLET_PID" in os.environ and "NODE" in os.environ:
    Loop._update = slowly
elif "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
    from plait.services import queueing
    queueing.GIVE_WAY_SECONDS = 6
"""
WHERE = """
import os, plait

@plait.step("my.where")
class Where(plait.Step):
    uses_backend = True

    def run(self, context):
        import greeting
        print(greeting.WORDS, "from", os.environ["NODE"])
"""


def write_wheel(folder):
    info = "greeting-1.0.dist-info"
    with zipfile.ZipFile(path := folder / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "WORDS = 'hello'")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path.name


def thin_python(folder):
    """For `--pip`, each node copies its environment. This one only points to the real one."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "real.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    return str(folder / "bin/python")


def node_without(cluster, module, name):
    (site := cluster.folder / name).mkdir()
    (site / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    return cluster.add_node(env={"NODE": name, "PYTHONPATH": f"{site}{os.pathsep}{ROOT}"})


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_lab(folder, start_plait, _empty_database):
    def plait(user, *arguments, status=0, **env):
        (home := folder / user).mkdir(exist_ok=True)
        env = {"PLAIT_USER": user, "PLAIT_HOME": str(home / ".plait"), **(env or submitters)}
        process = start_plait(*arguments, env=env, cwd=home, stderr=subprocess.STDOUT)
        said = process.communicate()[0]
        assert process.returncode == status, said
        return said

    def updates():
        return [line.split() for line in gate.read_text().splitlines()]

    (gate := folder / "gate").touch()
    for user in ("ada", "bob"):
        (folder / user).mkdir()
    (folder / "ada/held.py").write_text(HELD.format(gate=str(gate)))
    with (folder / "ada/corpus.jsonl").open("w") as corpus:
        for n in range(20_000):
            print(json.dumps({"text": f"the fox {n} jumps", "notes": "x" * 10_000}), file=corpus)
    git = ["git", "-C", folder / "ada", "-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "first"]):
        subprocess.run([*git, *command], check=True)
    (folder / "bob/where.py").write_text(WHERE)
    (folder / "bob/conf").mkdir()
    steps = {"on_xla": {"op": "my.where"}, "on_metal": {"op": "my.where"}}
    manifest = {"name": "kinds", "imports": ["where"], "steps": steps}
    (folder / "bob/conf/kinds.yaml").write_text(json.dumps(manifest))

    database = f"sqlite:///{shutil.copy(_empty_database, folder)}"
    with s3_server() as s3, mlflow_server(database) as server:
        shared = {**s3, "PLAIT_STORE": "s3://plait/lab", "MLFLOW_TRACKING_URI": server.uri}
        nodes = shared | {"RAY_worker_niceness": "0"}
        with Cluster(cpus=0, env=nodes, python=thin_python(folder / "venv")) as cluster:
            node_without(cluster, "jax", "mac")
            linux = node_without(cluster, "mlx", "linux")
            submitters = {**shared, **cluster.env, "RAY_API_SERVER_ADDRESS": cluster.url}
            sweep = ["submit", "--no-wait", "-m", *TINY, "seed=1,2", "imports=[held.py]"]
            sweep += ["data.path=corpus.jsonl", "data.text=text", "model.context=32"]
            sweep += [
                "train.steps=900",
                "train.eval_every=900",
                "data.validation_fraction=0.01",
                "train.log_every=10",
            ]
            said = plait("ada", *sweep)
            assert re.search(r"uploading 19\d.* MiB to s3://plait/lab", said)
            first = re.search(r"submitted (\S+)", said)[1]
            wait_for(lambda: len({seed for seed, _, _ in updates()}) == 2, 600)

            placed = ["steps.on_xla.backend=xla", "steps.on_metal.backend=metal"]
            placed += ["steps.on_metal.backend.device=cpu", f"--pip={write_wheel(folder / 'bob')}"]
            said = plait("bob", "submit", "--config-name=kinds", *placed, "--env=PIP_NO_INDEX=1")
            assert f"waiting for 1 CPU: ada's char_lm sweep (job {first}) holds 2 CPU" in said
            assert "[on_xla] hello from linux" in said and "[on_metal] hello from mac" in said
            listed = rf"{first} +RUNNING +ada +char_lm sweep .* train +0/2 trials"
            wait_for(lambda: re.search(listed, plait("bob", "jobs")))
            assert "is ada's" in plait("bob", "jobs", "stop", first, status=2)

            before = len(updates())
            wait_for(lambda: any(node == "linux" for _, _, node in updates()[before:]))
            cluster.drain(linux)
            wait_for(lambda: "node was told to end" in plait("ada", "jobs", "logs", first))
            held = updates()
            gate.unlink()
            log = plait("ada", "jobs", "logs", "-f", first)
            assert "saving, to make room for bob's kinds" in log and "died" not in log
            for seed in "12":
                done = [int(update) for of, update, _ in held if of == seed]
                assert done == list(range(1, len(done) + 1))
            last_on_linux = [update for _, update, node in held if node == "linux"][-1]
            assert f"going on from update {last_on_linux}" in log

            token = Path(cluster.env["RAY_AUTH_TOKEN_PATH"]).read_text()
            web = requests.Session()
            web.trust_env, web.headers = False, {"Authorization": f"Bearer {token}"}
            tasks = web.get(f"{cluster.url}/api/v0/tasks?limit=1000").json()["data"]["result"]
            names = [task["name"] for task in tasks["result"]]
            assert "seed=2 char_lm: train" in names and len(names) < 100

        assert "kept: what runs of ada" in plait("bob", "cache", "prune", "--all")
        assert "train.fit" in plait("bob", "cache", "list")
        laptop = {"MLFLOW_TRACKING_URI": server.uri, "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
        best, *_ = json.loads(plait("cy", "runs", "--sort=loss", "--json", **laptop))
        assert best["user"] == "ada" and best["status"] == "finished"
        said = plait(
            "cy", "generate", best["run_id"], "--prompt=the f", "--temperature=0", **laptop
        )
        assert "the fox " in said

        client = open_client(server.uri)
        run = client.get_run(best["run_id"])
        commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
        assert run.data.tags["mlflow.source.git.commit"] == commit
        assert "system/cpu_utilization_percentage" in run.data.metrics
        console = Path(client.download_artifacts(best["run_id"], "console.log", str(folder)))
        assert "[train] 900/900" in console.read_text()

        (url,) = re.findall(rf"http://\S+{best['run_id']}\S*", log)
        with chromium_page(server.uri) as page:
            page.goto(url)
            page.get_by_text("ada", exact=True).first.wait_for()
            page.get_by_role("link", name="model", exact=True).first.wait_for()
            page.screenshot(path=folder / "overview.png")
            page.get_by_role("tab", name="Model metrics").click()
            (curve := page.locator(".js-plotly-plot path.js-line").first).wait_for(state="attached")
            page.screenshot(path=folder / "charts.png")
            sections = page.get_by_text(re.compile(r"^(Loss|model|train|validation)$"))
            assert sections.first.inner_text() == "Loss" and curve.bounding_box()["y"] < 720
            page.goto(url.partition("/runs/")[0] + "/models?" + url.partition("?")[2])
            page.get_by_role("link", name="model", exact=True).first.wait_for()
            page.screenshot(path=folder / "models.png")


@pytest.mark.long
def test_a_node_that_joins_late_and_cannot_run_a_step_hands_it_on(project, start_plait):
    (project / "where.py").write_text(WHERE)
    (project / "greeting.py").write_text("WORDS = 'hello'")
    (project / "conf").mkdir()
    manifest = {"imports": ["where"], "steps": {"on_xla": {"op": "my.where", "backend": "xla"}}}
    (project / "conf/late.yaml").write_text(json.dumps(manifest))
    with Cluster(cpus=0) as cluster, (log := project / "log").open("w") as out:
        cluster.promise({"CPU": 1}, {"CPU": 2})
        env = {**cluster.env, "RAY_API_SERVER_ADDRESS": cluster.url}
        job = start_plait("submit", "--config-name=late", env=env, stdout=out, stderr=out)

        def says(words):
            assert job.poll() is None, log.read_text()
            return words in log.read_text()

        wait_for(lambda: says("waiting for the cluster to grow"))
        mac = node_without(cluster, "jax", "mac")
        wait_for(lambda: says(f"going to another node than node {mac.id[:8]}"))
        cluster.add_node(env={"NODE": "linux"})
        assert job.wait() == 0 and "[on_xla] hello from linux" in log.read_text(), log.read_text()


@pytest.mark.long
def test_a_job_resumes_from_a_checkpoint_that_only_the_cluster_can_reach(
    folder, start_plait, _empty_database
):
    def plait(*arguments, status=0):
        process = start_plait(*arguments, *TINY[1:], env=laptop, stderr=subprocess.STDOUT)
        said = process.communicate()[0]
        assert process.returncode == status, said
        return said

    database = f"sqlite:///{shutil.copy(_empty_database, folder)}"
    with s3_server() as s3, mlflow_server(database) as server:
        tracking = {"MLFLOW_TRACKING_URI": server.uri}
        with Cluster(env={**s3, **tracking, "PLAIT_STORE": "s3://plait/lab"}) as cluster:
            laptop = {**tracking, **cluster.env, "RAY_API_SERVER_ADDRESS": cluster.url}
            laptop["AWS_SECRET_ACCESS_KEY"] = "not the one"
            plait("submit", TINY[0], "name=first", "checkpoint.milestones=[4]")
            laptop["PLAIT_HOME"] = str(folder / "laptop")  # Here the job could see the first.
            resuming = [TINY[0], "checkpoint.resume=first@4", "optimizer.lr=0.01"]
            assert "use `plait submit`" in plait("run", *resuming, status=2)
            said = plait("submit", *resuming)
            assert "out of this machine's reach" in said and "going on from update 4" in said
