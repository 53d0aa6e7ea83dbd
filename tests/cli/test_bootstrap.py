"""The hooks inside a worker."""

import importlib
import inspect
import sys
import textwrap

import pytest

from ddp_sentinel.cli import bootstrap
from ddp_sentinel.probes import LIBRARIES

pytestmark = pytest.mark.launcher

BOOTSTRAPPED = {"PYTHONPATH": bootstrap.STARTUP_FOLDER, "program": sys.executable}
SINGLE_RANK = "torch.distributed.init_process_group('gloo', 'file://' + os.path.abspath('store'), rank=0, world_size=1)"


def test_torch_defines_what_we_hook_where_we_look():
    classes = {module: entry[0] for module, entry in bootstrap.UNSUPPORTED_CLASSES.items()}
    for module, name in [*classes.items(), *((row.module, entry) for row in LIBRARIES for entry in row.entries)]:
        if module.startswith("torch."):
            source = inspect.getsourcefile(inspect.unwrap(getattr(importlib.import_module(module), name)))
            assert source == sys.modules[module].__file__


@pytest.mark.parametrize("before", [{}, {"PYTHONPATH": "a::b"}])
def test_the_path_is_put_back(before):
    environ = dict(before)
    bootstrap.add_to_path(environ)
    bootstrap.add_to_path(environ, workers_only=True)
    assert environ["PYTHONPATH"].startswith(bootstrap.STARTUP_FOLDER)
    bootstrap.remove_from_path(environ)
    assert environ == before


@pytest.mark.parametrize(
    "first",
    [
        "import torch",
        "from ddp_sentinel import wrap",
        "import ddp_sentinel.engine.sentinel",
        "import torch.distributed.fsdp",
    ],
)
def test_whatever_imports_torch_first_the_hooks_work_and_leave_no_trace(launch, first):
    script = f"""
        import importlib.util, inspect, os, sys
        assert importlib.util.find_spec("torch").loader.is_package("torch") and "torch" not in sys.modules
        {first}
        assert "PYTHONPATH" not in os.environ and "DDP_SENTINEL_WORKERS_ONLY" not in os.environ
        import ddp_sentinel, torch
        from torch.distributed.fsdp import fully_shard
        assert type(torch.__loader__) is type(torch.__spec__.loader) is importlib.machinery.SourceFileLoader
        assert "mesh" in inspect.signature(fully_shard).parameters
        assert "device_ids" in inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
        {SINGLE_RANK}
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        sharded = fully_shard(module=torch.nn.Linear(2, 2), mesh=mesh)
        assert fully_shard.state(sharded) and ddp_sentinel.of(sharded)
        assert ddp_sentinel.of(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)))
    """
    job = launch("-c", textwrap.dedent(script), **BOOTSTRAPPED, DDP_SENTINEL_WORKERS_ONLY=1)
    assert "warning:" not in job.ends_with(0).log


def test_the_files_of_a_hugging_face_table_are_noted(launch, tmp_path):
    (file := tmp_path / "train.jsonl").write_text('{"id": 0}\n{"id": 1}\n')
    script = f"""
        import datasets
        from ddp_sentinel.provenance.huggingface import locate
        found = locate(datasets.Dataset.from_json({str(file)!r}, cache_dir={str(tmp_path / "cache")!r}), 1)
        assert (found["source"], found["source_row"]) == ({str(file)!r}, 1), found
    """
    assert "warning:" not in launch("-c", textwrap.dedent(script), **BOOTSTRAPPED).ends_with(0).log


def test_what_is_not_supported_is_named_once_a_node(launch, tmp_path):
    # Megatron is a stand-in with its real module and class name.
    for module, (name, *_) in bootstrap.UNSUPPORTED_CLASSES.items():
        if not module.startswith("torch."):
            path = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
            path.parent.mkdir(parents=True)
            path.write_text(f"class {name}:\n    def __init__(self, model): ...\n")
    script = """
        import torch
        from megatron.core.distributed.distributed_data_parallel import DistributedDataParallel

        torch.distributed.init_process_group("gloo")
        model = torch.nn.Linear(2, 2)
        for _ in range(2):
            torch.nn.DataParallel(model), DistributedDataParallel(model)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    log = launch("--standalone", "--nproc", 2, "train.py").ends_with(0).log
    for title in ("nn.DataParallel", "Megatron's DistributedDataParallel"):
        assert log.count(f"{title} is not supported") == 1
    assert "nothing was watched" in log


@pytest.mark.parametrize("trains", [True, False])
def test_a_python_without_the_package_runs_and_says_so_only_if_it_trains(launch, trains):
    script = "import sys; sys.modules['ddp_sentinel'] = None; import sitecustomize, site; site.main(); import torch"
    script += "; torch.optim.SGD([torch.ones(1)])" * trains
    job = launch("-S", "-c", script, **BOOTSTRAPPED).ends_with(0)
    assert job.log.count("cannot import ddp_sentinel") == job.log.count("\n") == trains


def test_a_broken_sitecustomize_of_the_users_is_reported_and_the_hooks_are_still_set(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import not_installed")
    script = "import sys; assert type(sys.meta_path[0]).__name__ == 'ImportHooks'"
    job = launch("-c", script, program=sys.executable, PYTHONPATH=f"{bootstrap.STARTUP_FOLDER}:{tmp_path}")
    assert "not_installed" in job.ends_with(0).log
