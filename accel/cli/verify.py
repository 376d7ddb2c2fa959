"""`accel verify`. Each run is a new process, which runs this file."""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from accel.cli.common import add_config_arguments, config_from, print_json
from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.config.loading import Config
    from accel.testing.records import Job, Record

_NO_OUTPUT = ["trainer.logger=false", "trainer.profiler=null"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    from accel.testing.processes import mirror
    from accel.testing.verification import check_promises

    with tempfile.TemporaryDirectory(prefix="accel-verify-") as name:
        folder = Path(name)
        working = mirror(folder)
        try:
            report = check_promises(partial(_in_new_process, args.configs, folder, working), True, [])
        except MisconfigurationException as error:
            raise MisconfigurationException(str(error).replace(str(working), os.getcwd())) from None
    if args.json:
        print_json(report.as_dict())
    else:
        print(report)
    return 0 if report.ok else 1


def _in_new_process(words: list[str], folder: Path, working: Path, job: "Job") -> "Record":
    import psutil

    from accel.testing.processes import collect, trial_variables

    (folder / "job").write_bytes(pickle.dumps((words, job)))
    variables = trial_variables(folder) | {"PYTHONDONTWRITEBYTECODE": "1"}
    if "PYTHONPATH" in variables:
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, variables["PYTHONPATH"].split(os.pathsep)))
    command = [sys.executable, "-m", __name__, str(folder)]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            command, cwd=working, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            return collect(folder, process.wait())
        finally:
            if process.poll() is None:
                started = psutil.Process(process.pid)
                for each in (*started.children(recursive=True), started):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()


def _load(words: list[str], folder: Path) -> "Config":
    """The config without its loggers, whose constructors may already write or call a service."""
    try:
        return config_from(argparse.Namespace(configs=[*words, *_NO_OUTPUT]))
    except MisconfigurationException:
        # Another value may refer to a logger's argument. If the config itself is at fault, this raises.
        resolved = folder / f"resolved-{os.getpid()}.yaml"
        resolved.write_text(config_from(argparse.Namespace(configs=words)).to_yaml(url_passwords=True), "utf-8")
        return config_from(argparse.Namespace(configs=[*words, str(resolved), *_NO_OUTPUT]))


def _main(folder: Path) -> None:
    from accel.testing import program
    from accel.testing.records import Record

    words, job = pickle.loads((folder / "job").read_bytes())
    record = Record()
    try:
        config = _load(words, folder)
        seed = config.seed_everything
        if seed is None or isinstance(seed, bool):
            record.notes.append("The config sets no seed, so the runs used seed_everything=0.")
            seed = 0
        if config.ckpt_path:
            record.notes.append("The runs started afresh, without the config's ckpt_path.")
        parts = program.Program(config.build_model, config.build_data, lambda: config.trainer_arguments, seed, True)
        with config.migration():
            program.fit(parts, job, folder, record)
    except Exception as error:
        program.note_error(record, error)
        raise  # So that the other rank is ended too.
    finally:
        if os.environ.get("RANK", "0") == "0":
            (folder / "record").write_bytes(pickle.dumps(record))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
