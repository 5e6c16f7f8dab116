"""A store on a real S3 server. Another PLAIT_HOME stands for another machine."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from plait.api.composition import App
from plait.cli import main
from plait.errors import InputError, StepError
from plait.pipelines.building.locating import locate
from plait.pipelines.checkpoints.checkpoint import Checkpoint
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.store import heartbeat, lease, store_at, volume
from plait.pipelines.store.formats import Damaged
from plait.pipelines.store.heartbeat import Holder
from plait.pipelines.store.launches import attending
from plait.pipelines.store.lease import Lease
from plait.pipelines.store.remote import fetch
from plait.pipelines.store.run_checkpoints import checkpoint_of
from plait.pipelines.store.volume import StoreError, Volume
from plait.pipelines.training.loop import Loop
from tests.launching import TINY, run_inline, series, states
from tests.pipelines.models.test_weights import LORA, save_base
from tests.servers import faulty_proxy, s3_server

TRAINING = [*TINY, "model.dropout=0.1", "checkpoint.every=2"]


@pytest.fixture(scope="module")
def s3():
    with s3_server() as env:
        yield env


@pytest.fixture
def store(s3, folder):
    return store_at(f"s3://plait/{uuid.uuid4().hex}")


@pytest.fixture
def move(folder, monkeypatch):
    return lambda: monkeypatch.setenv("PLAIT_HOME", str(folder / uuid.uuid4().hex))


def weights(trial):
    return (fetch(trial.result.steps["train"].path) / "model.safetensors").read_bytes()


def failing(owner, method, when, run):
    original = getattr(owner, method)

    def faulty(*arguments):
        if when(*arguments):
            raise StoreError("struck down")
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, faulty)
        trial = run_inline(*run, may_fail=True)
    assert "struck down" in str(trial.errors[0])
    return trial


@pytest.mark.long
def test_another_machine_fetches_a_kept_checkpoint_only_when_it_is_named(store, move):
    trial = run_inline(*TRAINING, f"store={store.location}")
    expected = weights(run_inline(*TRAINING, "train.steps=8", "train.schedule.steps=10"))
    move()
    training = trial.result.steps["train"]
    assert not (checkpoint_of("a", training, "last") / "checkpoints").exists()
    assert (checkpoint_of("a", training, "8") / "model.safetensors").read_bytes() == expected


def test_other_machines_go_on_from_checkpoints_to_the_same_bits(store, move):
    undisturbed, run = run_inline(*TRAINING), [*TRAINING, f"store={store.location}"]
    first = failing(Loop, "_update", lambda loop, update, lr: update == 7, run)
    key = first.result.steps["train"].key
    kept = store.volume.sizes(f"checkpoints/{key}")
    assert {n.split("/")[0] for n in kept} == {"update-000000004", "update-000000006", "shelf.json"}

    # The newest checkpoint is cut short, and then the artifact's upload is.
    store.volume.write(f"checkpoints/{key}/update-000000006/model.safetensors", {})
    move()
    last_file = f"artifacts/{key}/optimizer.safetensors"
    second = failing(Volume, "upload", lambda volume, file, name: name == last_file, run)
    assert store.volume.sizes(f"artifacts/{key}") and store.find(key) is None
    assert states(second)["tokens"] == "cached"

    move()
    third = run_inline(*run)
    assert "going on from update 8" in third.records["train"].notes
    assert weights(third) == weights(undisturbed)
    assert series(third, "train/loss") == series(undisturbed, "train/loss")
    assert third.result.steps["train"].path == f"{store.location}/artifacts/{key}"
    assert not store.volume.sizes("checkpoints") and not store.volume.sizes("leases")


def test_loras_share_one_base_which_pruning_keeps(store, move, folder):
    def large_files():
        return [name for name, size in store.volume.sizes("").items() if size == base_size]

    save_base(folder)
    brief = [*LORA, "steps.before=null", "steps.bench=null"]
    run, undisturbed = [*brief, f"store={store.location}"], run_inline(*brief)
    base_size = max(size for size, _ in undisturbed.records["model"].files.values())
    failing(Loop, "_update", lambda loop, update, lr: update == 4, run)
    main(["cache", "prune", "--store", store.location])
    assert len(large_files()) == 1
    move()
    resumed, other = run_inline(*run), run_inline(*run, "seed=2", "checkpoint.every=0")
    assert "going on from update 3" in resumed.records["train"].notes
    assert resumed.records["train"].digest == undisturbed.records["train"].digest
    main(["cache", "prune", "--store", store.location])
    assert len(large_files()) == 1
    move()
    trained = fetch(other.result.steps["train"].path)
    assert Checkpoint.open(trained).position.update == 4
    main(["cache", "prune", "--models", "--store", store.location])
    assert not large_files() and not store.volume.names("bases")


def test_run_ids_resolve_anywhere_and_damage_is_never_served(store, move, monkeypatch, capsys):
    run = [*TRAINING, f"store={store.location}"]
    trained = run_inline(*run)
    trained.result.run_id = run_id = uuid.uuid4().hex
    trained.result.save(store)
    expected, record = weights(trained), trained.records["train"]

    move()
    assert set(states(run_inline(*run)).values()) == {"cached"}
    assert not store.folder(record.key).exists()
    longer = run_inline(*run, "train.steps=12", f"checkpoint.resume={run_id}")
    assert list(series(longer, "train/loss")) == [11, 12]

    move()
    monkeypatch.setenv("PLAIT_STORE", store.location)
    assert main(["generate", run_id, "--prompt", "the "]) == 0
    assert main(["export", run_id, "--out", "exported"]) == 0
    assert locate(trained.result.steps["train"].path)

    move()
    flipped = store.root / "flipped"
    flipped.parent.mkdir(parents=True)
    flipped.write_bytes(expected[:-1] + bytes([expected[-1] ^ 1]))
    store.volume.upload(flipped, f"artifacts/{record.key}/model.safetensors")
    with pytest.raises(Damaged, match=r"model\.safetensors is damaged"):
        store.verified(record)
    again = run_inline(*run)
    assert states(again)["train"] == "ran" and weights(again) == expected

    assert main(["cache", "prune"]) == 0
    assert sorted(store.volume.sizes("artifacts")) == sorted(
        f"{made.key}/{name}"
        for made in (record, longer.records["train"])
        for name in (*made.files, "artifact.json")
    )


@pytest.fixture
def proxy(s3, monkeypatch):
    import s3fs

    with faulty_proxy(s3["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.uri)
        s3fs.S3FileSystem.clear_instance_cache()
        yield proxy
        s3fs.S3FileSystem.clear_instance_cache()


def test_training_outlasts_a_server_that_hangs_and_is_not_done_again(store, proxy, monkeypatch):
    run, update = [*TRAINING, f"store={store.location}"], Loop._update
    updates, asked, back = [], [], threading.Event()

    def hang(method, path):
        asked.append(path)
        back.wait()
        return 503

    def counted(loop, number, lr):
        updates.append(number)
        if number == 3:
            proxy.fault = hang
            impatience.setattr(volume, "ANSWER_SECONDS", 0.3)
        update(loop, number, lr)

    monkeypatch.setattr(Loop, "_update", counted)
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 3600)
    with pytest.MonkeyPatch.context() as impatience:
        first = run_inline(*run, may_fail=True)
    proxy.fault = lambda method, path: None
    back.set()
    assert "does not answer" in str(first.errors[0]) and "is kept in" in str(first.errors[0])
    # For the first of three checkpoints, for the artifact, and to give the lease back.
    assert 0 < len([path for path in asked if "/keys/" not in path]) <= 3

    assert main(["cache", "prune", "--store", store.location]) == 0
    store.volume.remove("leases")  # Its holder is this very process, and so seems to be alive.
    second = run_inline(*run)
    assert updates == list(range(1, 11))
    assert store.describe(second.records["train"].key) and not store.volume.sizes("checkpoints")
    assert list(series(second, "train/loss")) == updates


def test_a_long_transfer_goes_on_for_as_long_as_the_server_answers(store, proxy, monkeypatch):
    (file := store.root / "large").parent.mkdir(parents=True)
    file.write_bytes(bytes(2**22))
    store.volume.now()
    monkeypatch.setattr(volume, "ANSWER_SECONDS", 2)
    probed, back = threading.Event(), threading.Event()

    def slow(method, path):
        probed.wait() if method == "PUT" else probed.set()

    proxy.fault = slow
    store.volume.upload(file, "sent/large")
    assert store.volume.sizes("sent") == {"large": 2**22}
    proxy.fault = lambda method, path: back.wait() and 503
    with pytest.raises(StoreError, match="does not answer"):
        store.volume.upload(file, "large")
    back.set()


def test_running_again_leaves_the_earlier_artifact(store, move):
    run = [*TINY, f"store={store.location}"]
    first, again = (run_inline(*run, f"cache={cache}").records["train"] for cache in (True, False))
    move()
    assert first.key != again.key and store.describe(first.key)["seconds"] == first.seconds
    store.volume.remove(f"artifacts/{again.key}/optimizer.safetensors")
    assert run_inline(*run, "bench.stride=4").records["train"] == again


def test_a_server_that_ignores_conditional_writes_is_refused(store, monkeypatch):
    import s3fs

    plan, write = compile_plan(App().compose(TINY)), s3fs.S3FileSystem._pipe_file
    with attending(store, [plan.source.values], "", "plait"):
        pass
    monkeypatch.setattr(s3fs.S3FileSystem, "_pipe_file", lambda *args, mode: write(*args))
    with (
        pytest.raises(InputError, match="ignores conditional writes"),
        attending(store, [plan.source.values], "", "plait"),
    ):
        pass
    assert not store.volume.sizes("launches")


def test_a_lease_has_one_holder_at_a_time(store):
    inside, together = threading.Lock(), threading.Barrier(3)

    def contend(_):
        together.wait()
        with Lease(store.volume, "leases/k", Holder.here()).held(lambda: None):
            assert inside.acquire(blocking=False)
            store.volume.now()
            inside.release()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(contend, range(3)))
    store.volume.write("once", {}, exclusive=True)
    with pytest.raises(FileExistsError):
        store.volume.write("once", {}, exclusive=True)


def test_a_silent_holder_is_replaced_and_may_no_longer_publish(store, monkeypatch):
    elsewhere = Holder.here().model_copy(update={"machine": "another"})
    store.volume.write("leases/k/1", elsewhere.model_dump())
    silent = Lease(store.volume, "leases/k", elsewhere)
    silent.confirm()

    def lose_patience():
        waited.append(True)
        monkeypatch.setattr(lease, "PATIENCE_SECONDS", 0)

    waited = []
    with store.lease("k", lose_patience), pytest.raises(StepError, match="taken this step over"):
        silent.confirm()
    assert waited

    monkeypatch.setattr(lease, "PATIENCE_SECONDS", 3600)
    dead = Holder.here().model_copy(update={"pid": 2**30})
    store.volume.write("leases/k/1", dead.model_dump())
    with store.lease("k", lambda: pytest.fail("waited for a holder that is known to be dead")):
        pass


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("s3://plait:hunter2hunter2@bucket/x", r"plait:\*\*\*@bucket/x holds a credential"),
        ("sftp://127.0.0.1/store", "no atomic way to create a file"),
        ("memory://store", "no atomic way to create a file"),
    ],
)
def test_an_unusable_url_is_refused(s3, location, words):
    with pytest.raises(InputError, match=words):
        store_at(location).volume.names("artifacts")
