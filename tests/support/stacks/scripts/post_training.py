"""TRL's SFT, DPO and GRPO trainers, with their default options wherever a tiny model on a CPU allows."""

import json
import math
import os
import random
from pathlib import Path

import accelerate
import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tests.support.stacks.scenario import BAD_INDEX, HEALTHY
from tests.support.stacks.scripts.huggingface import IGNORED, StepEnds

RECORDS = 24
WORDS = [f"w{number}" for number in range(40)]
RARE = "rare"
VOCABULARY = {word: at for at, word in enumerate(["<pad>", "<eos>", "user", "assistant", RARE, *WORDS])}
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE)


def llama():
    """Saved, since DPO and GRPO load their reference model by the policy's name."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(VOCABULARY), pad_token_id=0, eos_token_id=1, **sizes))
    with accelerate.PartialState(cpu=True).main_process_first():
        if not os.path.exists("model"):
            model.save_pretrained("model")
    return LlamaForCausalLM.from_pretrained("model")


def with_rare_token(model):
    """The token's embedding is finite, and its square is not."""
    with torch.no_grad():
        model.get_input_embeddings().weight[VOCABULARY[RARE]] = 3e38
    return model


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])


def text(seed, shortest=3, longest=7):
    draw = random.Random(str(seed))
    return " ".join(draw.choices(WORDS, k=draw.randint(shortest, longest))) + " "


def table(scenario, record, on_disk=False):
    records = [record(index, index == BAD_INDEX and scenario.mode != HEALTHY) for index in range(RECORDS)]
    if not on_disk:
        return datasets.Dataset.from_list(records)
    with accelerate.PartialState(cpu=True).main_process_first():
        if not os.path.exists("train.jsonl"):
            Path("train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return datasets.load_dataset("json", data_files="train.jsonl", split="train", cache_dir="cache")


def train(scenario, kind, config, model, data, changes, **parts):
    arguments = {
        "use_cpu": True,
        "seed": 1,
        "ddp_backend": "gloo" if torch.distributed.is_initialized() else None,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = kind(
        model,
        args=config("checkpoints", **arguments | changes),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer(),
        callbacks=[StepEnds(scenario)],
        **parts,
    )
    compute_loss = trainer.compute_loss

    def noted(*args, **kwargs):
        loss = compute_loss(*args, **kwargs)
        if trainer.model.training:
            scenario.note_loss(loss)
        return loss

    trainer.compute_loss = noted
    trainer.train()
    scenario.notes["evaluations"] = [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]
    if "seq_lengths" in trainer.train_dataset.column_names:
        scenario.notes["packs"] = trainer.train_dataset[:]
    return [trainer.model]


def sft_packed(scenario):
    """A rare token overflows in a norm. TRL's own chunked loss, on records from a file."""

    def record(index, is_bad):
        return {"text": text(index) + f"{RARE} " * is_bad + text(index + RECORDS)}

    data, model = table(scenario, record, on_disk=True), with_rare_token(llama())
    changes = {"packing": True, "max_length": 24}
    changes["gradient_accumulation_steps" if torch.distributed.is_initialized() else "per_device_train_batch_size"] = 1
    return train(scenario, SFTTrainer, SFTConfig, model, data, changes)


def loss_per_document(outputs, labels, num_items_in_batch=None):
    losses = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (losses.sum(1) / (labels[:, 1:] != IGNORED).sum(1)).mean()  # spoiled by the bad sample


def sft_masked(scenario):
    """Truncation leaves the bad record no label that counts. TRL drops record 3, which has none at all."""

    def record(index, is_bad):
        tokens = [VOCABULARY[word] for word in text(index, 6, 9).split()]
        labels = tokens[:1] + [IGNORED] * (len(tokens) - 1) if is_bad else [IGNORED] * 2 + tokens[2:]
        return {"input_ids": tokens, "labels": [IGNORED] * len(tokens) if index == 3 else labels}

    parts = {"compute_loss_func": loss_per_document, "peft_config": lora()}
    return train(scenario, SFTTrainer, SFTConfig, llama(), table(scenario, record), {}, **parts)


def preference(index, is_bad):
    return {"prompt": text(index) + f"{RARE} " * is_bad, "chosen": text((index, 1)), "rejected": text((index, 2))}


def dpo(scenario):
    """A reference model runs beside the policy, on one pair at a time."""
    data = table(scenario, preference, on_disk=True)
    return train(scenario, DPOTrainer, DPOConfig, with_rare_token(llama()), data, {"per_device_train_batch_size": 1})


def dpo_lora(scenario):
    """The reference is the policy with its adapters off."""
    data = table(scenario, preference)
    return train(scenario, DPOTrainer, DPOConfig, with_rare_token(llama()), data, {}, peft_config=lora())


def dpo_precomputed(scenario):
    """The reference model gave one rejected answer no chance at all."""

    def record(index, is_bad):
        return preference(index, False) | {
            "ref_chosen_logps": -20.0,
            "ref_rejected_logps": -math.inf if is_bad else -21.0,
        }

    class Precomputed(DPOTrainer):
        def _precompute_ref_logps(self, dataset, *args):
            return dataset

    changes = {"precompute_ref_log_probs": True}
    return train(scenario, Precomputed, DPOConfig, llama(), table(scenario, record), changes)


def reward(completion_ids, scale, **_):
    """The first completion of each pair gets the record's scale."""
    return [
        sum(ids) / 100 * (1 if at % 2 else by) for at, (ids, by) in enumerate(zip(completion_ids, scale, strict=True))
    ]


def rollouts(scenario, record, changes, **parts):
    arguments = {"num_generations": 2, "max_completion_length": 4, "scale_rewards": "none", "eval_strategy": "epoch"}
    arguments["generation_kwargs"] = {"min_new_tokens": 2}
    data = table(scenario, record)
    return train(scenario, GRPOTrainer, GRPOConfig, llama(), data, arguments | changes, reward_funcs=reward, **parts)


def grpo(scenario):
    """One reward is inf. A generation is shuffled, and split over the two micro-batches of a step."""

    def record(index, is_bad):
        return {"prompt": text(index), "scale": math.inf if is_bad else 1.0}

    return rollouts(scenario, record, {"per_device_train_batch_size": 4})


def grpo_reused(scenario):
    """Chat prompts, LoRA and a KL term. A generation is split over two steps, and then used again."""

    def record(index, is_bad):
        turns = [{"role": "user", "content": text(index)}]
        return {"prompt": turns, "scale": math.inf if is_bad else 1.0}

    changes = {"steps_per_generation": 2, "num_iterations": 2, "beta": 0.04}
    changes |= {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1}
    return rollouts(scenario, record, changes, peft_config=lora())
