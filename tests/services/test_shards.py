"""Reading and tokenizing as Ray tasks, with a store in a folder and on S3."""

import os
import sys
import time
import uuid
from types import SimpleNamespace

import pytest
import ray

import plait
from plait.pipelines.data import storage
from plait.pipelines.store import store_at
from plait.pipelines.store.remote import fetch
from plait.services import shards
from plait.services.runtime import TaskSpec
from tests.pipelines.steps import jsonl
from tests.servers import s3_server

# Shards are made small in Ray's processes, and the first worker to meet row 700 dies.
TASK = """
import os, pathlib, plait
from plait.pipelines.data import storage
from plait.pipelines.data.readers import shards
from plait.pipelines.tasks.language import Language
from plait.pipelines.tokenization import chunks

if os.getpid() != int(pathlib.Path("test.pid").read_text()):
    shards.SHARD_BYTES, storage.CHUNK_ROWS, chunks.SHARD_BYTES = 4000, 100, 1000

@plait.task("watched")
class Watched(Language):
    def encode(self, rows, encoder):
        if any(row["text"] == "row 700" for row in rows) and not os.path.exists("died"):
            pathlib.Path("died").touch()
            os._exit(1)
        with open("encoded.log", "a") as log:
            log.writelines(f"{os.getpid()} {row['text']}\\n" for row in rows)
        return super().encode(rows, encoder)
"""
PIPELINE = """# @package _global_
imports: [watched]
steps:
  data: {op: data.huggingface, config: {path: corpus, task: watched, text: text}}
  tokenizer: {op: tokenizer.train, in: {data: data}, config: {kind: byte}}
  tokens: {op: tokenizer.encode, in: {data: data, tokenizer: tokenizer}}
"""


@pytest.fixture(scope="module")
def cluster(request):
    """Ray starts second, so that its workers have the server's address and credentials."""
    with s3_server():
        yield request.getfixturevalue("ray_cluster")


@pytest.mark.parametrize("on_s3", [False, True])
@pytest.mark.long
def test_a_death_costs_one_shard_and_a_new_file_only_itself(cluster, project, monkeypatch, on_s3):
    def run(*overrides):
        (log := project / "encoded.log").write_text("")
        result = plait.run(["pipeline=mine", f"store={store.location}", *overrides])
        lines = [line.split(" ", 1) for line in log.read_text().splitlines()]
        pids, texts = zip(*lines, strict=True)
        files = sorted(fetch(result["steps"]["tokens"]["path"]).glob("*.arrow"))
        return set(pids), sorted(texts), [file.read_bytes() for file in files]

    def add(name, numbers):
        (project / "corpus" / name).write_text(jsonl(*({"text": f"row {n}"} for n in numbers)))
        return sorted(f"row {n}" for n in numbers)

    monkeypatch.setattr(storage, "CHUNK_ROWS", 100)
    for folder in ("conf/pipeline", "corpus"):
        (project / folder).mkdir(parents=True)
    (project / "conf/pipeline/mine.yaml").write_text(PIPELINE)
    (project / "watched.py").write_text(TASK)
    sys.modules.pop("watched", None)
    (project / "test.pid").write_text(str(os.getpid()))
    store = store_at(f"s3://plait/{uuid.uuid4().hex}" if on_s3 else None)
    first = add("b.jsonl", range(1000))
    pids, texts, _ = run()
    assert (project / "died").exists() and len(pids) > 1 and texts == first
    second = add("a.jsonl", range(1000, 1300))
    _, texts, files = run()
    assert texts == second
    assert len(files) == 2 and files == run("cluster=none", "cache=false")[2]
    assert not store.volume.sizes("shards")


@pytest.mark.long
def test_a_slow_shard_is_waited_for_and_one_without_a_cpu_is_not(cluster, monkeypatch):
    def nap(seconds):
        time.sleep(seconds)
        return seconds

    class Spec(TaskSpec):
        def load(self):
            return SimpleNamespace(declarations=())

    def results(seconds):
        done = shards.offload(Spec(None, 1, "", b"", None, None), notes.append, nap, seconds)
        return [each and each.result for each in done]

    notes = []
    assert results([0.2, 0.2]) == [0.2, 0.2]  # The workers are now warm.
    monkeypatch.setattr(shards, "_PATIENCE_SECONDS", 3)
    assert results([4, 0.1]) == [4, 0.1] and not notes
    holder = ray.remote(num_cpus=2)(type("Holder", (), {"ready": lambda self: None})).remote()
    try:
        ray.get(holder.ready.remote())
        assert results([0.1] * 5) == [None] * 5
    finally:
        ray.kill(holder)
    assert [note.text[:14] for note in notes] == ["no CPU is free"]
