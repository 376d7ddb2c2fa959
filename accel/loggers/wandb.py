"""Logs to Weights & Biases."""

import atexit
import json
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from accel.checkpoint.atomic import local_path, replacing
from accel.errors import MisconfigurationException
from accel.loggers.base import Logger, Silent, agreed, is_rank_zero, plain, prefixed, require, unlogged
from accel.loggers.sender import Sender, summary
from accel.loggers.uploads import Uploads
from accel.loggers.wandb_sync import Retries, Sync, limit_exit
from accel.notices import warn

_STEP = "trainer/global_step"
# W&B's own process sends, retries and catches up. It waits for the server only when a run opens and when it closes.
_OPEN_SECONDS = 15.0
_CLOSE_SECONDS = 30.0
_UPLOAD_SECONDS = 600.0


class WandbLogger(Logger):
    """Logs to one W&B run, with `trainer/global_step` as its x axis.

    If W&B is down at the start, the run goes on offline after its login and 15 seconds more (`WANDB_INIT_TIMEOUT`),
    and a process beside it sends that run once W&B answers. When the process ends, it waits 30 seconds for uploads, or
    600 with `log_model` unless a signal stopped it (`WANDB_FINISH_TIMEOUT`). What is unsent stays on disk for
    `wandb sync --include-online`.

    A resumed run learns its logged steps from `save_dir/wandb/accel-steps-ID.json`; without that file, those after the
    checkpoint appear twice. Offline, each start makes its own folder under the same id. A run that was opened before
    `fit`, by `wandb.init` or `experiment`, cannot become the checkpoint's: pass `id`.

    Args:
        name: The run's name.
        save_dir: The local folder in which W&B keeps `wandb/`.
        version: The id of the run to log to. By default a new one, or that of a resumed run.
        offline: Send nothing, and keep the run in `save_dir`.
        dir: Another name for `save_dir`.
        id: Another name for `version`.
        project: By default the variable `WANDB_PROJECT`, or else "lightning_logs".
        log_model: True uploads the kept checkpoints when a run ends, and "all" uploads each as it is saved.
        experiment: An open `wandb.Run` to log to.
        prefix: Goes before each metric's name, with a hyphen.
        checkpoint_name: The name of the uploaded artifact. By default `model-` and the run's id.
        add_file_policy: W&B's `policy` for an artifact's files: "mutable" or "immutable".
        **kwargs: For `wandb.init`.
    """

    def __init__(
        self,
        name: str | None = None,
        save_dir: str | os.PathLike[str] = ".",
        version: str | None = None,
        offline: bool = False,
        dir: str | os.PathLike[str] | None = None,
        id: str | None = None,
        project: str | None = None,
        log_model: bool | str = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: str = "mutable",
        **kwargs: Any,
    ) -> None:
        require("wandb", "WandbLogger")
        if offline and log_model:
            raise MisconfigurationException("WandbLogger cannot upload checkpoints offline. Drop `log_model`.")
        self._save_dir = str(local_path(dir or save_dir or "."))
        self._project = project or os.environ.get("WANDB_PROJECT", "lightning_logs")
        self._id = version or id
        self._id_is_given = self._id is not None or experiment is not None
        kwargs = {key: value for key, value in kwargs.items() if value is not None}  # A saved config lists them all.
        self._options = {"name": name, **({"mode": "offline"} if offline else {}), **kwargs}
        self._run = experiment
        self._is_cut_off = self._has_failed = self._is_stopped = False
        self._retries = Retries()
        self._prefix = prefix
        self._checkpoint_name = checkpoint_name
        self._file_policy = add_file_policy
        self._uploads = Uploads(log_model, self._upload, Sender("Uploading to W&B", _is_refusal, set(), slow_jobs=True))
        self._close_seconds = _UPLOAD_SECONDS if log_model else _CLOSE_SECONDS
        self._steps_before_resume: dict[str, int] = {}
        self._last_steps: dict[str, int] = {}

    @property
    def name(self) -> str:
        return self._project

    @property
    def version(self) -> str | None:
        return self._id if self._run is None else self._run.id

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def experiment(self) -> Any:
        """The `wandb.Run`."""
        if not is_rank_zero():
            return Silent()
        if self._run is None:
            import wandb

            if wandb.run is not None:
                warn("WandbLogger uses the W&B run that is already open. For a new one, call `wandb.finish()` first.")
            Path(self._save_dir).mkdir(parents=True, exist_ok=True)  # W&B would quietly use a temporary folder.
            self._run = wandb.run or self._open()
            with self._reaching() as run:
                run.define_metric(_STEP)
                run.define_metric("*", step_metric=_STEP, step_sync=True)
        return self._run

    def _open(self) -> Any:
        import wandb

        limits = {"init_timeout": _OPEN_SECONDS, "finish_timeout": self._close_seconds}
        known = wandb.Settings.model_fields  # Older releases lack the second.
        settings = {k: v for k, v in limits.items() if k in known and f"WANDB_{k.upper()}" not in os.environ}
        given = self._options.get("settings", {})
        settings |= given if isinstance(given, Mapping) else {k: getattr(given, k) for k in given.model_fields_set}
        options: dict[str, Any] = {"project": self._project, "dir": self._save_dir, "id": self._id}
        options |= {"resume": "allow" if self._id else None, **self._options, "settings": settings}
        try:
            return wandb.init(**options)
        except wandb.errors.CommError as error:
            if isinstance(error, wandb.errors.AuthenticationError):
                raise
            cause = summary(error)
        run = wandb.init(**{**options, "mode": "offline"})
        folder = os.path.dirname(run.dir)
        warn(
            f"W&B could not open the run ({cause}). Training goes on with an offline run, which is sent once W&B "
            f"answers, or by `wandb sync {shlex.quote(folder)}`."
        )
        atexit.register(self._catch_up, run, Sync(folder, run.settings))
        return run

    def _catch_up(self, run: Any, sync: Sync) -> None:
        with suppress(OSError):
            run.finish(exit_code=int(self._has_failed))
        sync.finish(_finish_timeout() or (_CLOSE_SECONDS if self._is_stopped else self._close_seconds))

    @contextmanager
    def _reaching(self) -> Iterator[Any]:
        """The run. Its calls go to W&B's process on this host, which can die."""
        run = self.experiment
        try:
            yield run
        except ConnectionError as error:
            if not self._is_cut_off:
                self._is_cut_off = True
                warn(f"W&B's process has ended ({summary(error)}). Training goes on, but W&B gets no more of it.")

    def log_hyperparams(self, params: Any) -> None:
        with self._reaching() as run:
            run.config.update(plain(params) or {}, allow_val_change=True)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not is_rank_zero():
            return
        metrics = prefixed(metrics, self._prefix)
        with self._reaching() as run:
            self._retries.warn_once(run)
            if step is None:
                run.log(metrics)
                return
            if not (metrics := unlogged(metrics, step, self._steps_before_resume)):
                return
            run.log({**metrics, _STEP: step})
            # W&B cannot drop steps, and an offline run cannot be asked for them. So they are noted beside its files.
            self._last_steps.update(dict.fromkeys(metrics, int(step)))
            self._steps_file().parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._steps_file(), "w", durable=False) as file:
                json.dump(self._last_steps, file)

    def watch(self, model: Any, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True) -> None:
        """Have W&B record the model's gradients or weights.

        `log`, `log_freq` and `log_graph` go to the run's `watch`.
        """
        self.experiment.watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    def log_table(
        self, key: str, columns: Any = None, data: Any = None, dataframe: Any = None, step: int | None = None
    ) -> None:
        """Log a `wandb.Table` at `step`, from `columns` and `data`, or from a `dataframe`."""
        import wandb

        self.log_metrics({key: wandb.Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table
    """Another name for `log_table`."""

    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: list[Any]) -> None:
        """Log images at `step`. Each further keyword, such as `caption`, has one entry for each image."""
        self._log_media("Image", key, images, step, kwargs)

    def log_audio(self, key: str, audios: list[Any], step: int | None = None, **kwargs: list[Any]) -> None:
        """Like `log_image`: log sounds at `step`."""
        self._log_media("Audio", key, audios, step, kwargs)

    def log_video(self, key: str, videos: list[Any], step: int | None = None, **kwargs: list[Any]) -> None:
        """Like `log_image`: log videos at `step`."""
        self._log_media("Video", key, videos, step, kwargs)

    def _log_media(self, kind: str, key: str, items: list[Any], step: int | None, options: dict[str, Any]) -> None:
        import wandb

        make, entries = getattr(wandb, kind), zip(items, *options.values(), strict=True)
        self.log_metrics({key: [make(x, **dict(zip(options, rest, strict=True))) for x, *rest in entries]}, step)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._uploads.after_save(checkpoint_callback)

    def finalize(self, status: str) -> None:
        """The run stays open, for `test` after `fit`. W&B closes it when the process ends."""
        self._steps_before_resume, self._has_failed, self._is_stopped = {}, status == "failed", False
        if status == "success":
            deadline = time.monotonic() + _UPLOAD_SECONDS
            self._uploads.finish(lambda: time.monotonic() < deadline)

    def finalize_stopped(self) -> None:
        """A scheduler that has sent a signal does not wait for uploads, and requeues only a job that has exited."""
        super().finalize_stopped()
        self._is_stopped = True
        if self._run is not None and not self._run.offline and self._close_seconds > _CLOSE_SECONDS:
            limit_exit(_finish_timeout() or _CLOSE_SECONDS, os.path.dirname(self._run.dir), lambda: self._is_stopped)

    def resume_state(self) -> dict[str, Any]:
        return {"project": self._project, "id": self.version}

    def resume(self, state: dict[str, Any], step: int) -> None:
        if not is_rank_zero():
            return
        if state.get("id") and state.get("project") == self._project and not self._id_is_given:
            if self._run is None:
                self._id = state["id"]
            elif self._run.id != state["id"]:
                warn(
                    f"This W&B run began before the checkpoint was read. To go on in its run, pass id={state['id']!r}."
                )
        with suppress(FileNotFoundError, ValueError):
            self._last_steps = json.loads(self._steps_file().read_bytes())
        self._steps_before_resume = dict(self._last_steps)

    def agree_on_version(self, broadcast: Callable[[Any], Any]) -> None:
        self._id = agreed(broadcast, lambda: self.experiment.id)

    def _steps_file(self) -> Path:
        return Path(self._save_dir, "wandb", f"accel-steps-{quote(str(self.version), safe='')}.json")

    def _upload(self, path: str, is_best: bool) -> None:
        import wandb

        name = self._checkpoint_name or f"model-{self.version}"
        artifact = wandb.Artifact(name, type="model", metadata={"original_filename": os.path.basename(path)})
        add = artifact.add_dir if os.path.isdir(path) else artifact.add_file
        add(path, name="model.ckpt", policy=self._file_policy)
        self.experiment.log_artifact(artifact, aliases=["latest", "best"] if is_best else ["latest"])


def _finish_timeout() -> float:
    return float(os.environ.get("WANDB_FINISH_TIMEOUT") or 0)


def _is_refusal(error: Exception) -> bool:
    import wandb

    return not isinstance(error, wandb.errors.CommError | ConnectionError | TimeoutError)
