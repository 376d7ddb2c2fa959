"""The default logger: `metrics.csv` and `hparams.yaml` in a folder for each run."""

import csv
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

from accel.checkpoint.atomic import replacing
from accel.checkpoint.storage import any_path
from accel.errors import MisconfigurationException
from accel.loggers.base import Silent, is_rank_zero, plain, prefixed
from accel.loggers.folder import FolderLogger, one_folder
from accel.loggers.mirror import Mirror
from accel.notices import notice

Row = dict[str, Any]

_FLUSH_SECONDS = 10.0


class CSVLogger(FolderLogger):
    """Writes one row for each call of `log_metrics` to `save_dir/name/version_N/metrics.csv`.

    A killed run leaves a readable file. A name or text that starts with `=`, `+`, `-`, `@` or `'` gets a leading `'`,
    so that a spreadsheet does not run it. A new run in a `version` that has rows moves them to `metrics.csv.dropped-N`,
    where Lightning deletes them. The hyperparameters go to `hparams.yaml`.

    Args:
        save_dir: A folder or a URL.
        name: The experiment's folder in it.
        version: A number N for `version_N`, or a folder's name. By default the next number, or that of a resumed run.
        prefix: Goes before each metric's name, with a hyphen.
        flush_logs_every_n_steps: The most steps between two writes. It also writes when a row comes more than 10
            seconds after the last write, at each epoch's end and before each checkpoint.
        root_dir: Fabric's name for `save_dir`.
        storage_options: fsspec's options for the URL.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
        *,
        root_dir: str | os.PathLike[str] | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(one_folder(save_dir, root_dir), name, version, storage_options)
        if flush_logs_every_n_steps < 1:
            raise MisconfigurationException(f"`flush_logs_every_n_steps` is {flush_logs_every_n_steps}; use 1 or more.")
        self._prefix = prefix
        self._flush_every = flush_logs_every_n_steps
        self._file: MetricsFile | None = None
        self._mirror: Mirror | None = None
        self._flushed_step = -1
        self._flushed_time = time.monotonic()

    @property
    def experiment(self) -> Any:
        """The open file. On ranks above 0, an object that takes any call and does nothing."""
        if not is_rank_zero():
            return Silent()
        if self._file is None:
            self._open(rows=0, last_step=-1)
        return self._file

    def agree_on_version(self, broadcast: Callable[[Any], Any]) -> None:
        super().agree_on_version(broadcast)
        if is_rank_zero():  # Now, so that a store's outage cannot fail the first row, long after the start.
            self._own_mirror().open()

    def _own_mirror(self) -> Mirror:
        if self._mirror is None or self._mirror.folder != self.log_dir:
            if self._mirror is not None:
                self._mirror.close()
            self._mirror = Mirror(self.log_dir, fetch="metrics.csv*")
        return self._mirror

    def log_hyperparams(self, params: Any = None) -> None:
        self._write_hparams(params)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not is_rank_zero():
            return
        file = self.experiment
        step = file.rows if step is None else int(step)
        file.log_metrics(prefixed(metrics, self._prefix), step)
        steps_are_due = max(step - self._flushed_step, len(file.pending)) >= self._flush_every
        if steps_are_due or time.monotonic() - self._flushed_time > _FLUSH_SECONDS:
            self._flush(file, upload=file.mirror.is_due)

    def save(self) -> None:
        if self._file is not None:
            self._flush(self._file, upload=True)

    def _flush(self, file: "MetricsFile", upload: bool) -> None:
        file.save()
        self._flushed_step, self._flushed_time = file.last_step, time.monotonic()
        if upload:
            file.mirror.push()

    def finalize(self, status: str) -> None:
        self.save()
        if self._mirror is not None:
            self._mirror.close()

    def resume_state(self) -> dict[str, Any]:
        # A step has several rows, and a checkpoint can fall between them: only a count tells which came before it.
        file = self._file
        return {**super().resume_state(), "rows": file.rows if file else 0, "last_step": file.last_step if file else -1}

    def resume(self, state: dict[str, Any], step: int) -> None:
        self.save()
        if not is_rank_zero() or not self._rejoin(state):
            return
        self._claim()
        if state.get("run_id") == self._run_id:
            self._open(state["rows"], state["last_step"])
        else:
            self._open(None, step - 1)

    def _open(self, rows: int | None, last_step: int) -> None:
        self._claim()
        self._file = MetricsFile(self._own_mirror())
        self._file.rewind(rows, last_step)


class MetricsFile:
    """Appends whole rows, and replaces the file atomically when its columns change."""

    def __init__(self, mirror: Mirror) -> None:
        self.metrics_file_path = str(any_path(mirror.folder) / "metrics.csv")
        self.mirror = mirror
        self.rows = 0
        self.last_step = -1
        self.pending: list[Row] = []
        self._columns: list[str] = []

    @property
    def _path(self) -> Path:
        return self.mirror.open() / "metrics.csv"

    def log_metrics(self, metrics: Mapping[str, Any], step: int) -> None:
        row = {_as_text(str(name)): _cell(value) for name, value in metrics.items()}
        self.pending.append({**row, "step": step})
        self.rows += 1
        self.last_step = max(self.last_step, step)

    def save(self) -> None:
        if not self.pending:
            return
        self._columns = self._read_columns() or self._columns  # Another job that resumed this log may have added some.
        columns = sorted({*self._columns, *chain.from_iterable(self.pending)})
        if set(columns) == set(self._columns) and self._path.exists():
            self._append()
        else:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._replace(self._path, columns, chain(self._read(), self.pending))
            self._columns = columns
        self.pending = []

    def rewind(self, rows: int | None, last_step: int) -> None:
        """Keeps the first `rows` rows, up to `last_step`, of a file that is already there. Sets the others aside."""
        if not self._path.exists():
            return
        kept: list[Row] = []
        dropped: list[Row] = []
        with _open_csv(self._path) as file:
            text = file.read()
        reader = csv.DictReader(io.StringIO(text, newline=""))
        found = list(reader)
        # Without a count to vouch for it, a last line that lacks its ending was cut by a kill.
        whole = rows if rows is not None else len(found) - (not text.endswith("\n"))
        for index, row in enumerate(found):
            step = row.get("step") or ""
            is_kept = index < whole and step.isdecimal() and int(step) <= last_step
            (kept if is_kept else dropped).append(row)
        columns = list(reader.fieldnames or [])
        if dropped:
            names = (self._path.with_name(f"{self._path.name}.dropped-{number}") for number in count(1))
            aside = next(path for path in names if not path.exists())
            if kept:
                self._replace(aside, columns, dropped)
            else:  # It may be another program's file, so it keeps every byte.
                self._path.rename(aside)
            notice(
                f"{len(dropped)} rows of {self.metrics_file_path} are not part of this run; they are in {aside.name}."
            )
        self._columns = columns if kept else []
        if kept:
            self._replace(self._path, columns, kept)
        else:
            self._path.unlink(missing_ok=True)
        self.rows = len(kept)
        self.last_step = max((int(row["step"]) for row in kept), default=-1)

    def _read_columns(self) -> list[str]:
        if not self._path.exists():
            return []
        with _open_csv(self._path) as file:
            return next(csv.reader(file), [])

    def _read(self) -> Iterator[Row]:
        if self._path.exists():
            with _open_csv(self._path) as file:
                yield from csv.DictReader(file)

    def _append(self) -> None:
        text = io.StringIO(newline="")
        csv.DictWriter(text, self._columns).writerows(self.pending)
        size = self._path.stat().st_size
        try:
            with open(self._path, "ab") as file:
                file.write(text.getvalue().encode(errors="backslashreplace"))
        except OSError:
            os.truncate(self._path, size)  # A full disk must not leave half a row.
            raise

    def _replace(self, path: Path, columns: list[str], rows: Iterable[Row]) -> None:
        with replacing(
            path, "w", durable=bool(self._columns), encoding="utf-8", errors="backslashreplace", newline=""
        ) as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)


def _open_csv(path: Path) -> IO[str]:
    """Between two runs, a spreadsheet or an editor may have saved the file in its own encoding."""
    with open(path, "rb") as file:
        is_utf16 = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    return open(path, encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace", newline="")


def _cell(value: Any) -> Any:
    value = plain(value)
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return _as_text(value) if isinstance(value, str) else value


def _as_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) or text.startswith(("\t", "\r")) else text
