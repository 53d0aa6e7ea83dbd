"""Loops that train on a batch more than once, or on rows that they have made from it in their own order."""

import contextlib
import itertools
import math

import pytest
import tokenizers
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddp_sentinel
from ddp_sentinel import console
from ddp_sentinel.provenance import texts
from tests.support.jobs import indices

SIZE, ROWS = 24, 8
WORDS = ["<pad>", "says", *(f"w{number}" for number in range(SIZE))]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def culprit_of(model, steps):
    """`steps` yields the losses of each step. Return the culprit of the first incident."""
    failures, optimizer = console.error_count, torch.optim.SGD(model.parameters(), 1e-3)
    with contextlib.closing(ddp_sentinel.of(ddp_sentinel.wrap(model))) as sentinel:
        for losses in steps:
            for loss in losses:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if sentinel.last_incident:
                break
    assert console.error_count == failures
    (culprit,) = sentinel.last_incident.culprits
    return culprit


def one_ahead(loader):
    """As Accelerate's loaders do."""
    return (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))


def whole(x, margin):
    yield x, margin


def shuffled_minibatches(x, margin):
    return ((x[rows], margin[rows]) for rows in torch.randperm(ROWS).chunk(2))


def shuffled_then_sliced(x, margin):
    order = torch.randperm(ROWS)
    x, margin = x[order], margin[order]
    return ((x[start : start + 4], margin[start : start + 4]) for start in (0, 4))


def with_epochs(model, bad, epoch, fetch=iter):
    """The bad sample has room for one pass only."""
    margins = torch.full((SIZE,), 9.0)
    margins[bad] = 1
    for x, margin in fetch(DataLoader(TensorDataset(torch.randn(SIZE, 3), margins), ROWS)):
        for passes in range(3):
            for own_x, own_margin in epoch(x, margin):
                yield [(model(own_x)[:, 0] / (own_margin - passes)).mean()]


@pytest.mark.parametrize("fetch", [iter, one_ahead])
@pytest.mark.parametrize("epoch", [whole, shuffled_minibatches, shuffled_then_sliced])
@pytest.mark.parametrize("bad", [3, 21])
def test_a_second_epoch_over_a_batch_keeps_its_samples(bad, epoch, fetch):
    model = nn.Linear(3, 1)
    culprit = culprit_of(model, with_epochs(model, bad, epoch, fetch))
    assert (culprit.verdict, indices(culprit)) == ("data", [bad]), culprit.reason


def test_a_batch_that_was_shuffled_in_an_earlier_step_is_not_taken_to_be_in_order():
    def steps():
        x = torch.randn(SIZE, 3)
        x[13, 0] = 1
        for rows in DataLoader(x, ROWS):
            shuffled = rows.flip(0)
            for passes in range(2):
                yield [(model(shuffled)[:, 0] / (shuffled[:, 0] - passes)).mean()]

    model = nn.Linear(3, 1)
    assert indices(culprit_of(model, steps())) == [13]


@pytest.fixture(scope="module")
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", padding_side="left")


@pytest.fixture(autouse=True)
def _no_earlier_search():
    texts._search.cache_clear()


def policy():
    return nn.Sequential(nn.Embedding(len(WORDS), 4), nn.Linear(4, 1), nn.Flatten())


def prompts(bad, **changes):
    records = [
        {"prompt": f"w{at} says" + " w0" * (at % 3), "answer": f"w{at % 5}", "reward": 1.0} for at in range(SIZE)
    ]
    records[bad] |= {"reward": math.inf, **changes}
    return records


def rollouts(model, encode, records, fetch=iter):
    """Each prompt gets two completions. They are shuffled, and split over two steps."""
    for batch in fetch(DataLoader(records, 4, collate_fn=list)):
        ids = torch.tensor(encode([record["prompt"] for record in batch])).repeat_interleave(2, 0)
        ids = torch.cat([ids, torch.randint(2, 7, (len(ids), 3))], 1)
        rewards = torch.tensor([record["reward"] for record in batch]).repeat_interleave(2)
        order = torch.randperm(len(ids))
        parts = [(ids[rows], rewards[rows]) for rows in order.chunk(2)]
        for x, reward in parts:
            yield [(model(x).sum(1) * reward).mean()]


def by(tokenizer):
    return lambda strings: tokenizer(strings, padding=True)["input_ids"]


@pytest.mark.parametrize("fetch", [iter, one_ahead])
@pytest.mark.parametrize("bad", [1, 6, 12, 23])
def test_completions_that_were_shuffled_and_split_name_their_prompt(tokenizer, bad, fetch):
    model = policy()
    culprit = culprit_of(model, rollouts(model, by(tokenizer), prompts(bad), fetch=fetch))
    assert (culprit.verdict, set(indices(culprit))) == ("data", {bad}), culprit.reason
    assert {sample.index // 4 for sample in culprit.batch} == {bad // 4}


def test_prompts_that_are_token_ids_need_no_tokenizer():
    model, records = policy(), [record | {"prompt": [at + 2, 1]} for at, record in enumerate(prompts(6))]
    assert set(indices(culprit_of(model, rollouts(model, list, records)))) == {6}


def test_two_records_with_one_prompt_are_not_told_apart(tokenizer):
    model, records = policy(), prompts(6, prompt="w5 says w0 w0")
    culprit = culprit_of(model, rollouts(model, by(tokenizer), records))
    assert {(sample.index, *sample.tags["index_one_of"]) for sample in culprit.samples} == {(None, 5, 6)}


def test_an_answer_that_turns_up_in_a_completion_names_no_prompt(tokenizer):
    model = policy()
    culprit = culprit_of(model, rollouts(model, lambda strings: [[1, 1]] * len(strings), prompts(6), fetch=one_ahead))
    assert set(indices(culprit)) <= {None} and culprit.candidates


def test_text_that_the_loop_sorts(tokenizer):
    def steps():
        for batch in DataLoader(prompts(6), 4, collate_fn=list):
            batch.sort(key=lambda record: len(record["prompt"]))
            ids = torch.tensor(by(tokenizer)([record["prompt"] for record in batch]))
            yield [(model(ids).sum(1) / (ids != WORDS.index("w6")).all(1)).mean()]

    model = policy()
    assert indices(culprit_of(model, steps())) == [6]


def test_the_completions_of_one_prompt_are_no_other_data(tokenizer):
    def steps():
        for (record,) in DataLoader(prompts(6), 1, collate_fn=list):
            ids = torch.tensor(by(tokenizer)([record["prompt"]] * 4))
            yield [(model(ids).sum(1) / (ids != WORDS.index("w6")).all(1)).mean()]

    model = policy()
    culprit = culprit_of(model, steps())
    assert (culprit.verdict, {sample.index for sample in culprit.batch}) == ("unknown", {6})


@pytest.mark.parametrize("bad", [4, 5])
def test_a_batch_of_one_is_held_against_another_of_the_step(bad):
    def steps():
        batches = iter(DataLoader([torch.ones(2 + at % 2, 3) * (at != bad) for at in range(SIZE)]))
        while True:
            yield ((model(x) / x.sum()).mean() for x in [*itertools.islice(batches, 2)])

    model = nn.Linear(3, 1)
    culprit = culprit_of(model, steps())
    assert (culprit.verdict, indices(culprit)) == ("data", [bad]), culprit.reason
