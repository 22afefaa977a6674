import http.client
import socket

import pytest
from jobs import listening_addresses

EXPECTED = r"""# HELP loss The last\nloss.
# TYPE loss gauge
loss 1.25
# HELP odd Odd values.
# TYPE odd gauge
odd{name="a\"b\\c\n",rank="0"} NaN
odd{rank="1"} -Inf
# HELP replies_total Replies.
# TYPE replies_total counter
replies_total{status="200"} 2
replies_total{status="404"} 1
"""


def get(address, port, path):
    connection = http.client.HTTPConnection(address, port, timeout=5)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.getheader("Content-Type"), response.read().decode()


@pytest.mark.parametrize(
    ("endpoint", "address", "bound"), [("0", "127.0.0.1", "0100007F"), ("127.0.0.2:0", "127.0.0.2", "0200007F")]
)
def test_gauges_are_served_past_idle_clients(start, endpoint, address, bound):
    job = start("metrics", endpoint=endpoint)
    port = job.await_events("ready", 1)[0]["port"]
    assert listening_addresses(job.pid) == {bound}
    idle = [socket.create_connection((address, port)) for _ in range(80)]
    idle[-1].sendall(b"GET /met")
    assert get(address, port, "/metrics") == (200, "text/plain; version=0.0.4; charset=utf-8", EXPECTED)
    assert get(address, port, "/other")[0] == 404
    for client in idle:
        client.close()


def test_bad_ports_are_refused(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for endpoint, code in [("http", 2), (70000, 2), (taken.getsockname()[1], 4)]:
            assert "--metrics_port" in start("metrics", endpoint=endpoint).expect(code).errors[0]


def test_nvml_is_loaded_at_run_time(start, programs):
    stand_in = {"LD_LIBRARY_PATH": str(programs.parent / "tests" / "dist")}
    job = start("gpus", env=stand_in, ids="GPU-1,0000:3b:00.0,MIG-2,GPU-9").expect(0)
    whole, sliced = [87, 30 << 30, 80 << 30], [-1, 30 << 30, 80 << 30]
    assert [gpu["usage"] for gpu in job.events("gpu")] == [whole, whole, sliced, None]
    assert [gpu["usage"] for gpu in start("gpus", ids="GPU-1").expect(0).events("gpu")] == [None]
