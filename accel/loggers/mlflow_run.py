"""One MLflow run: every request that the logger makes for it, and the names that MLflow takes."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel.loggers.base import unlogged
from accel.loggers.sender import PATIENCE, Row
from accel.notices import notice, warn

_LONGEST_NAME = 250
_TOKEN_TAG = "accel.token"
_REFUSALS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE", "BAD_REQUEST")


def is_refusal(error: Exception) -> bool:
    """Whether the same request would fail again."""
    return getattr(error, "error_code", None) in _REFUSALS or isinstance(error, ImportError | FileNotFoundError)


@dataclass(eq=False)
class Run:
    uri: str
    experiment_name: str
    name: str | None
    tags: dict[str, str]
    artifact_location: str | None
    run_id: str | None
    token: str = field(default_factory=lambda: os.urandom(16).hex())
    """It names the run before the server has, and finds it again if the server's answer was lost."""
    may_be_gone: bool = False
    experiment_id: str | None = None
    """Set once the run is open."""
    last_steps: dict[str, int] = field(default_factory=dict)
    _client: Any = None

    @property
    def is_local(self) -> bool:
        return self.uri.startswith(("file:", "sqlite:")) or ("://" not in self.uri and self.uri != "databricks")

    @property
    def client(self) -> Any:
        if self._client is None:
            from mlflow import MlflowClient

            self._client = MlflowClient(self.uri)
        return self._client

    def open(self) -> Any:
        """The client, once the server answers and has this run."""
        if self.uri.startswith(("http://", "https://")):
            from mlflow.utils.credentials import get_default_host_creds
            from mlflow.utils.rest_utils import http_request

            # The client would sleep for minutes between its own tries, and so be late to see an outage end.
            http_request(get_default_host_creds(self.uri), "/health", "GET", max_retries=0, timeout=PATIENCE)
        if self.experiment_id is None:
            info = (self._find() or self._create()).info
            self.run_id, self.experiment_id = info.run_id, info.experiment_id
        return self.client

    def rejoin(self) -> None:
        """MLflow cannot drop steps, so those that it has are not sent again."""
        client = self.open()
        for name in client.get_run(self.run_id).data.metrics:
            self.last_steps[name] = max(metric.step for metric in client.get_metric_history(self.run_id, name))
        client.update_run(self.run_id, status="RUNNING")

    def log_rows(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, row.milliseconds, row.step)
            for row in rows
            for name, value in unlogged(row.metrics, row.step, self.last_steps).items()
        ]
        self.open().log_batch(self.run_id, metrics=metrics, synchronous=True)

    def log_params(self, values: dict[str, str]) -> None:
        from mlflow.entities import Param

        logged = self.open().get_run(self.run_id).data.params
        fresh = [Param(name, value) for name, value in values.items() if name not in logged]
        self.client.log_batch(self.run_id, params=fresh, synchronous=True)
        if changed := [name for name, value in values.items() if logged.get(name, value) != value]:
            say = warn if self.is_local else notice  # In the background, a warning that raises would be tried again.
            say(f"MLflow cannot change a run's parameters, so it keeps the first values of {', '.join(changed)}.")

    def upload(self, path: str) -> None:
        if self.experiment_id is None:  # Uploads have a thread of their own, which must not make a second run.
            raise ConnectionError("the server has not made the run yet")
        self.open().log_artifact(self.run_id, path, Path(path).stem)

    def end(self, status: str) -> None:
        self.last_steps = {}
        self.open().set_terminated(self.run_id, status)

    def _find(self) -> Any:
        from mlflow.exceptions import MlflowException

        if self.run_id is None:
            return None
        try:
            run = self.client.get_run(self.run_id)
            if run.info.lifecycle_stage == "active" or not self.may_be_gone:
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST" or not self.may_be_gone:
                raise
        notice(f"MLflow no longer has the checkpoint's run {self.run_id}, so a new one starts.")
        self.run_id = None
        return None

    def _create(self) -> Any:
        experiment, tags = self._experiment(), self.tags
        if not self.is_local:
            tags = {**tags, _TOKEN_TAG: self.token}
            if made := self.client.search_runs([experiment], f"tags.`{_TOKEN_TAG}` = '{self.token}'", max_results=1):
                return made[0]
        return self.client.create_run(experiment, tags=tags, run_name=self.name)

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if found := self.client.get_experiment_by_name(self.experiment_name):
            return found.experiment_id
        try:
            return self.client.create_experiment(self.experiment_name, self.artifact_location)
        except MlflowException:
            if found := self.client.get_experiment_by_name(self.experiment_name):  # Another job was quicker.
                return found.experiment_id
            raise


def with_keys(values: Mapping[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """`values` under keys that MLflow takes. `keys` has the key of each name so far, and no two names share one."""
    if fresh := [name for name in values if name not in keys]:
        taken = set(keys.values())
        for name in sorted(fresh, key=lambda name: _allowed(name) != name):  # A name that needs no change keeps it.
            key = _allowed(name)
            while key in taken:
                key = f"{key[: _LONGEST_NAME - 9]}-{zlib.crc32(ascii((name, key)).encode()):08x}"
            taken.add(keys.setdefault(name, key))
            if key != name:
                why = "does not take the name" if _allowed(name) != name else "already has another value named"
                warn(f"MLflow {why} {name!r}, so it is logged as {key!r}.")
    return {keys[name]: value for name, value in values.items()}


def _allowed(name: str) -> str:
    """MLflow takes few characters in a name, and its folder store makes a path of it."""
    parts = re.sub(r"[^\w.\- /]", "_", name)[:_LONGEST_NAME].split("/")
    key = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    return key if len(key) <= _LONGEST_NAME else f"{key[: _LONGEST_NAME - 1]}_"
