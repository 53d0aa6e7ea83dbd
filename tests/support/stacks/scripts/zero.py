"""The Transformers Trainer under DeepSpeed. `zero.stage2_bf16` is the job of that stage and dtype."""

import functools

import accelerate
import transformers.training_args

from tests.support.deepspeed_jobs import import_deepspeed
from tests.support.stacks.scripts import huggingface

import_deepspeed()


def _train(stage, dtype, scenario):
    # Both libraries take DeepSpeed for a thing of GPUs, and would run each CPU rank as if it were alone.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20},
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto", "initial_scale_power": 8},
    }
    arguments = {"deepspeed": config, "bf16": dtype == "bf16", "fp16": dtype == "fp16", "optim": "adamw_torch"}
    model = huggingface.SummarisingGPT2(huggingface.tiny_gpt2().config)
    trainer = huggingface.trainer_for(scenario, model, use_cpu=False, dataloader_pin_memory=False, **arguments)
    trainer.compute_loss_func = None
    trainer.train()
    scenario.notes["skipped"] = trainer.model_wrapped.skipped_steps
    for parameter in model.parameters() if stage == 3 else ():
        parameter.all_gather()
    return [model]


def __getattr__(name):
    if not name.startswith("stage"):
        raise AttributeError(name)
    stage, dtype = name.removeprefix("stage").split("_")
    return functools.partial(_train, int(stage), dtype)
