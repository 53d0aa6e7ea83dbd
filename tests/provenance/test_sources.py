import json
import os
from pathlib import Path

import datasets
import pyarrow
import pytest
import torch
from datasets.packaged_modules.json.json import Json
from torch.utils.data import ConcatDataset, DataLoader, SequentialSampler, Subset

from ddp_sentinel import QuarantineSampler, console
from ddp_sentinel.incident import Culprit, Incident
from ddp_sentinel.provenance import data_files
from ddp_sentinel.provenance.urls import text_of
from tests.support.loaders import Points


class Folder(Points):
    """In the shape of torchvision's ImageFolder."""

    loads = 0

    def __init__(self, name, size):
        super().__init__(size)
        self.samples = [(f"{name}/{index}.png", 0) for index in range(size)]

    def __getitem__(self, index):
        self.loads += 1
        return super().__getitem__(index)


class Answering(Points):
    def __init__(self, answer):
        super().__init__()
        self.sample_source = answer


def described(heard, data):
    next(iter(DataLoader(data, len(data))))
    return heard.last.samples()


def test_through_subsets_and_concatenation_with_no_second_load(heard):
    cats, dogs = Folder("cats", 3), Folder("dogs", 4)
    samples = described(heard, Subset(ConcatDataset([cats, Subset(dogs, torch.tensor([3, 1]))]), [4, 0, -2]))
    assert [(s.index, s.source) for s in samples] == [(0, "dogs/1.png"), (1, "cats/0.png"), (2, "dogs/3.png")]
    assert cats.loads + dogs.loads == 3


def test_sentences_are_not_files(heard):
    data = Points(2)
    data.samples = ["It rained. Then", "ok"]
    assert [sample.source for sample in described(heard, data)] == [None, None]


def test_the_protocol(heard):
    assert described(heard, Answering(lambda index: Path(f"{index}.npy")))[3].source == "3.npy"
    answer = {"source": "s3://id:secret@b/x.jsonl", "key": 7, "source_row": torch.tensor(2), "speaker": "b"}
    sample = described(heard, Subset(Answering(lambda index: answer), [5]))[0]
    assert (sample.index, sample.source, sample.key, sample.source_row) == (0, "s3://b/x.jsonl", "7", 2)
    assert sample.tags == {"speaker": "b"}


def test_a_lookup_that_raises_costs_only_that_field(heard):
    samples = described(heard, Answering(lambda index: f"{1 // index}.npy"))
    assert [(sample.index, sample.source) for sample in samples[:2]] == [(0, None), (1, "1.npy")]


@pytest.mark.parametrize("name", [b"caf\xe9.png", "a\nb\x1b[2J.png", "数据 #1?.png"])
def test_odd_file_names_stay_text(heard, name):
    sample = described(heard, Answering(lambda index: name))[0]
    text = Incident(0, "non_finite", "skipped", culprits=[Culprit(0, samples=[sample])]).to_json().encode()
    assert json.loads(text)["culprits"][0]["samples"][0]["source"] == os.fsdecode(name)
    assert console.printable(sample.source).isprintable()


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("https://me:SECRET@host:8080/a.tar?X-Amz-Signature=SECRET&b=1", "https://host:8080/a.tar"),
        ("https://SECRET@host/a.tar#token=SECRET", "https://host/a.tar"),
        ("s3://KEY:SEC/RET@bucket/a.tar", "s3://bucket/a.tar"),
        ("ftp://me:SEC@RET@host/a.tar", "ftp://host/a.tar"),
        ("zip://a.json::https://host/a.zip?SECRET", "zip://a.json::https://host/a.zip"),
        ("bucket/a.tar?sig=SECRET", "bucket/a.tar"),
        (
            "pipe:curl -H 'Authorization: Bearer SECRET' -u me:SECRET 'https://h/a.tar?t=SECRET' || true",
            "https://h/a.tar",
        ),
        ("pipe:TOKEN=SECRET fetch --key SECRET shard", "pipe:"),
        ("pipe:cat /data/a.tar", "/data/a.tar"),
        ("hf://datasets/org/name@main/a.parquet", None),
        ("http://host:80/a@2x.tar", None),
        ("/data/me@home/what?.png", None),
    ],
)
def test_secrets_are_never_written(given, written):
    assert text_of(given) == (written or given)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    datasets.Dataset.from_dict({"id": list(range(30))}).save_to_disk(folder, num_shards=3)
    return datasets.load_from_disk(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table,
        lambda table: table.shuffle(seed=0).select([7, 3, 21]),
        lambda table: table.select(range(13, 27)).select(range(2, 12)),
        lambda table: table.filter(lambda row: row["id"] % 4 == 1),
        lambda table: table.map(lambda row: {"twice": 2 * row["id"]}),
        lambda table: datasets.concatenate_datasets([table.select(range(25, 30)), table]).add_column("b", [0] * 35),
    ],
)
def test_the_file_and_row_of_a_hugging_face_table(heard, table, change):
    data = change(table).with_format("torch")
    for batch in DataLoader(data, 8, shuffle=True):
        rows = [datasets.Dataset.from_file(s.source)[s.source_row] for s in heard.last.samples()]
        assert [row["id"] for row in rows] == batch["id"].tolist()


