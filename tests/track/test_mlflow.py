"""Against a real `mlflow server` on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import tiny
from jobs import free_port, wait_until

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
BRIEF = {"trainer.epochs": 1}


class Server:
    def __init__(self, port, workspace=None):
        self.port, self.uri = port, f"http://127.0.0.1:{port}"
        self.env = {"MLFLOW_TRACKING_URI": self.uri, "no_proxy": "127.0.0.1"}
        self.headers = {"Content-Type": "application/json"}
        if workspace:
            self.env["MLFLOW_WORKSPACE"] = self.headers["X-MLFLOW-WORKSPACE"] = workspace

    def fetch(self, route, body=None, **query):
        url = f"{self.uri}/{route}?{urllib.parse.urlencode(query)}"
        with OPENER.open(urllib.request.Request(url, body, self.headers)) as reply:
            return reply.read()

    def post(self, method, version="2.0", **body):
        return json.loads(self.fetch(f"api/{version}/mlflow/{method}", json.dumps(body).encode()))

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
        "--enable-workspaces",
    ]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=os.environ | quiet, start_new_session=True) as process:
        try:
            server = Server(port)
            wait_until(lambda: server.is_up() or process.poll() is not None, 240)
            yield server
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def in_front_of(mlflow, fault):
    """A proxy, which itself answers with the status that `fault(path, body)` gives, if any."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = fault(self.path, body), b"{}"
            if not status:
                request = urllib.request.Request(
                    mlflow.uri + self.path, body or None, dict(self.headers), method=self.command
                )
                try:
                    reply = OPENER.open(request)
                except urllib.error.HTTPError as refusal:
                    reply = refusal
                with reply:
                    status, answer = reply.status, reply.read()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_PUT = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield Server(server.server_port)
        finally:
            server.shutdown()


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


@pytest.mark.parametrize("outage", [False, True])
def test_a_sweeps_trials_are_child_runs(mlflow, finetune, prepare, outage):
    arguments, directory = prepare(BRIEF, nproc=2)
    command = ["sweep", *arguments, "--grid", "adapter.r=2,3", "--mlflow", "--resume"]
    if outage:
        assert "MLflow lacks" in finetune(*command, env=Server(free_port()).env).stderr
    assert "MLflow" not in finetune(*command, env=mlflow.env).stderr
    parent = mlflow.run_of(directory)
    trials = [tiny.Run(directory / name, "") for name in ("trial_0", "trial_1")]
    children = [mlflow.run_of(trial.directory) for trial in trials]
    assert mlflow.get("experiments/get", experiment_id=parent["experiment_id"])["experiment"]["name"] == "hyperopt"
    assert [child["params"]["adapter.r"] for child in children] == ["2", "3"]
    assert [mlflow.history(child, "train/loss") for child in children] == [losses(trial) for trial in trials]
    assert {child["tags"]["mlflow.parentRunId"] for child in children} == {parent["run_id"]}
    assert {run["status"] for run in [parent, *children]} == {"FINISHED"}
    if outage:  # what MLflow has is left as it is
        finetune(*command, env=mlflow.env)
        assert [mlflow.run_of(trial.directory) for trial in trials] == children


def test_the_last_round_is_tried_again(mlflow, train):
    faults = {"final/": 503, "report.html": 429, "FINISHED": 502}

    def once_each(path, body):
        return next(
            (faults.pop(mark) for mark in list(faults) if mark in path + body[:200].decode(errors="ignore")), None
        )

    with in_front_of(mlflow, once_each) as proxy:
        run = train(BRIEF, "--mlflow", env=proxy.env)
    tracked = mlflow.run_of(run.directory)
    assert not faults and "MLflow" not in run.log and tracked["status"] == "FINISHED"
    assert mlflow.history(tracked, "final/validation_loss") == [(4, run.summary["validation_loss"])]
    assert mlflow.fetch("get-artifact", run_id=tracked["run_id"], path="report.html")


