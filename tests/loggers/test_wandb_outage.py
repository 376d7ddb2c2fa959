"""W&B's real client against a stand-in for its server, on loopback."""

import gzip
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.manual import ROOT

JOB = """
from accel.loggers import WandbLogger
from tests.callbacks.runs import fit

fit(logger=WandbLogger(settings={"init_timeout": 1}))
print("trained", flush=True)
input()
"""
LATER_OUTAGE = """
import time, warnings
from accel.loggers import WandbLogger

logger = WandbLogger(settings={"run_id": "run", "finish_timeout": 1})  # The id that the stand-in gives back.
with warnings.catch_warnings(record=True) as caught:
    warnings.filterwarnings("always", "W&B cannot be reached")
    logger.log_metrics({"score": 0}, 0)
    input()
    for step in range(1, 600):
        logger.log_metrics({"score": step}, step)
        if any("cannot be reached" in str(each.message) for each in caught):
            break
        time.sleep(0.1)
    logger.log_metrics({"score": 1000}, 1000)
print(*(each.message for each in caught))
"""
PROJECT = {"id": "p", "name": "lightning_logs", "entity": {"id": "e", "name": "me"}}
ANSWERS = {
    "viewer": {"id": "v", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}},
    "upsertBucket": {"bucket": {"id": "r", "name": "run", "displayName": "run", "project": PROJECT}, "inserted": True},
    "createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []},
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        self.server.rows += map(json.loads, body.get("files", {}).get("wandb-history.jsonl", {}).get("content", []))
        if self.server.rows:
            self.server.has_rows.set()
        answer = json.dumps({"data": {name: each for name, each in ANSWERS.items() if name in body.get("query", "")}})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *_):
        pass


def variables_for(server):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40}
    variables |= {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_ERROR_REPORTING": "false"}
    variables["WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"] = "1"
    return variables | {f"WANDB_{kind}_DIR": str(Path(kind).absolute()) for kind in ("CACHE", "CONFIG", "DATA")}


@pytest.mark.slow
def test_a_run_that_began_in_an_outage_is_sent_while_the_process_lives():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server, open("log", "w") as log:
        server.rows, server.has_rows = [], threading.Event()
        server.server_bind()  # It refuses connections until it listens.
        variables = variables_for(server) | {"WANDB_FINISH_TIMEOUT": "200"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen([sys.executable, "-c", JOB], env=variables, text=True, **pipes) as job:
            assert "trained\n" in iter(job.stdout.readline, ""), Path("log").read_text()
            server.server_activate()
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                assert server.has_rows.wait(200), Path("log").read_text()
            finally:
                job.communicate("\n")
        server.shutdown()
    output = Path("log").read_text()
    assert job.returncode == 0 and output.count("Training goes on") == 1 and "has the run" in output, output
    assert [row["score"] for row in server.rows if "score" in row] == [-4, -8]


@pytest.mark.slow
def test_an_outage_in_mid_run_warns_once():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.rows, server.has_rows = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        job = subprocess.Popen([sys.executable, "-c", LATER_OUTAGE], env=variables_for(server), text=True, **pipes)
        had_rows = server.has_rows.wait(200)
        server.shutdown()
    output = job.communicate("\n")[0]
    assert had_rows and job.returncode == 0 and output.count("W&B cannot be reached") == 1, output
