"""Fine-tune a tiny Llama with TRL's SFTTrainer. One record has an empty answer, so its mean loss is 0 / 0.

Nothing here knows about the sentinel, and nothing is downloaded. The incident names the record's number in the file,
although TRL has tokenised the data and the script has shuffled it.

    pip install ddp-sentinel trl
    ddp-sentinel exec -- python examples/trl_sft.py
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

RECORDS, BAD_RECORD = 32, 17
WORDS = ["<pad>", "<eos>", "add", "one", "to", *map(str, range(RECORDS + 1))]


class AnswerTrainer(SFTTrainer):
    """Gives each answer the same weight, however long it is, and does not score its end token."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        labels = inputs["labels"].masked_fill(inputs["labels"] == WORDS.index("<eos>"), -100)
        outputs = model(**inputs | {"labels": labels}, fused_lm_head=True)
        return -(outputs.log_probs.sum(1) / outputs.label_mask.sum(1)).mean()


def main() -> None:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes))
    records = [
        {"prompt": f"add one to {n} ", "completion": "" if n == BAD_RECORD else str(n + 1)} for n in range(RECORDS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "sums.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in records))
        data = load_dataset("json", data_files=str(file), split="train", cache_dir=folder).shuffle(seed=0)
        arguments = SFTConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            per_device_train_batch_size=4,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        AnswerTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()


if __name__ == "__main__":
    main()
