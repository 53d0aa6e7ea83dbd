"""Batches as real jobs make them. One process trains on each; the sample at `BAD` is the one to name."""

import contextlib
import itertools
import json
import random

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from ddp_sentinel import console
from ddp_sentinel.provenance import saved
from tests.support.jobs import INF, NAN, ROWS, Job, indices, parallel, rank, watch
from tests.support.loaders import workers
from tests.support.ranks import run_ranks

SIZE, BAD, WORDS = 16, 10, 12


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def train(model, loss, data, collate=None, batch_size=ROWS, **loader_options):
    """Return the culprit of each incident."""
    failures, culprits = console.error_count, {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with contextlib.closing(ddp_sentinel.of(ddp_sentinel.wrap(model))) as sentinel:
        for batch in DataLoader(data, batch_size, collate_fn=collate, **loader_options):
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            if incident := sentinel.last_incident:
                culprits[incident.step] = incident.culprits
    assert console.error_count == failures
    return [culprit for step in culprits.values() for culprit in step]


def blamed(culprits):
    (culprit,) = culprits
    assert culprit.verdict == "data", culprit.reason
    return indices(culprit)


def language_model():
    return nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, WORDS))


def documents(bad_weight=0.0):
    made = [{"ids": torch.randint(WORDS, (5 + at % 4,)), "weights": torch.ones(5 + at % 4)} for at in range(SIZE)]
    made[BAD]["weights"][2:4] = bad_weight
    return made


def pack(samples):
    lengths = [len(sample["ids"]) for sample in samples]
    ids, weights = (torch.cat([sample.pop(name) for sample in samples])[None] for name in ("ids", "weights"))
    return {"ids": ids, "weights": weights, "lengths": lengths}


def per_document(model, batch):
    """The loop reads sizes on the host, which the recording holds as constants."""
    total = batch["ids"].size(1)
    losses = F.cross_entropy(model(batch["ids"]).view(total, WORDS), batch["ids"][0], reduction="none")
    weighted = losses / batch["weights"][0]
    return torch.stack([part.mean() for part in weighted.split(batch["lengths"])]).mean()


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("weight", [0.0, NAN])
def test_packed_documents_and_the_positions_within_one(weight, count):
    culprits = train(language_model(), per_document, documents(weight), pack, **workers(count))
    assert blamed(culprits) == [BAD]
    assert culprits[0].samples[0].token_positions == [(2, 3)]


@pytest.mark.parametrize("weight", [0.0, NAN])
def test_the_positions_within_a_padded_row(weight):
    weights = torch.ones(SIZE, 7)
    weights[BAD, [1, 4, 5]] = weight

    def loss(model, batch):
        return (F.cross_entropy(model(batch[0]).mT, batch[0], reduction="none") / batch[1]).mean()

    (culprit,) = train(language_model(), loss, TensorDataset(torch.randint(WORDS, (SIZE, 7)), weights))
    assert [(sample.index, sample.token_positions) for sample in culprit.samples] == [(BAD, [(1, 1), (4, 5)])]


def test_features_are_no_tokens():
    x = torch.randn(SIZE, 6)
    x[BAD, 2] = NAN
    (culprit,) = train(nn.Linear(6, 1), lambda model, batch: model(batch).mean(), x)
    assert [(sample.index, sample.token_positions) for sample in culprit.samples] == [(BAD, [])]


def test_a_packed_sample_is_named_without_a_replay(monkeypatch):
    monkeypatch.setenv("DDP_SENTINEL_DIAGNOSE", "off")
    (culprit,) = train(language_model(), per_document, documents(NAN), pack)
    assert [(sample.index, sample.fields) for sample in culprit.samples] == [(BAD, ["weights"])]