def from_jsonl(folder, *lengths):
    """As under `sentinel-run`, which hears of each builder."""
    files = [folder / f"part{number}.jsonl" for number in range(len(lengths))]
    for number, (file, length) in enumerate(zip(files, lengths, strict=True)):
        file.write_text("".join(json.dumps({"id": 100 * number + row}) + "\n" for row in range(length)))
    builder = Json(cache_dir=str(folder / "cache"), data_files={"train": list(map(str, files))})
    data_files.note_builder(builder)
    builder.download_and_prepare(max_shard_size=40)
    return builder.as_dataset("train")


@pytest.mark.parametrize("lengths", [(9,), (4, 7, 3)])
def test_the_users_own_file_behind_a_hugging_face_cache(heard, tmp_path, lengths):
    data = from_jsonl(tmp_path, *lengths).shuffle(seed=0).filter(lambda row: row["id"] != 2)
    samples = described(heard, data)
    assert [json.loads(Path(s.source).read_text().splitlines()[s.source_row]) for s in samples] == list(data)
    assert [datasets.Dataset.from_file(s.tags["arrow_file"])[s.tags["arrow_row"]] for s in samples] == list(data)


def test_map_may_have_moved_the_rows_so_only_the_file_is_named(heard, tmp_path):
    data = from_jsonl(tmp_path, 9).shuffle(seed=0).map(lambda row: {"twice": 2 * row["id"]})
    assert {(s.source, s.source_row) for s in described(heard, data)} == {(str(tmp_path / "part0.jsonl"), None)}


@pytest.mark.parametrize("line", ["index=5 source={arrow}", "source={arrow}", "index=5 source=part0.jsonl"])
def test_a_quarantine_list_may_name_the_file_or_its_cache(tmp_path, line):
    data = from_jsonl(tmp_path, 9)
    (file := tmp_path / "list").write_text(f"sample {line} source_row=5".format(arrow=data.cache_files[0]["filename"]))
    assert set(QuarantineSampler(SequentialSampler(data), file)) == set(range(9)) - {5}


def test_the_file_of_a_media_column(heard, tmp_path):
    images = {"image": [{"bytes": None, "path": str(tmp_path / "cat.png")}, {"bytes": b"png", "path": "dog.png"}]}
    info = datasets.DatasetInfo(features=datasets.Features(image=datasets.Image(decode=False)))
    data = datasets.Dataset(pyarrow.table(images, schema=info.features.arrow_schema), info)
    next(iter(DataLoader(data, 2, collate_fn=list)))
    assert [sample.source for sample in heard.last.samples()] == [str(tmp_path / "cat.png"), None]


def test_a_table_in_memory_has_only_an_index(heard):
    sample = described(heard, datasets.Dataset.from_dict({"id": [5, 6]}))[1]
    assert (sample.index, sample.source, sample.source_row) == (1, None, None)