def test_a_refused_parameter_holds_nothing_else_back(mlflow, train):
    alike = {"adapter.alpha_pattern": {"[^q]+_proj": 2, "([q])_proj": 3}}  # in the characters that MLflow has
    with in_front_of(mlflow, lambda _, body: b'"key":"adapter.r"' in body and 400) as proxy:
        run = train(BRIEF | alike, "--mlflow", env=proxy.env)
    tracked = mlflow.run_of(run.directory)
    tiny.assert_says(run.log, r"MLflow refuses these parameters.*: adapter\.r\.\n")
    assert sorted(float(value) for key, value in tracked["params"].items() if "alpha_pattern" in key) == [2, 3]
    assert tracked["status"] == "FINISHED" and mlflow.history(tracked, "train/loss") == losses(run)


def test_an_experiment_that_is_deleted_meanwhile_is_named_and_the_advice_works(mlflow, train):
    experiment = mlflow.post("experiments/create", name="short-lived")["experiment_id"]

    def delete(_, body):
        if b"final/" in body:
            mlflow.post("experiments/delete", experiment_id=experiment)

    with in_front_of(mlflow, delete) as proxy:
        run = train(BRIEF, "--mlflow", env=proxy.env | {"MLFLOW_EXPERIMENT_ID": experiment})
    tiny.assert_says(run.log, f'"short-lived" is deleted; .*restore --experiment-id {experiment}.*--experiment_name')
    variables = mlflow.env | {"MLFLOW_EXPERIMENT_ID": experiment}
    train(BRIEF, "--mlflow", "--resume", "--experiment_name", "other", env=variables, directory=run.directory)
    assert mlflow.history(mlflow.run_of(run.directory), "train/loss") == losses(run)


def test_the_experiment_and_the_workspace_are_those_of_mlflows_variables(mlflow, train):
    team = Server(mlflow.port, "team-a")
    variables = team.env | {"MLFLOW_EXPERIMENT_NAME": "from a variable", "MLFLOW_RUN_ID": "1"}
    run = train(BRIEF, "--mlflow", env=variables)
    tiny.assert_says(run.log, "(?s)MLFLOW_RUN_ID is not supported.*MLflow lacks.*MLFLOW_WORKSPACE")
    mlflow.post("workspaces", "3.0", name="team-a")
    assert "MLflow" not in train(BRIEF, "--mlflow", "--resume", env=variables, directory=run.directory).log
    tracked = team.run_of(run.directory)
    assert (
        team.get("experiments/get", experiment_id=tracked["experiment_id"])["experiment"]["name"] == "from a variable"
    )
    assert team.fetch("get-artifact", run_id=tracked["run_id"], path="report.html")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        mlflow.run_of(run.directory)


def test_what_a_tracker_missed_is_sent_later(mlflow, train):
    run = train({}, "--mlflow", env=Server(free_port()).env)
    tiny.assert_says(run.log, "MLflow lacks.*--resume --mlflow")
    tiny.assert_same_training(run, train())
    train({}, "--mlflow", "--resume", env=mlflow.env, directory=run.directory)
    assert mlflow.history(mlflow.run_of(run.directory), "train/loss") == losses(run)


def test_a_run_ends_even_if_its_artifacts_are_refused(mlflow, train):
    with in_front_of(mlflow, lambda path, _: "mlflow-artifacts" in path and 403) as proxy:
        run = train(BRIEF, "--mlflow", env=proxy.env)
    assert "HTTP 403" in run.log and mlflow.run_of(run.directory)["status"] == "FINISHED"


def test_training_does_not_wait_for_a_silent_tracker(train):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        run = train({}, "--mlflow", env=Server(silent.getsockname()[1]).env)
    # The first request was still unanswered when the adapter was saved.
    assert run.log.index("The adapter of step") < run.log.index("MLflow") and "too slow" in run.log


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
