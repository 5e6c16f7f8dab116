"""Each worker writes and reads its own part of a checkpoint, also with no disk in common."""

import os
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from plait.api.composition import App
from plait.errors import StepError
from plait.pipelines.models import stored, weights
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.scheduling.execution import execute, run_other_rank
from plait.pipelines.scheduling.scheduler import task_for
from plait.pipelines.store.remote import fetch
from plait.pipelines.store.volume import Volume
from plait.pipelines.store.weight_names import writer_of
from plait.pipelines.training.loop import Loop
from plait.services.launch import open_store
from tests.launching import TINY, wait_for
from tests.pipelines.training.test_workers import assert_close
from tests.servers import s3_server
from tests.weights import arrays_in
from tests.worker_pool import WorkerPool

TRAINING = [*TINY, "model.layers=2", "train.batch_size=5", "checkpoint.every=3"]
TRAINING += ["train.schedule.steps=10", "steps.bench=null", "cache=false"]
SHARDED = [*TRAINING, "train.workers=2", "train.strategy=fsdp"]


@pytest.fixture(scope="module")
def s3():
    with s3_server() as env:
        yield env


@pytest.fixture(scope="module")
def pool(s3):
    """Its processes inherit the server's address."""
    started = WorkerPool("cpu", 2)
    yield started
    started.close()


@contextmanager
def watched(group, homes=None, fail_at=None, hold_uploads_until=None):
    """Shards are tiny. Gives what this worker wrote, uploaded and read."""
    seen = {"written": [], "uploaded": [], "read": 0}
    write, upload = weights.write_arrays, Volume.upload
    read, update = stored.TensorFile.read, Loop._update

    def writing(path, arrays):
        seen["written"].append(path.name)
        write(path, arrays)

    def uploading(volume, file, name):
        if hold_uploads_until and group.rank == 1:
            wait_for(lambda: seen.get("update", 0) >= hold_uploads_until, 60)
        seen["uploaded"].append(name)
        upload(volume, file, name)

    def reading(file, key, box):
        array = read(file, key, box)
        seen["read"] += array.nbytes * ("update" not in seen)
        return array

    def updating(loop, number, lr):
        if number == fail_at:
            loop.writer.wait()
            raise StepError("struck down")
        seen["update"] = number
        update(loop, number, lr)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLAIT_HOME", f"{homes}-{group.rank}" if homes else os.getcwd() + "/.plait")
        patch.setattr(weights, "SHARD_BYTES", 4096)
        patch.setattr(weights, "write_arrays", writing)
        patch.setattr(Volume, "upload", uploading)
        patch.setattr(stored.TensorFile, "read", reading)
        patch.setattr(Loop, "_update", updating)
        yield seen


def work(group, task, **options):
    with watched(group, **options) as seen:
        if group.is_rank_zero:
            return execute(task, join_group=lambda: group), seen
        return run_other_rank(task, group), seen


def train(pool, *overrides, **options):
    """The trained model's folder, its record and what each worker saw; or else their errors."""
    plan = compile_plan(App().compose(overrides))
    store, records, seen = open_store(plan), {}, []
    for name, planned in plan.steps.items():
        task = task_for(plan, name, records, store)
        if planned.step.team_size() == 1:
            records[name] = execute(task)
        elif isinstance((answers := pool.run(work, task, **options))[0], Exception):
            return answers
        else:
            records[name], seen = answers[0][0], [each for _, each in answers]
    return fetch(store.address(records["train"].key)), records["train"], seen


def assert_same(found, expected, tolerance=0):
    for inner, stem in (("", "model"), ("", "optimizer"), ("best", "model")):
        arrays = (arrays_in(folder / inner, stem) for folder in (found, expected))
        assert_close(*arrays, tolerance)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_each_writes_its_own_part_and_one_worker_goes_on_from_them(pool, folder, strategy):
    layout = ["train.workers=2", f"train.strategy={strategy}", "train.steps=5"]
    half, _, seen = train(pool, *TRAINING, *layout)
    for rank, each in enumerate(seen):
        shards = [name for name in each["written"] if name.startswith(("model", "optimizer"))]
        assert {writer_of(name) for name in shards} == {rank}
    resumed, *_ = train(None, *TRAINING, f"checkpoint.resume={half}")
    assert_same(resumed, train(None, *TRAINING)[0], 1e-5)


def test_workers_with_no_disk_in_common_go_on_to_the_same_bits(pool, folder):
    undisturbed, *_ = train(pool, *SHARDED, "model.dropout=0.1")
    remote = [*SHARDED, "model.dropout=0.1", f"store=s3://plait/{uuid.uuid4().hex}"]
    # Were training to wait for rank 1's upload of update 3, it would never come to update 7.
    errors = train(pool, *remote, homes=folder / "a", fail_at=8, hold_uploads_until=7)
    assert [error.message for error in errors] == ["struck down"] * 2

    resumed, record, seen = train(pool, *remote, homes=folder / "b")
    assert "going on from update 6" in record.notes
    assert_same(resumed, undisturbed)
    whole = sum(path.stat().st_size for path in Path(resumed).rglob("*-*.safetensors"))
    for rank, each in enumerate(seen):
        assert 0 < each["read"] < 0.55 * whole
        shards = [name for name in each["uploaded"] if "-0000" in Path(name).name]
        assert {writer_of(name) for name in shards} == {rank}
        assert not [name for name in shards if name.startswith("artifacts/")]
    kept = fetch(f"{remote[-1].removeprefix('store=')}/artifacts/{record.key}/checkpoints")
    assert_same(kept / "update-000000009", undisturbed / "checkpoints/update-000000009")
