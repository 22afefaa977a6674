import tempfile
from pathlib import Path

import pytest
from jobs import Job


@pytest.fixture
def start(programs, tmp_path):
    """Starts dist_worker with a scenario and settings, behind a `prefix` such as torchrun."""
    jobs = []

    def start_job(scenario, prefix=(), env=None, **settings):
        command = [*prefix, programs / "dist_worker", scenario, *(f"{key}={value}" for key, value in settings.items())]
        jobs.append(Job(command, Path(tempfile.mkdtemp(dir=tmp_path)), env or {}))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.close()
