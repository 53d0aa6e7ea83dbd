"""Fine-tune distilgpt2 with Hugging Face's Trainer. One record has no token to learn from, so its loss is 0 / 0.

Nothing here knows about the sentinel. Trainer leaves a NaN loss out of its log, so without it nothing shows.

    pip install 'ddp-sentinel[transformers]'
    sentinel-run --nproc 2 examples/huggingface_trainer.py
"""

import argparse
import tempfile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

RECORDS, PROMPT, ANSWER, BAD_INDEX = 32, 6, 4, 17
IGNORED = -100


def record(index: int) -> dict[str, Tensor]:
    """A run of token ids, of which the model learns to continue the first few."""
    tokens = torch.arange(index, index + PROMPT + ANSWER)
    labels = tokens.clone()
    labels[: len(labels) if index == BAD_INDEX else PROMPT] = IGNORED  # as if truncation had cut off the answer
    return {"input_ids": tokens, "labels": labels}


def loss_per_sample(outputs: Any, labels: Tensor, num_items_in_batch: Tensor | None = None) -> Tensor:
    labels = labels[:, 1:]
    losses = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels, reduction="none")
    return (losses.sum(1) / (labels != IGNORED).sum(1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    model = AutoModelForCausalLM.from_pretrained(parser.parse_args().model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=not torch.cuda.is_available(),
            ddp_backend="nccl" if torch.cuda.is_available() else "gloo",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        records = [record(index) for index in range(RECORDS)]
        Trainer(model, arguments, train_dataset=records, compute_loss_func=loss_per_sample).train()


if __name__ == "__main__":
    main()
