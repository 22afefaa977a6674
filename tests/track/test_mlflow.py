"""Against a real `mlflow server` on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
import tiny
from jobs import free_port, wait_until


class Server:
    def __init__(self, port):
        self.uri = f"http://127.0.0.1:{port}"
        self.env = {"MLFLOW_TRACKING_URI": self.uri, "no_proxy": "127.0.0.1"}

    def fetch(self, route, **query):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.uri}/{route}?{urllib.parse.urlencode(query)}") as reply:
            return reply.read()

    def get(self, method, **query):
        return json.loads(self.fetch(f"api/2.0/mlflow/{method}", **query))

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.fetch("health")

    def run_of(self, directory):
        run = self.get("runs/get", run_id=json.loads((directory / "mlflow.json").read_text())["run_id"])["run"]
        return run["info"] | {
            kind: {item["key"]: item["value"] for item in items}
            for kind, items in run["data"].items()
            if kind != "datasets"
        }

    def history(self, run, key):
        points = self.get("metrics/get-history", run_id=run["run_id"], metric_key=key, max_results=9999)["metrics"]
        return sorted((point["step"], point["value"]) for point in points)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    program = Path(os.environ.get("FINETUNE_CACHE", "")) / "mlflow/bin/mlflow"
    if not program.exists():
        pytest.skip("scripts/setup --tests has not installed MLflow")
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [
        program,
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
        "--backend-store-uri",
        "sqlite:///runs.db",
    ]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=os.environ | quiet, start_new_session=True) as process:
        try:
            server = Server(port)
            wait_until(lambda: server.is_up() or process.poll() is not None, 240)
            yield server
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def losses(run):
    return [(event["update"], event["loss"]) for event in run.events("update")]


def test_a_run_and_its_resumption(mlflow, train):
    first = train({"trainer.epochs": 1}, "--mlflow", "--experiment_name", "tickets & more", env=mlflow.env, nproc=2)
    tracked = mlflow.run_of(first.directory)
    assert "MLflow" not in first.log and tracked["status"] == "FINISHED"
    assert (
        mlflow.get("experiments/get", experiment_id=tracked["experiment_id"])["experiment"]["name"] == "tickets & more"
    )
    assert (
        tracked["params"].items()
        >= {"adapter.r": "4", "trainer.epochs": "1", "input_features.0.name": "prompt"}.items()
    )
    assert mlflow.history(tracked, "train/loss") == losses(first)
    assert (
        mlflow.fetch("get-artifact", run_id=tracked["run_id"], path="report.html")
        == (first.directory / "report.html").read_bytes()
    )

    longer = train({"trainer.epochs": 3}, "--mlflow", "--resume", env=mlflow.env, directory=first.directory)
    again = mlflow.run_of(longer.directory)
    assert again["run_id"] == tracked["run_id"] and again["status"] == "FINISHED"
    assert mlflow.history(again, "train/loss") == losses(longer) and len(losses(longer)) == 12
    assert again["metrics"]["final/validation_loss"] == longer.summary["validation_loss"]


def test_a_sweeps_trials_are_child_runs(mlflow, finetune, prepare):
    arguments, directory = prepare(nproc=2)
    finetune("sweep", *arguments, "--grid", "adapter.r=2,3", "--mlflow", env=mlflow.env)
    parent = mlflow.run_of(directory)
    children = [mlflow.run_of(path.parent) for path in sorted(directory.glob("*/mlflow.json"))]
    assert [child["params"]["adapter.r"] for child in children] == ["2", "3"]
    assert {child["tags"]["mlflow.parentRunId"] for child in children} == {parent["run_id"]}
    assert {run["status"] for run in [parent, *children]} == {"FINISHED"}


def test_what_a_tracker_missed_is_sent_later(mlflow, train):
    run = train({}, "--mlflow", env=Server(free_port()).env)
    tiny.assert_says(run.log, "MLflow lacks.*--resume --mlflow")
    tiny.assert_same_training(run, train())
    train({}, "--mlflow", "--resume", env=mlflow.env, directory=run.directory)
    assert mlflow.history(mlflow.run_of(run.directory), "train/loss") == losses(run)


def test_training_does_not_wait_for_a_silent_tracker(train):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        run = train({}, "--mlflow", env=Server(silent.getsockname()[1]).env)
    # The first request was still unanswered when the adapter was saved.
    assert run.log.index("The adapter of update") < run.log.index("MLflow") and "too slow" in run.log


@pytest.mark.parametrize("status", [307, 401])
def test_a_token_goes_nowhere_else(train, status):
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps({"message": self.headers["Authorization"]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        run = train({}, "--mlflow", env=Server(server.server_port).env | {"MLFLOW_TRACKING_TOKEN": "s3cret"})
        server.shutdown()
    assert set(seen) == {("/api/2.0/mlflow/experiments/create", "Bearer s3cret")}
    assert f"HTTP {status}" in run.log and "s3cret" not in run.log


@pytest.mark.parametrize("uri", ["", "file:./mlruns"])
def test_it_needs_a_server(train, uri):
    run = train({}, "--mlflow", env={"MLFLOW_TRACKING_URI": uri}, code=2)
    assert "MLFLOW_TRACKING_URI" in run.log and not run.directory.exists()
