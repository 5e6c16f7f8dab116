"""A sweep's own MLflow run, under which each trial's run is a child."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from plait.pipelines.sweep import Sweep
from plait.services.tracking import provenance
from plait.services.tracking.client import experiment_id, fitted, valid_key
from plait.services.tracking.writer import Writer

if TYPE_CHECKING:
    from mlflow import MlflowClient


class ParentRun:
    def __init__(self, writer: Writer, sweep: Sweep) -> None:
        self._writer, self._sweep = writer, sweep
        self.id = writer.submit(self._open)

    def close(self) -> None:
        self._writer.submit(self._summarise)
        status = self._sweep.status.upper()
        self._writer.submit(lambda client: client.set_terminated(self.id.result(), status))

    def _open(self, client: MlflowClient) -> str:
        sweep, plan = self._sweep, self._sweep.plan
        experiment = experiment_id(client, plan.manifest.tracking.experiment)
        tags = {k: fitted(v) for k, v in provenance.tags(plan, sweep.overrides).items()}
        name = f"{plan.name} {'search' if plan.manifest.search else 'sweep'}"
        sweep.run_id = client.create_run(experiment, tags=tags, run_name=name).info.run_id
        return sweep.run_id

    def _summarise(self, client: MlflowClient) -> None:
        sweep, run = self._sweep, self.id.result()
        client.log_text(run, json.dumps(sweep.to_json(), indent=2), "result.json")
        ranking = sweep.ranking()
        if ranking and ranking[0].mean is not None:
            client.log_metric(run, valid_key(f"best/{sweep.objective.metric}"), ranking[0].mean)
            client.set_tag(run, "plait.best", fitted(ranking[0].settings))