class Graphs:
    """Like PyTorch Geometric's batch, it keeps its tensors one level down."""

    def __init__(self, graphs):
        starts = np.cumsum([0] + [len(x) for x, _ in graphs]).tolist()
        self.store = {
            "x": torch.cat([x for x, _ in graphs]),
            "edges": torch.cat([edges + start for (_, edges), start in zip(graphs, starts, strict=False)], 1),
            "graph": torch.cat([torch.full((len(x),), at) for at, (x, _) in enumerate(graphs)]),
        }


class MeanOfNeighbours(nn.Linear):
    def forward(self, graphs):
        x, (source, target) = super().forward(graphs.store["x"]), graphs.store["edges"]
        x = torch.zeros_like(x).index_add(0, target, x[source]) / target.bincount(minlength=len(x))[:, None]
        return torch.zeros(ROWS, 2).index_add(0, graphs.store["graph"], x)


def test_graphs_laid_end_to_end():
    def ring(nodes, edges):
        return torch.randn(nodes, 3), torch.stack([torch.arange(1, edges + 1) % nodes, torch.arange(edges)])

    graphs = [ring(3 + at % 4, 3 + at % 4 - (at == BAD)) for at in range(SIZE)]
    assert blamed(train(MeanOfNeighbours(3, 2), lambda model, batch: model(batch).mean(), graphs, Graphs)) == [BAD]


