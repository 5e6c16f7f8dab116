"""Describes a run's model as an MLflow model, and queues it to be logged and registered.

Each logged model has all of its own files, so that deleting one run breaks no other. In a local
artifact folder the weights are hard links to the store's files.
"""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from plait.pipelines.artifacts import ATTACHMENTS
from plait.pipelines.checkpoints.checkpoint import MARKER
from plait.pipelines.planning.versions import version_of
from plait.pipelines.reports.product import Product
from plait.pipelines.reports.summary import headline_metrics
from plait.pipelines.store.formats import write_json
from plait.pipelines.store.record import own_files
from plait.services.tracking.client import MODEL_NAME
from plait.services.tracking.model_code import model_code
from plait.services.versions import requirement

if TYPE_CHECKING:
    from plait.services.tracking.buffered_client import BufferedClient

CODE, USAGE_FILE = "code", "usage.json"


def log_model(
    client: BufferedClient, run_id: str, product: Product, *, upload: bool = True
) -> None:
    """The queued write only names the weights, which stay in the store until it is sent.

    Without `upload`, the model is logged only if the run's artifacts are in a folder.
    """
    from plait.services.tracking.writes import encoded

    with TemporaryDirectory() as scratch:
        folder = Path(scratch, MODEL_NAME)
        _describe(folder, run_id, product)
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        written = {
            path.relative_to(folder).as_posix(): encoded(path.read_bytes()) for path in files
        }
    fields = {
        "artifact": product.trial.records[product.step].key,
        "stored": list(product.files.values()),
        "written": written,
        "upload": upload,
        "task": product.model.task,
        "scores": headline_metrics(product.trial.result.metrics),
        "checkpoint": _checkpoint_files(product),
    }
    client.enqueue(run=run_id, model=fields)


def is_logged(product: Product) -> bool:
    settings = product.trial.plan.manifest.tracking
    return bool(settings.log_model and (product.training or settings.register_as) and product.data)


def register(client: BufferedClient, run_id: str, product: Product, name: str) -> None:
    client.enqueue(run=run_id, register_as=name, digest=product.digest)


def _checkpoint_files(product: Product) -> dict[str, str]:
    """The address of each file of the final checkpoint that the model lacks, if they are small."""
    trial, training = product.trial, product.training
    if not (training and (record := trial.records.get(training.name)) and MARKER in record.files):
        return {}
    stored = trial.records[product.step].files
    logged = {stored[path][1] for path in product.files.values()}
    sizes = {
        name: size
        for name, (size, digest) in own_files(record.type.kind, record.files).items()
        if digest not in logged and not name.startswith(f"{ATTACHMENTS}/")
    }
    is_small = sum(sizes.values()) <= trial.plan.manifest.tracking.checkpoint_gb * 2**30
    return {name: f"{trial.result.steps[training.name].path}/{name}" for name in sizes if is_small}


def _describe(folder: Path, run_id: str, product: Product) -> None:
    """Write all of the MLflow model but Plait's own files."""
    import mlflow.pyfunc
    from mlflow.models import Model

    from plait.services.tracking.signature import interface

    usage = product.usage()
    signature, example = interface(product, usage)
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module="plait.services.tracking.pyfunc",
        mlflow_model=Model(run_id=run_id),
        signature=signature,
        input_example=example,
        pip_requirements=[requirement(), *_pinned(product.model.libraries())],
        model_config={"backend": "cpu"},
    )
    code = model_code(product.trial.plan, product.model)
    for name, text in code.files.items():
        (folder / CODE / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / CODE / name).write_bytes(text)
    fields = usage.model_copy(update={"imports": code.imports}).model_dump(mode="json")
    stored = product.trial.records[product.step].files
    digests = {name: stored[path][1] for name, path in product.files.items()}
    write_json(folder / USAGE_FILE, {"usage": fields, "weights": None, "files": digests})


def _pinned(libraries: list[str]) -> list[str]:
    versions = {name: version_of(name) for name in libraries if name not in ("numpy", "torch")}
    return [f"{name}=={version}" for name, version in versions.items() if version]
