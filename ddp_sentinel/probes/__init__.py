"""All that is known of each parallel library, behind one interface. The launcher reads this file: no torch here."""

from typing import NamedTuple


class Library(NamedTuple):
    module: str
    """The module that defines `entries`. Until it is imported, no model can use the library."""
    entries: tuple[str, ...]
    """The classes or functions with which a script wraps its model."""
    probe: str
    """The probe's file in this package, and its class."""
    source: tuple[str, ...]
    """The library's code under torch's folder. The ops that it runs are no part of the model's arithmetic."""
    driver: str | None = None
    """If the library runs the backward passes, what `wrap` must be given in place of the module."""


LIBRARIES = (
    # A pipeline comes first, since its stages may have any other wrapper.
    Library(
        "torch.distributed.pipelining.schedules",
        ("PipelineScheduleSingle", "PipelineScheduleMulti"),
        "pipeline:PipelineProbe",
        (),
        "the pipeline's schedule",
    ),
    Library("deepspeed.runtime.engine", ("DeepSpeedEngine",), "deepspeed:DeepSpeedProbe", (), "DeepSpeed's engine"),
    Library(
        "torch.nn.parallel.distributed",
        ("DistributedDataParallel",),
        "ddp:DdpProbe",
        ("nn/parallel/distributed.py", "distributed/algorithms/ddp_comm_hooks"),
    ),
    Library(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        ("FullyShardedDataParallel",),
        "fsdp1:Fsdp1Probe",
        ("distributed/fsdp",),
    ),
    Library(
        "torch.distributed.fsdp._fully_shard._fully_shard", ("fully_shard",), "fsdp2:Fsdp2Probe", ("distributed/fsdp",)
    ),
)
