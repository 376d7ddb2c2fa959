"""As much of an MLflow server as the logger uses, on loopback, with a switch for outages."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlparse
from uuid import uuid4


class Refused(Exception):
    """Its arguments are the HTTP status and MLflow's error code."""


class StandIn(ThreadingHTTPServer):
    def __init__(self, artifacts):
        super().__init__(("127.0.0.1", 0), Handler)
        self.uri, self.artifacts = f"http://127.0.0.1:{self.server_port}", artifacts
        self.experiments, self.runs, self.refusals = [], {}, {}
        self.is_down = self.loses_a_race = False
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that gave up has closed its socket."""

    @property
    def run(self):
        (run,) = self.runs.values()
        return run

    def steps(self, name):
        return [int(m.get("step", 0)) for m in self.run["data"]["metrics"] if m["key"] == name]

    def answer(self, route, request):
        self.answering.wait()
        if self.is_down:
            raise Refused(503, "TEMPORARILY_UNAVAILABLE")
        if route in self.refusals:
            raise Refused(*self.refusals[route])
        run = self.runs.get(request.get("run_id"))
        if "run_id" in request and run is None:
            raise Refused(404, "RESOURCE_DOES_NOT_EXIST")
        match route:
            case "experiments/get-by-name":
                if request["experiment_name"] not in self.experiments:
                    self.experiments += [request["experiment_name"]] * self.loses_a_race
                    raise Refused(404, "RESOURCE_DOES_NOT_EXIST")
                return {"experiment": {"experiment_id": str(self.experiments.index(request["experiment_name"]) + 1)}}
            case "experiments/create":
                if request["name"] in self.experiments:
                    raise Refused(400, "RESOURCE_ALREADY_EXISTS")
                self.experiments.append(request["name"])
                return {"experiment_id": str(len(self.experiments))}
            case "runs/search":
                token = {"key": "accel.token", "value": request["filter"].split("'")[1]}
                return {"runs": [run for run in self.runs.values() if token in run["data"]["tags"]]}
            case "runs/create":
                name = uuid4().hex  # The client remembers where the artifacts of each id go.
                info = {"run_id": name, "experiment_id": request["experiment_id"], "user_id": "me", "start_time": 1}
                info |= {"status": "RUNNING", "lifecycle_stage": "active", "artifact_uri": self.artifacts.as_uri()}
                self.runs[name] = {"info": info, "data": {"metrics": [], "params": [], "tags": request["tags"]}}
                return {"run": self.runs[name]}
            case "runs/get":
                return {"run": run}
            case "runs/update":
                run["info"]["status"] = request["status"]
                return {"run_info": run["info"]}
            case "runs/log-batch":
                for kind in ("metrics", "params"):
                    run["data"][kind] += request.get(kind, [])
            case "metrics/get-history":
                return {"metrics": [m for m in run["data"]["metrics"] if m["key"] == request["metric_key"]]}
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlparse(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = {**dict(parse_qsl(url.query)), **json.loads(body or "{}")}
        try:
            status, reply = 200, self.server.answer(url.path.removeprefix("/api/2.0/mlflow/"), request)
        except Refused as refusal:
            status, reply = refusal.args[0], {"error_code": refusal.args[1], "message": "no"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass
