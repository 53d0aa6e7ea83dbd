"""The record behind a row of a Hugging Face table that was tokenised, filtered or packed."""

import json
import random

import datasets
import pytest
import tokenizers
import transformers
from datasets.packaged_modules.json.json import Json
from torch.utils.data import SequentialSampler

from ddp_sentinel import QuarantineSampler
from ddp_sentinel.incident import Sample
from ddp_sentinel.provenance import ancestry, data_files, sources, texts

WORDS = [f"word{number}" for number in range(50)]
SIZE = 40


@pytest.fixture(scope="module")
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    texts._search.cache_clear()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def records(count=SIZE):
    draw = random.Random(0)
    return [{"text": " ".join(draw.choices(WORDS[1:], k=8 + at % 5)), "id": at} for at in range(count)]


def from_file(folder, rows):
    (file := folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    builder = Json(cache_dir=str(folder / "cache"), data_files={"train": [str(file)]})
    data_files.note_builder(builder)
    builder.download_and_prepare(max_shard_size=1000)
    return builder.as_dataset("train")


def tokenised(data, tokenizer):
    return data.map(lambda row: {"input_ids": tokenizer(row["text"])["input_ids"]}, remove_columns="text")


def packed(data):
    def pack(rows):
        pairs = list(zip(rows["input_ids"][::2], rows["input_ids"][1::2], strict=True))
        return {"input_ids": [a + b for a, b in pairs], "lengths": [[len(a), len(b)] for a, b in pairs]}

    return data.map(pack, batched=True, remove_columns=data.column_names)


def found(data, index, positions=()):
    sample = Sample(index=index, token_positions=list(positions))
    sources.describe(sample, data, index)
    ancestry.find_record(sample, data, index)
    return sample


def test_through_shuffles_filters_and_truncation(tmp_path, tokenizer):
    data = tokenised(from_file(tmp_path, records()).shuffle(seed=0), tokenizer).filter(lambda row: row["id"] % 3)
    data = data.map(lambda row: {"input_ids": row["input_ids"][:10]})
    samples = [found(data, index) for index in range(len(data))]
    assert [(s.source, s.source_row) for s in samples] == [(str(tmp_path / "train.jsonl"), at) for at in data["id"]]


def test_a_table_that_was_joined_with_further_columns(tmp_path, tokenizer):
    data = tokenised(from_file(tmp_path, records()).shuffle(seed=0), tokenizer)
    data = datasets.concatenate_datasets([data, datasets.Dataset.from_dict({"score": [0.5] * SIZE})], axis=1)
    assert (found(data, 3).source, found(data, 3).source_row) == (str(tmp_path / "train.jsonl"), data[3]["id"])


@pytest.mark.parametrize("knows_the_file", [True, False])
def test_the_next_run_leaves_that_row_out(tmp_path, tokenizer, monkeypatch, knows_the_file):
    data = tokenised(from_file(tmp_path, records()).shuffle(seed=0), tokenizer)
    if not knows_the_file:
        monkeypatch.setattr(data_files, "_files_by_folder", {})
        data.info.download_checksums = None
    sample = found(data, 3)
    (file := tmp_path / "list").write_text(f"sample index=3 source={sample.source} source_row={sample.source_row}")
    assert QuarantineSampler(SequentialSampler(data), file).excluded == {3}


def test_the_document_at_fault_in_a_pack(tmp_path, tokenizer):
    data = packed(tokenised(from_file(tmp_path, records()), tokenizer))
    sample = found(data, 3, [(12, 13)])
    assert (sample.source_row, sample.tags["document"]) == (7, 1)
    sample = found(data, 3)
    assert (sample.source_row, sample.tags["pack_of"]) == (None, ["train.jsonl:6", "train.jsonl:7"])


def test_a_table_in_memory_that_the_job_still_holds(tokenizer):
    own = datasets.Dataset.from_list(records())
    assert found(packed(tokenised(own, tokenizer)), 3, [(0, 0)]).tags["table_row"] == 6


def test_of_a_large_table_only_a_part_is_read(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(ancestry, "_MAX_ROWS_READ", 6)
    data = from_file(tmp_path, records())
    assert found(tokenised(data, tokenizer), 30).source_row == 30
    assert found(tokenised(data.select(range(SIZE - 1, -1, -1)), tokenizer), 30).source_row is None


def test_equal_records_are_not_told_apart(tmp_path, tokenizer):
    assert found(tokenised(from_file(tmp_path, records(4) * 2).shuffle(seed=0), tokenizer), 1).source_row is None


def test_a_block_that_is_cut_from_several_records_names_none(tmp_path, tokenizer):
    def blocks(rows):
        ids = [token for row in rows["input_ids"] for token in row]
        return {"input_ids": [ids[start : start + 24] for start in range(0, len(ids) - 24, 24)]}

    data = tokenised(from_file(tmp_path, records()), tokenizer).map(blocks, batched=True, remove_columns="id")
    assert {found(data, index).source_row for index in range(len(data))} == {None}
