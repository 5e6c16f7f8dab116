"""A sweep's own MLflow run, under which each trial's run is a child."""

from __future__ import annotations

import json
import time
from typing import TYPE_CHECKING

from plait.credentials import redact
from plait.pipelines.files import write_text
from plait.pipelines.reports.leaderboard import leaderboard_files
from plait.pipelines.reports.product import Product
from plait.pipelines.reports.summary import describe_sweep, sweep_name
from plait.pipelines.scheduling.sweep import Sweep
from plait.services.launcher import Launcher
from plait.services.tracking import provenance
from plait.services.tracking.models import is_logged, log_model, register
from plait.services.tracking.tracker import DESCRIPTION_TAG, Announce
from plait.services.tracking.writer import Writer

if TYPE_CHECKING:
    from plait.services.tracking.buffered_client import BufferedClient


class ParentRun:
    """Opens the sweep's run at once, and gives it the ranking when it is closed."""

    def __init__(
        self, writer: Writer, sweep: Sweep, launcher: Launcher, announce: Announce
    ) -> None:
        self._writer, self._sweep, self._announce = writer, sweep, announce
        self._launcher, self._name = launcher, sweep_name(sweep)
        self.id = writer.submit(self._open)

    def close(self) -> None:
        self._writer.submit(self._summarise)
        if self._sweep.status != "killed":
            self._writer.submit(self._log_best)
        status = self._sweep.status.upper()
        self._writer.submit(lambda client: client.set_terminated(self.id.result(), status))

    def _open(self, client: BufferedClient) -> str:
        sweep, plan = self._sweep, self._sweep.plan
        tags = provenance.tags(plan, self._launcher, sweep.overrides)
        experiment = plan.manifest.tracking.experiment
        sweep.run_id, sweep.url = client.create_run(experiment, self._name, tags)
        self._announce(sweep.run_id, sweep.url)
        return sweep.run_id

    def _summarise(self, client: BufferedClient) -> None:
        sweep, run = self._sweep, self.id.result()
        client.log_text(run, json.dumps(sweep.to_json(), indent=2), "result.json")
        for name, text in leaderboard_files(sweep, self._name).items():
            write_text(sweep.output / name, redact(text))
            sweep.files.append(sweep.output / name)
            client.log_text(run, text, name)
        client.log_batch(run, tags={DESCRIPTION_TAG: describe_sweep(sweep)})
        ranking = sweep.ranking()
        if ranking and ranking[0].mean is not None:
            best = (f"best/{sweep.metric}", ranking[0].mean, int(time.time() * 1000), 0)
            client.log_batch(run, [best], tags={"plait.best": ranking[0].settings})

    def _log_best(self, client: BufferedClient) -> None:
        """Of the best setting, the trial that scored best is logged. But its first seed is the one
        to register, since the luckiest one's score would flatter it."""
        sweep, ranked = self._sweep, self._sweep.ranked()
        if not (ranked and ranked[0][0].finished):
            return
        metric, sign = sweep.metric, 1 if sweep.minimised else -1
        trials = [trial for trial in ranked[0][1] if trial.result.status == "finished"]
        scored = [trial for trial in trials if metric in trial.result.metrics] or trials[:1]
        best = min(scored, key=lambda trial: sign * trial.result.metrics.get(metric, 0))
        name = sweep.plan.manifest.tracking.register_as
        for trial in dict.fromkeys([best, trials[0]] if name else [best]):
            if (product := Product.of(trial)) and is_logged(product) and trial.result.run_id:
                log_model(client, trial.result.run_id, product)
                if name and trial is trials[0]:
                    register(client, trial.result.run_id, product, name)
