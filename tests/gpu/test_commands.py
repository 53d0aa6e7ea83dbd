"""The commands on GPUs. The doctor starts its job with `sentinel-run`, so one test covers both."""

import sys

from tests.support.gpus import gpu_count

# A GPU machine may have only the checkout, and no way to install its commands.
DOCTOR = sys.executable, "-m", "ddp_sentinel.cli.main", "doctor"


def test_the_doctor_passes_over_nccl(launch_on_gpus):
    gpus = min(2, gpu_count())
    log = launch_on_gpus(gpus, *DOCTOR, "--wrapper", "ddp", "--nproc", gpus).ends_with(0).log
    assert "nccl on " in log and "checks passed." in log, log


def test_the_doctor_tests_a_machines_only_gpu(launch_on_gpus):
    log = launch_on_gpus(1, *DOCTOR).ends_with(0).log
    assert "nccl on " in log and log.count(", 1 rank\n") == 3, log
