import pytest

from tests.support.launch import Job
from tests.support.pages import free_port


@pytest.fixture
def launch(tmp_path):
    jobs = []

    def launch(*arguments, program="sentinel-run", **variables):
        jobs.append(Job(tmp_path, f"log{len(jobs)}", program, arguments, variables))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.stop()


@pytest.fixture
def port():
    return free_port()
