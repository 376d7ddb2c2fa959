"""Logs to MLflow."""

import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from accel.checkpoint.atomic import local_path
from accel.loggers.base import Logger, Silent, agreed, flat, is_rank_zero, prefixed, require, unlogged
from accel.loggers.uploads import Uploads
from accel.notices import notice, warn

_LONGEST_NAME = 250
_LONGEST_VALUE = 6000


class MLFlowLogger(Logger):
    """Logs to one MLflow run: at `tracking_uri`, else at MLFLOW_TRACKING_URI, else in the folder `save_dir`."""

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, Any] | None = None,
        save_dir: str | os.PathLike[str] = "./mlruns",
        log_model: bool | str = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
    ) -> None:
        require("mlflow", "MLFlowLogger")
        self._experiment_name = experiment_name
        self._run_name = run_name
        self._uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or local_path(save_dir).absolute().as_uri()
        self._tags = tags
        self._prefix = prefix
        self._artifact_location = artifact_location
        self._run_id = run_id
        self._id_is_given = run_id is not None
        self._synchronous = synchronous
        self._uploads = Uploads(log_model, self._upload)
        self._client: Any = None
        self._experiment_id: str | None = None
        self._last_steps: dict[str, int] = {}

    @property
    def experiment(self) -> Any:
        """The `MlflowClient`, with this logger's run made."""
        if not is_rank_zero():
            return Silent()
        client = self._connect()
        if self._experiment_id is None:
            info = (client.get_run(self._run_id) if self._run_id else self._create_run(client)).info
            self._experiment_id, self._run_id = info.experiment_id, info.run_id
        return client

    @property
    def run_id(self) -> str | None:
        _ = self.experiment
        return self._run_id

    @property
    def experiment_id(self) -> str | None:
        _ = self.experiment
        return self._experiment_id

    @property
    def name(self) -> str | None:
        return self.experiment_id

    @property
    def version(self) -> str | None:
        return self.run_id

    @property
    def save_dir(self) -> str | None:
        from urllib.request import url2pathname

        return url2pathname(urlparse(self._uri).path) if self._uri.startswith("file:") else None

    def log_hyperparams(self, params: Any) -> None:
        from mlflow.entities import Param

        if not is_rank_zero():
            return
        logged = self.experiment.get_run(self.run_id).data.params
        values = {_key(name): str(value)[:_LONGEST_VALUE] for name, value in flat(params).items()}
        if changed := [name for name, value in values.items() if logged.get(name, value) != value]:
            warn(f"MLflow cannot change a run's parameters, so it keeps the first values of {', '.join(changed)}.")
        fresh = [Param(name, value) for name, value in values.items() if name not in logged]
        self.experiment.log_batch(self.run_id, params=fresh, synchronous=self._synchronous)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        from mlflow.entities import Metric

        named = {_key(name): value for name, value in prefixed(metrics, self._prefix).items()}
        now = time.time_ns() // 1_000_000
        fresh = [Metric(name, float(v), now, step or 0) for name, v in unlogged(named, step, self._last_steps).items()]
        self.experiment.log_batch(self.run_id, metrics=fresh, synchronous=self._synchronous)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._uploads.after_save(checkpoint_callback)

    def finalize(self, status: str = "success") -> None:
        self._last_steps = {}
        if self._experiment_id is not None and is_rank_zero():
            self._uploads.flush()
            self.experiment.set_terminated(self.run_id, "FINISHED" if status in ("success", "finished") else "FAILED")

    def resume_state(self) -> dict[str, Any]:
        return {"experiment_name": self._experiment_name, "run_id": self._run_id}

    def resume(self, state: dict[str, Any], step: int) -> None:
        from mlflow.exceptions import MlflowException

        if not is_rank_zero():
            return
        client = self._connect()
        if state.get("run_id") and state.get("experiment_name") == self._experiment_name and not self._id_is_given:
            try:
                is_there = client.get_run(state["run_id"]).info.lifecycle_stage == "active"
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                is_there = False
            if is_there:
                self._run_id, self._experiment_id = state["run_id"], None
            else:
                notice(f"MLflow no longer has the checkpoint's run {state['run_id']}, so a new one starts.")
        if self._run_id:  # MLflow cannot drop steps, so those that it has are not sent again.
            for name in client.get_run(self._run_id).data.metrics:
                self._last_steps[name] = max(metric.step for metric in client.get_metric_history(self._run_id, name))
            client.update_run(self._run_id, status="RUNNING")

    def agree_on_version(self, broadcast: Callable[[Any], Any]) -> None:
        self._experiment_id, self._run_id = agreed(broadcast, lambda: (self.experiment_id, self.run_id))

    def _connect(self) -> Any:
        if self._client is None:
            from mlflow import MlflowClient

            if self._uri.startswith("file:") and "MLFLOW_ALLOW_FILE_STORE" not in os.environ:
                os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
                notice(
                    f"MLflow logs to the folder {self.save_dir}. `mlflow ui` needs MLFLOW_ALLOW_FILE_STORE=true too."
                )
            self._client = MlflowClient(self._uri)
        return self._client

    def _create_run(self, client: Any) -> Any:
        from mlflow.tracking.context.registry import resolve_tags

        found = client.get_experiment_by_name(self._experiment_name)
        number = (
            found.experiment_id if found else client.create_experiment(self._experiment_name, self._artifact_location)
        )
        return client.create_run(number, tags=resolve_tags(self._tags), run_name=self._run_name)

    def _upload(self, path: str, is_best: bool) -> None:
        self.experiment.log_artifact(self.run_id, path, Path(path).stem)


def _key(name: str) -> str:
    """MLflow takes few characters in a name, and its folder store makes a path of it."""
    parts = re.sub(r"[^\w.\- /]", "_", name).split("/")
    key = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)[:_LONGEST_NAME]
    if key != name:
        warn(f"MLflow does not take the name {name!r}, so it is logged as {key!r}.")
    return key