def test_chosen_rows_stacked_on_rejected_ones():
    pairs = [(torch.rand(5) + 1, torch.rand(5) * (at != BAD)) for at in range(SIZE)]

    def loss(model, rows):
        chosen, rejected = model(rows / rows.sum(1, keepdim=True)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    stack = lambda samples: torch.stack([pair[side] for side in (0, 1) for pair in samples])  # noqa: E731
    assert blamed(train(nn.Linear(5, 1), loss, pairs, stack)) == [BAD]


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_flat_patches_are_not_sent_twice(kind):
    images = [kind(torch.rand(20 + at % 3, 8192) * (at != BAD)) for at in range(SIZE)]
    assert images[0].nbytes * 2 > saved.MAX_BYTES

    def flatten(samples):
        return torch.cat([torch.as_tensor(image) for image in samples]), torch.tensor([len(i) for i in samples])

    def loss(model, batch):
        patches, counts = batch
        scores = model(patches / patches.amax(1, keepdim=True))[:, 0]
        return torch.zeros(ROWS).index_add(0, torch.repeat_interleave(counts), scores).mean()

    assert blamed(train(nn.Linear(8192, 1), loss, images, flatten, **workers(1))) == [BAD]


CALLS = []


class Restless:
    all_calls = 0

    def __init__(self):
        self.calls, self.generator = 0, random.Random(0)

    def __call__(self, samples):
        self.calls += 1
        Restless.all_calls += 1
        CALLS.append((random.random(), np.random.rand(), torch.rand(()).item(), self.generator.random()))
        return pack(samples)


def test_collating_again_leaves_no_trace():
    ends = []
    for weight in (1.0, 0.0):
        CALLS.clear()
        Restless.all_calls = 0
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        culprits = train(language_model(), per_document, documents(weight), collate := Restless())
        ends.append((collate.calls, Restless.all_calls, list(CALLS)))
    assert blamed(culprits) == [BAD] and ends[0] == ends[1]


def noisy(samples):
    batch = pack(samples)
    return batch | {"weights": batch["weights"] * torch.rand_like(batch["weights"])}


@pytest.mark.parametrize(
    ("collate", "extra", "reason"),
    [(noisy, None, "gives another batch"), (pack, bytes(1 << 20), "not kept"), (pack, lambda: 0, "not kept")],
    ids=["random", "large", "no pickle"],
)
def test_without_a_consistent_batch_nobody_is_named(collate, extra, reason):
    (culprit,) = train(language_model(), per_document, [doc | {"extra": extra} for doc in documents()], collate)
    assert (culprit.verdict, culprit.samples) == ("unknown", []) and reason in culprit.reason
    assert BAD in [sample.index for sample in culprit.batch]


def test_a_collate_function_that_holds_an_iterator_is_not_run_again():
    numbers = itertools.count()

    def numbered(samples):
        next(numbers)
        return pack(samples)

    (culprit,) = train(language_model(), per_document, documents(), numbered)
    assert (culprit.verdict, next(numbers)) == ("unknown", len(documents()) // ROWS) and "iterator" in culprit.reason


def test_a_fault_in_every_packed_batch_names_no_sample():
    culprits = train(language_model(), lambda model, batch: per_document(model, batch) / 0, documents(1.0)[:4], pack)
    assert [(culprit.verdict, culprit.samples) for culprit in culprits] == [("numerics", [])]


def in_order(model, records):
    x, price = torch.tensor([[float(r["text"])] for r in records]), torch.tensor([[r["price"]] for r in records])
    return (model(x) / price).mean()


def through_numpy(model, records):
    x, price = (torch.from_numpy(np.float32([[r[name]] for r in records])) for name in ("text", "price"))
    return (model(x) / price).mean()


def shuffled_by_torch(model, records):
    """The fault enters through the model's input, which keeps no value of the records."""
    x, price = torch.tensor([[float(r["text"])] for r in records]), torch.tensor([[r["price"]] for r in records])
    order = torch.randperm(len(records))
    return ((model(x[order]) - model.bias).abs().log() * price[order].clamp(min=1)).mean()


def sorted_by_python(model, records):
    return in_order(model, sorted(records, key=lambda record: record["price"]))


def from_columns(model, columns):
    return (model(torch.tensor([[float(text)] for text in columns["text"]])) / columns["price"].float()[:, None]).mean()


@pytest.mark.parametrize("loss", [in_order, through_numpy, shuffled_by_torch, sorted_by_python, from_columns])
def test_records_that_the_loop_turns_into_tensors(loss):
    records = [{"text": str(abs(at - BAD)), "price": abs(at - BAD) * 1.5} for at in range(SIZE)]
    assert blamed(train(nn.Linear(1, 1), loss, records, None if loss is from_columns else list)) == [BAD]


@pytest.mark.parametrize("with_images", [False, True])
def test_text_that_the_loop_tokenises_beside_a_loaders_tensors(with_images):
    class Captioned(nn.Linear):
        def forward(self, ids, images=0):
            return super().forward(ids / ids.sum(1, keepdim=True) + images)

    def loss(model, batch):
        ids = torch.tensor([[int(digit) for digit in text] for text in batch["text"]])
        return F.mse_loss(model(ids, *[batch["image"]] * with_images), batch["target"])

    data = [{"text": f"{abs(at - BAD):03}", "image": torch.rand(3), "target": torch.rand(1)} for at in range(SIZE)]
    assert blamed(train(Captioned(3, 1), loss, data)) == [BAD]


def test_the_loops_own_noise_is_no_sample():
    def loss(model, batch):
        noise = np.float32(batch[1].numpy() != BAD) * 0.37
        return (model(batch[0])[:, 0] / torch.from_numpy(noise)).mean()

    (culprit,) = train(nn.Linear(3, 1), loss, TensorDataset(torch.randn(SIZE, 3), torch.arange(SIZE) + 0.0))
    assert (culprit.verdict, culprit.samples) == ("unknown", []) and "not replaced" in culprit.reason


def distils(model, batch):
    return (model(batch[0]).exp() * batch[1]).nan_to_num(0, 0, 0).mean()


@pytest.mark.parametrize("value", [-INF, INF])
def test_an_inf_that_most_rows_hold_blames_no_sample(value):
    """The last batch has it in one row only, but by then the field is known."""
    teacher = torch.rand(12, 3)
    teacher[[0, 1, 3, 4, 5, 6, 9], 2] = value
    culprits = train(nn.Linear(3, 3), distils, TensorDataset(torch.randn(12, 3), teacher))
    assert [culprit.samples for culprit in culprits] == [[]] * 3
    assert [culprit.verdict for culprit in culprits] == ["numerics", "numerics", "unknown"]


def test_an_inf_under_a_mask_blames_no_sample():
    live = torch.arange(3) < torch.tensor([[3], [2], [3], [1]])
    data = TensorDataset(torch.randn(4, 3), torch.rand(4, 3).masked_fill(~live, -INF), live)
    assert [(c.verdict, c.samples) for c in train(nn.Linear(3, 3), distils, data)] == [("numerics", [])]


@pytest.mark.parametrize("damage", [NAN, INF])
def test_damage_beside_a_convention_is_named(damage):
    bias = torch.zeros(SIZE, 3)
    bias[:, 2], bias[BAD, 0] = -INF, damage
    data = TensorDataset(torch.randn(SIZE, 3), bias)
    assert blamed(train(nn.Linear(3, 3), lambda model, b: (model(b[0]) + b[1]).logsumexp(1).mean(), data)) == [BAD]


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = language_model()

    def forward(self, input_ids, labels, cu_seq_lens_q, max_length_q, **rest):
        assert max_length_q == cu_seq_lens_q.diff().max()
        losses = F.cross_entropy(self.body(input_ids)[0], labels[0], reduction="none")
        owner, counted = torch.repeat_interleave(cu_seq_lens_q.diff().long()), (labels[0] != -100).float()
        return (torch.zeros(ROWS).index_add(0, owner, losses) / torch.zeros(ROWS).index_add(0, owner, counted)).mean()


def test_transformers_flattening_collator_on_a_jsonl_file(tmp_path):
    """The collator masks each document's first label, so a document of one token has none."""
    rows = [{"input_ids": [1 + at % 9] * (1 if at == BAD else 5 + at % 4)} for at in range(SIZE)]
    (file := tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path / "cache"))
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    culprits = train(Scores(), lambda model, batch: model(**batch), data, collate, **workers(1))
    assert blamed(culprits) == [BAD]


def one_sample_of_its_own_length():
    ids = [torch.randint(1, WORDS, (5 + at + 7 * rank(),)) for at in range(3)]
    ids[1] *= rank() == 0

    def loss(model, batch):
        return model(batch).view(batch.size(1), WORDS).square().mean() / batch.sum()

    return blamed(train(parallel(language_model(), "ddp"), loss, ids, batch_size=1))


@pytest.mark.ranks
def test_a_batch_of_one_is_held_against_a_healthy_ranks():
    assert run_ranks(2, one_sample_of_its_own_length) == [[1], [1]]


def rewards_gathered_from_packed_batches(wrapper):
    def loss(model, batch):
        own = torch.stack([part.min() for part in batch["weights"][0].split(batch["lengths"])])
        dist.all_gather_into_tensor(everyone := torch.empty(2 * ROWS), own)
        return (model(batch["ids"]).mean() * everyone.chunk(2)[rank()].log()).mean()

    culprits = train(parallel(language_model(), wrapper), loss, documents(float(rank() == 0)), pack)
    return culprits[0].rank, blamed(culprits)


@pytest.mark.ranks
def test_rewards_gathered_across_ranks():
    assert run_ranks(2, rewards_gathered_from_packed_batches, "fsdp2") == [(1, [BAD])] * 2


def several_bad_rows(wrapper):
    """Both rows hold NaN and the loss masks one, so the search replays while the other rank waits to vote."""

    def edit(x, y):
        y[[BAD - 1, BAD]] = NAN if rank() == 1 else 0
        return x, y, torch.arange(len(x)) != BAD - 1

    def loss(model, batch):
        return F.mse_loss(model(batch[0])[batch[2]], batch[1][batch[2]])

    return Job(wrapper, loss=loss, edit_data=edit, steps=3)


@pytest.mark.ranks
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_the_search_among_bad_rows_keeps_the_ranks_in_step(wrapper):
    culprit = watch(2, several_bad_rows, wrapper)[0].culprit
    assert (culprit.verdict, indices(culprit)) == ("data", [BAD]), culprit.reason
