"""All that Plait takes from Ray's private modules, and the reason for its exact pin."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants, worker
from ray._private.state import state
from ray._raylet import RAY_INTERNAL_NAMESPACE_PREFIX, AuthenticationTokenLoader, Config
from ray.core.generated.gcs_pb2 import PlacementGroupTableData
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup

_CLAIMS = {"namespace": "plait-claims"}


@contextmanager
def node_address(*, loopback: bool) -> Iterator[None]:
    """With `loopback`, `ray.init` keeps to 127.0.0.1, which it would trade for the outward address.

    Ray's switch for that is a variable that it reads only as it is imported, perhaps by the user.
    """
    outward = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = outward and not loopback
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = outward


def reread_authentication() -> None:
    """Ray reads its mode and token once, and a program may use several clusters in turn."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def end_reporters() -> None:
    """Those processes of this program's own head that poll for logs and for usage reports."""
    node: Any = worker._global_node
    for kind in (ray_constants.PROCESS_TYPE_LOG_MONITOR, ray_constants.PROCESS_TYPE_DASHBOARD):
        node._kill_process_type(kind, check_alive=False, wait=True)


def shut_down() -> None:
    """`ray.shutdown`, which would wait a second for each of its processes to heed SIGTERM."""
    node, worker._global_node = worker._global_node, None
    try:
        ray.shutdown()
    finally:
        if node:
            node.kill_all_processes(check_alive=False, allow_graceful=False)


def autoscaler_groups() -> Sequence[Any]:
    """The `name`, `resources` and `max_count` of each kind of node that the autoscaler starts."""
    config = state.get_cluster_config()
    return config.node_group_configs if config else ()


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def free_resources() -> dict[str, dict[str, float]]:
    """By node. The public call adds them up."""
    return state.available_resources_per_node()


def driver_lives(job_id: str) -> bool:
    return any(job["JobID"] == job_id and not job["IsDead"] for job in state.job_table())


def claims() -> dict[str, bytes]:
    keys = internal_kv._internal_kv_list("", **_CLAIMS)
    found = {key.decode(): internal_kv._internal_kv_get(key, **_CLAIMS) for key in keys}
    return {launch: text for launch, text in found.items() if text}


def post_claim(launch: str, text: str | None) -> None:
    if text is None:
        internal_kv._internal_kv_del(launch, **_CLAIMS)
    else:
        internal_kv._internal_kv_put(launch, text, **_CLAIMS)


def add_to_job(job: str, metadata: dict[str, str]) -> None:
    """The Jobs API takes metadata only on submission. Ray leaves a running job's entry alone."""
    key = f"{RAY_INTERNAL_NAMESPACE_PREFIX}job_info_{job}"
    jobs = {"namespace": ray_constants.KV_NAMESPACE_JOB}
    if entry := json.loads(internal_kv._internal_kv_get(key, **jobs) or "{}"):
        entry["metadata"] = {**(entry.get("metadata") or {}), **metadata}
        internal_kv._internal_kv_put(key, json.dumps(entry), **jobs)


def placement_groups(label: str) -> Iterator[tuple[PlacementGroup, str]]:
    """Each live group, with what it selects for `label`. The public table leaves that out."""
    for row in state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(row)
        if group.state != PlacementGroupTableData.REMOVED and group.bundles:
            handle = PlacementGroup(ray.PlacementGroupID(group.placement_group_id))
            yield handle, group.bundles[0].label_selector.get(label, "")


def data_parallel_trainer(*arguments: Any, **options: Any) -> Any:
    """Without its cleaner of placement groups, which never ends if there is no dashboard."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [c for c in callbacks if type(c).__name__ != "PlacementGroupCleanerCallback"]

    return Trainer(*arguments, **options)


def startup_errors() -> tuple[type[Exception], type[Exception]]:
    """Ray Train's errors for workers that found no room in time, and that died while starting."""
    from ray.train.v2._internal import exceptions

    return exceptions.WorkerGroupStartupTimeoutError, exceptions.WorkerGroupStartupFailedError
