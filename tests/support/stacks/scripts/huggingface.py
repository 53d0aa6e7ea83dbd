"""Trainer, Accelerate, PEFT, and a ResNet-50 from transformers."""

import functools

import accelerate
import deepspeed  # noqa: F401  Accelerate imports it when it is installed, which would cost each job seconds.
import peft
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from tests.support.stacks.scenario import Samples, loader_of
from tests.support.stacks.scripts.loops import Regressor, point

PRETRAINED = "distilbert/distilgpt2"
IGNORED = -100


def conversation(generator, is_bad):
    """The bad one was cut off before its answer, so that no token counts."""
    tokens = torch.randint(64, (8,), generator=generator)
    labels = tokens.masked_fill(torch.arange(8) < (8 if is_bad else 3), IGNORED)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def loss_per_sample(scenario, outputs, labels, num_items_in_batch=None):
    labels = labels[:, 1:]
    losses = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels, reduction="none")
    per_sample = losses.sum(1) / (labels != IGNORED).sum(1)  # spoiled by the bad sample
    scenario.note_loss(per_sample)
    return per_sample.mean()


class StepEnds(TrainerCallback):
    def __init__(self, scenario):
        self._scenario = scenario

    def on_train_begin(self, args, state, control, model, **kwargs):
        self._scenario.training_starts(model)

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        self._scenario.step_ended(model, optimizer)


def trainer_for(scenario, model, *callbacks, samples=40, **changes):
    arguments = {
        "use_cpu": True,
        "ddp_backend": "gloo",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return Trainer(
        model,
        TrainingArguments("checkpoints", **arguments | changes),
        train_dataset=Samples(scenario, conversation, samples),
        compute_loss_func=functools.partial(loss_per_sample, scenario),
        callbacks=[StepEnds(scenario), *callbacks],
    )


def tiny_gpt2():
    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))


def trainer(scenario):
    model = tiny_gpt2()
    trainer_for(scenario, model, save_strategy="epoch").train()
    return [model]


class SummarisingGPT2(GPT2LMHeadModel):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        embedded, answer = self.transformer.wte(input_ids), (labels != IGNORED).unsqueeze(2)
        summary = (embedded * answer).sum(1, keepdim=True) / answer.sum(1, keepdim=True)  # spoiled by the bad sample
        return super().forward(inputs_embeds=embedded + summary, attention_mask=attention_mask, labels=labels, **kwargs)


def built_in_loss(scenario):
    """Trainer divides this loss by the tokens of all micro-batches on all ranks, which it counts in a collective."""
    model = SummarisingGPT2(tiny_gpt2().config)
    trainer = trainer_for(scenario, model)
    trainer.compute_loss_func = None
    trainer.train()
    return [model]


def distilgpt2(scenario):
    model = GPT2LMHeadModel.from_pretrained(PRETRAINED)
    trainer_for(scenario, model, samples=24, learning_rate=5e-5).train()
    return [model]


def lora(scenario):
    config = LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(LlamaForCausalLM(config), adapters)
    reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}, "ddp_find_unused_parameters": False}
    trainer_for(scenario, model, bf16=True, **reentrant).train()
    return [model]


def accelerator(scenario):
    engine = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    model = Regressor()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(Samples(scenario, point), 2)
    model, optimizer, loader, schedule = engine.prepare(model, optimizer, loader, schedule)
    for points, targets in loader:
        with engine.accumulate(model):
            engine.backward(F.mse_loss(model(points), targets))
            if engine.sync_gradients:
                engine.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if engine.sync_gradients:
            scenario.step_ended(model, optimizer)
    return [model]


class Classifier(nn.Module):
    """ResNet-50's 16 bottleneck blocks, narrowed: fp16 convolutions are slow on a CPU."""

    def __init__(self, widths):
        super().__init__()
        self.backbone = ResNetModel(ResNetConfig(embedding_size=widths[0] // 4, hidden_sizes=widths))
        self.project = nn.Linear(widths[-1], 16)
        self.head = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.classify = nn.Linear(16, 4)

    def forward(self, images):
        tokens = self.backbone(images).last_hidden_state.flatten(2).transpose(1, 2)
        return self.classify(self.head(self.project(tokens)).mean(1))


def standardise(images):
    centred = images - images.mean((1, 2, 3), keepdim=True)
    images = centred / images.std((1, 2, 3), keepdim=True)  # spoiled by the bad sample
    return images.contiguous(memory_format=torch.channels_last)


def resnet(scenario, widths=(16, 16, 32, 32)):
    def photo(generator, is_bad):
        return torch.rand(3, 64, 64, generator=generator) * (not is_bad), torch.randint(4, (), generator=generator)

    model = DDP(Classifier(list(widths)).to(memory_format=torch.channels_last))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for epoch in range(2):
        model.train()
        for images, labels in loader_of(Samples(scenario, photo, 24)):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(standardise(images)), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scenario.step_ended(model, optimizer)
        model.eval()
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            for images, labels in loader_of(Samples(scenario, photo, 8)):
                scenario.notes[f"validation {epoch}"] = F.cross_entropy(model(standardise(images)), labels).item()
    scenario.notes["scale"] = scaler.get_scale()
    return [model]


def full_resnet(scenario):
    return resnet(scenario, (256, 512, 1024, 2048))
