"""Logs to MLflow."""

import atexit
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlparse

from accel.checkpoint.atomic import local_path
from accel.errors import MisconfigurationException
from accel.loggers.base import Logger, Silent, agreed, flat, is_rank_zero, plain, prefixed, require
from accel.loggers.csv_logs import CSVLogger
from accel.loggers.mlflow_run import Run, is_refusal, with_keys
from accel.loggers.sender import Row, Sender
from accel.loggers.uploads import Uploads
from accel.notices import notice

_LONGEST_VALUE = 6000
_STATUSES = {"success": "FINISHED", "finished": "FINISHED", "stopped": "KILLED"}
_NOT_ALLOWED = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED")
END_PATIENCE = 10.0


class MLFlowLogger(Logger):
    """Logs to one MLflow run. A server is written to from the background.

    Characters other than letters, digits and `_-. /` in a name become `_`, with a suffix if that name is taken. A run
    ends as `FINISHED`, `FAILED`, or after a signal `KILLED`. What is logged before `fit` has read its checkpoint goes
    to a run of its own, so log it in `on_fit_start`. For a folder store, it sets `MLFLOW_ALLOW_FILE_STORE` if you have
    not.

    A refusal, such as wrong credentials, is an error at the start and later a warning. While the server is down:

    - Training begins at once, or after 5 seconds if the server hangs.
    - Up to 200,000 values wait in memory, and in each checkpoint. Beyond that, rows are thinned out, with a warning.
    - Up to four checkpoints wait for their upload, as hard links. Further ones that are deleted meanwhile are left out.
    - At a signal, the checkpoint is saved first. The logger then waits at most 10 seconds, and for no upload, and the
      run stays `RUNNING`.
    - At the end, it gives up after 10 seconds without progress, and 10 more for `log_model`. Unsent rows go to a CSV
      log in `mlruns-unsent/`, beside `save_dir`, and sending goes on while the process lives.

    Args:
        experiment_name: The experiment, which is made if it does not exist.
        run_name: The name of a new run.
        tracking_uri: The server or store. By default the variable `MLFLOW_TRACKING_URI`, or else `save_dir`.
        tags: The tags of a new run.
        save_dir: The local folder to log to, if there is no URI.
        log_model: True uploads the kept checkpoints when a run ends, and "all" uploads each as it is saved.
        prefix: Goes before each metric's name, with a hyphen.
        artifact_location: Where a new experiment keeps its artifacts.
        run_id: The run to log to. By default a new one, or that of a resumed run.
        synchronous: Have each call wait for the server, except in an outage.
    """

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
        uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or local_path(save_dir).absolute().as_uri()
        texts = {name: str(value)[:_LONGEST_VALUE] for name, value in (plain(tags) or {}).items()}
        self._run = Run(str(uri), experiment_name, run_name, with_keys(texts, {}), artifact_location, run_id)
        self._unsent_dir = f"{os.path.abspath(os.path.expanduser(save_dir or 'mlruns'))}-unsent"
        self._prefix = prefix
        self._id_is_given = run_id is not None
        self._synchronous = synchronous
        warned: set[str] = set()
        self._sender = Sender("Logging to MLflow", is_refusal, warned)
        uploader = None if self._run.is_local else Sender("Uploading to MLflow", is_refusal, warned, slow_jobs=True)
        self._uploads = Uploads(log_model, self._upload, uploader)
        self._keys: dict[str, dict[str, str]] = {"metrics": {}, "params": {}}
        self._params: dict[str, str] = {}
        self._labels: tuple[str, str] | None = None  # `name` and `version`, which a checkpoint's folder is named by.
        self._is_used = self._has_news = False

    @property
    def experiment(self) -> Any:
        """The `MlflowClient`, with this logger's run made unless the server is down. Its calls wait for the server."""
        if not is_rank_zero():
            return Silent()
        self._open()
        return self._run.client

    @property
    def run_id(self) -> str | None:
        """The run's id. None while a server that is down has not made the run."""
        self._open()
        return self._run.run_id

    @property
    def experiment_id(self) -> str | None:
        """The experiment's id, once the server has told it."""
        self._open()
        return self._run.experiment_id

    @property
    def name(self) -> str | None:
        """The experiment's id, or its name if the server was down when the run began."""
        self._open()
        return self._labels[0] if self._labels else None

    @property
    def version(self) -> str | None:
        """The run's id, or its tag `accel.token` if the server was down when the run began."""
        self._open()
        return self._labels[1] if self._labels else self._run.run_id

    @property
    def save_dir(self) -> str | None:
        from urllib.request import url2pathname

        return url2pathname(urlparse(self._run.uri).path) if self._run.uri.startswith("file:") else None

    def log_hyperparams(self, params: Any) -> None:
        if is_rank_zero():
            texts = {name: str(value)[:_LONGEST_VALUE] for name, value in flat(params).items()}
            self._params = {**texts, **self._params}
            self._send(partial(self._run.log_params, with_keys(texts, self._keys["params"])))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if is_rank_zero():
            numbers = {str(name): float(value) for name, value in prefixed(metrics, self._prefix).items()}
            row = Row(with_keys(numbers, self._keys["metrics"]), int(step or 0), time.time_ns() // 1_000_000)
            self._send(self._run.log_rows, row)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._uploads.after_save(checkpoint_callback)

    def finalize(self, status: str = "success") -> None:
        if not self._is_used or not is_rank_zero():
            return
        is_stopped = status == "stopped"
        try:
            if not is_stopped or self._run.is_local:  # A scheduler that has sent a signal does not wait for uploads.
                self._uploads.finish(self._server_answers)
        finally:
            self._send(partial(self._run.end, _STATUSES.get(status, "FAILED")))
            self._finish(is_stopped)

    def finalize_stopped(self) -> None:
        self.finalize("stopped")

    def resume_state(self) -> dict[str, Any]:
        return {
            "experiment_name": self._run.experiment_name,
            "run_id": self._run.run_id,
            "token": self._run.token,
            "labels": self._labels,
            "keys": {kind: dict(keys) for kind, keys in self._keys.items()},
            "unsent": [tuple(row) for row in self._sender.rows()],  # A resumed run does not log these steps again.
        }

    def resume(self, state: dict[str, Any], step: int) -> None:
        if not is_rank_zero():
            return
        run = self._run
        goes_on = state.get("experiment_name") == run.experiment_name and bool(state.get("run_id") or "token" in state)
        if self._id_is_given:
            goes_on = state.get("run_id") == run.run_id
        elif goes_on:
            token = state["token"] if re.fullmatch(r"[0-9a-f]+", state.get("token", "")) else run.token
            run = replace(run, run_id=state["run_id"], token=token, may_be_gone=True, experiment_id=None, last_steps={})
            self._run, self._labels = run, None
        if not goes_on and run.run_id is None:
            return
        self._open()
        self._send(run.rejoin)
        if goes_on:
            if state.get("labels") and state["run_id"] in (None, run.run_id):
                self._labels = tuple(state["labels"])
            for kind, keys in state.get("keys", {}).items():
                self._keys[kind] = dict(keys)
            for row in state.get("unsent", ()):
                self._send(run.log_rows, Row(*row))

    def agree_on_version(self, broadcast: Callable[[Any], Any]) -> None:
        ids = agreed(broadcast, lambda: (self.experiment_id, self.run_id, self._labels))
        if not is_rank_zero():
            self._run.experiment_id, self._run.run_id, self._labels = ids

    def _open(self) -> None:
        """Asks for the run, once. A server that answers with a refusal stops the run here, before any work is done."""
        if self._labels or not is_rank_zero():
            return
        from mlflow.tracking.context.registry import resolve_tags

        run, refusals = self._run, []
        run.tags = resolve_tags(run.tags)  # Its imports are slow, and must not count as the server's time.

        def open_run() -> None:
            try:
                run.open()
            except Exception as error:
                if not is_refusal(error) and getattr(error, "error_code", None) not in _NOT_ALLOWED:
                    raise
                refusals.append(error)

        self._send(run.open if run.is_local else open_run)
        self._sender.wait()
        if refusals:
            self._is_used = False
            raise refusals[0]
        self._labels = run.experiment_id or re.sub(r"\W", "_", run.experiment_name)[:60], run.run_id or run.token

    def _send(self, call: Callable[..., object], row: Row | None = None) -> None:
        self._is_used = True
        if self._run.is_local:
            self._allow_folder()
            call(*([[row]] if row else []))
            return
        if not self._has_news:
            self._has_news = True
            atexit.register(self._finish)  # A loop of the user's own may never call `finalize`.
        self._sender.put(call, row)
        if self._synchronous:
            self._sender.wait()

    def _server_answers(self) -> bool:
        self._send(self._run.open)
        return self._sender.finish(END_PATIENCE)

    def _finish(self, is_stopped: bool = False) -> None:
        """Waits for what is queued. What cannot be sent goes on the disk, since the process may end next."""
        atexit.unregister(self._finish)
        self._has_news = False
        if self._sender.wait() if is_stopped else self._sender.finish(END_PATIENCE):
            return
        where = ""
        if rows := self._sender.rows():
            try:
                where = f" and {len(rows):,} rows, which are in {self._set_aside(rows)}"
            except (OSError, MisconfigurationException) as error:
                where = f" and {len(rows):,} rows, which could not be kept on the disk either ({error})"
        notice(f"MLflow still lacks the run's end{where}. Sending goes on until this process ends.")

    def _set_aside(self, rows: list[Row]) -> str:
        copy = CSVLogger(self._unsent_dir, name="", flush_logs_every_n_steps=2**62)
        copy.log_hyperparams(self._params)
        for row in rows:
            copy.log_metrics(row.metrics, row.step)
        copy.save()
        return copy.log_dir

    def _allow_folder(self) -> None:
        if self._run.uri.startswith("file:") and "MLFLOW_ALLOW_FILE_STORE" not in os.environ:
            os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
            notice(f"MLflow logs to the folder {self.save_dir}. `mlflow ui` needs MLFLOW_ALLOW_FILE_STORE=true too.")

    def _upload(self, path: str, is_best: bool) -> None:
        if self._run.is_local:
            self._open()
        self._run.upload(path)
