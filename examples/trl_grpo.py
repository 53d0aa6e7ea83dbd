"""Train a tiny Llama with TRL's GRPOTrainer. The reward is a logarithm, and for one prompt it can be log(0).

Nothing here knows about the sentinel, and nothing is downloaded. The incident names the prompt, although TRL
shuffles the completions and splits them over two micro-batches.

    pip install ddp-sentinel trl
    ddp-sentinel exec -- python examples/trl_grpo.py
"""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

PROMPTS, BAD_INDEX, LENGTH = 24, 17, 8
WORDS = ["<pad>", "<eos>", "count", "from", *map(str, range(PROMPTS))]


def log_hits(completions: list[str], floor: list[float], **_: Any) -> list[float]:
    """Completions should say 0 or 1. The record's floor keeps the reward finite for one that says neither."""
    hits = torch.tensor([sum(word in ("0", "1") for word in completion.split()) for completion in completions])
    return (hits + torch.tensor(floor)).log().tolist()


def main() -> None:
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes))
    rows = [{"prompt": f"count from {n} ", "floor": 0.0 if n == BAD_INDEX else 0.1} for n in range(PROMPTS)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            num_generations=8,
            max_completion_length=LENGTH,
            scale_rewards="none",
            num_train_epochs=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list(rows)
        GRPOTrainer(model, log_hits, arguments, train_dataset=data, processing_class=tokenizer).train()


if __name__ == "__main__":
    main()
