"""Collate functions that sort, drop, pad and pack. A named index is always the right one."""

import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from ddp_sentinel.provenance import collation
from ddp_sentinel.provenance.notes import CollateResult, Notes
from ddp_sentinel.recording.budget import Budget
from ddp_sentinel.recording.graph import Batch
from tests.support.loaders import NAN, Points, Ragged, listening, workers


def padded(samples):
    return pad_sequence([x for x, _ in samples], batch_first=True)


def time_major(samples):
    return pad_sequence([x for x, _ in samples])


def sorted_copy(samples):
    return padded(sorted(samples, key=lambda sample: -len(sample[0])))


def sorted_in_place(samples):
    samples.sort(key=lambda sample: len(sample[0]))
    return {"x": padded(samples).half().float() * 2}


def rotated(samples):
    return padded(samples[1:] + samples[:1]).double()


def dropping(samples):
    return padded([sample for sample in samples if sample[1] % 5] or samples)


def doubled(samples):
    return torch.cat([padded(samples)] * 2)


def ragged(samples):
    return {"x": [x for x, _ in samples], "y": torch.tensor([y for _, y in samples])}


def as_numpy(samples):
    return padded(samples[::-1]).numpy()


def as_lists(samples):
    return [x.tolist() for x, _ in samples[::-1]]


def packed(samples):
    return torch.cat([x for x, _ in samples])[None]


def concatenated(samples):
    return torch.cat([x for x, _ in samples])


def sorted_and_rescaled(samples):
    return sorted_copy(samples) * 3 + 1


NAMED = [padded, time_major, sorted_copy, sorted_in_place, rotated, dropping, doubled, ragged, as_numpy, as_lists]
UNNAMED = [packed, concatenated, sorted_and_rescaled]


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("collate", NAMED)
def test_the_bad_sample_is_named(heard, collate, count):
    list(DataLoader(Ragged(120, bad=[3, 103]), 12, collate_fn=collate, **workers(count)))
    assert {sample.index for sample in heard.blamed()} == {3, 103}


@pytest.mark.parametrize("collate", UNNAMED)
def test_rows_that_cannot_be_told_leave_the_whole_batch(heard, collate):
    list(DataLoader(Ragged(120, bad=[3, 113]), 12, collate_fn=collate))
    assert {sample.index for sample in heard.blamed()} <= {None}
    assert [(sample.index, sample.row) for sample in heard.last.samples()] == [(i, None) for i in range(108, 120)]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(NAMED + UNNAMED), st.integers(1, 10), st.integers(0, 69), st.integers(0, 99))
def test_never_a_wrong_index(collate, batch_size, bad, seed):
    generator = torch.Generator().manual_seed(seed)
    with listening() as heard:
        list(DataLoader(Ragged(70, bad=[bad]), batch_size, True, collate_fn=collate, generator=generator))
    assert {sample.index for sample in heard.blamed()} <= {bad, None}


class Unreadable(Points):
    def __getitem__(self, index):
        return None if index == 96 else super().__getitem__(index)


def without_none(samples):
    return default_collate([sample for sample in samples if sample is not None])


def refilled(samples):
    good = [sample for sample in samples if sample is not None]
    return default_collate(good + good[: len(samples) - len(good)])


@pytest.mark.parametrize("collate", [without_none, refilled])
@pytest.mark.parametrize("batch_size", [5, 8])
def test_a_rare_drop_long_after_the_function_was_trusted(heard, collate, batch_size):
    for _, index in DataLoader(Unreadable(120), batch_size, collate_fn=collate):
        assert heard.indices() == index.tolist()


class DropsInGetitems(Points):
    def __getitems__(self, indices):
        return [self[index] for index in indices[1:]]


@pytest.mark.parametrize("collate", [None, padded])
def test_a_dataset_that_drops_samples_itself(heard, collate):
    next(iter(DataLoader(DropsInGetitems(), 4, collate_fn=collate)))
    assert heard.indices() == [None] * 3


def tokenised(texts):
    return pad_sequence([torch.tensor([float(ord(c)) for c in text]) for text in texts], batch_first=True)


class Tokeniser:
    def __call__(self, texts):
        return tokenised(self.longest_first(texts))

    def longest_first(self, texts):
        return sorted(texts, key=len, reverse=True)


@pytest.mark.parametrize(("collate", "expected"), [(tokenised, [0, 1, 2]), (Tokeniser(), [None] * 3)])
def test_text_is_taken_to_be_in_order_unless_the_code_sorts(heard, collate, expected):
    next(iter(DataLoader(["a", "bbbbb", "cc"], 3, collate_fn=collate)))
    assert heard.indices() == expected


def test_renumbered_labels_are_no_proof_of_a_swap(heard):
    data = [("cat", 0), ("mouse", 1)]
    next(iter(DataLoader(data, 2, collate_fn=lambda samples: torch.tensor([1 - y for _, y in samples]))))
    assert heard.indices() != [1, 0]


def test_numpy_samples_in_dicts(heard):
    data = [{"x": np.full((2, 3, 40), index + 0.1), "tokens": [7] * 9} for index in range(6)]
    data[4]["x"][1, 2, 39] = NAN
    next(iter(DataLoader(data, 6, collate_fn=lambda samples: default_collate(samples[::-1]))))
    assert [(sample.index, sample.row) for sample in heard.blamed()] == [(4, 1)]


def test_an_orderly_function_is_matched_only_at_first(heard, monkeypatch):
    calls, match = [], collation.match
    monkeypatch.setattr(collation, "match", lambda *args: calls.append(1) or match(*args))
    list(DataLoader(Points(1600), 16, collate_fn=padded))
    assert len(calls) == 2


def test_a_sorting_function_is_matched_only_when_asked_and_release_frees_its_samples(heard, monkeypatch):
    calls, match, loaded = [], collation.match, []
    monkeypatch.setattr(collation, "match", lambda *args: calls.append(1) or match(*args))

    class Watched(Ragged):
        def __getitem__(self, index):
            x, _ = super().__getitem__(index)
            loaded.append(weakref.ref(x))
            return x, index

    list(DataLoader(Watched(24), 12, collate_fn=sorted_copy))
    assert not calls
    assert sorted(heard.indices()) == list(range(12, 24))
    for delivery in heard.deliveries:
        delivery.release()
    assert not any(sample() is not None for sample in loaded)
    assert [(sample.index, sample.row) for sample in heard.deliveries[0].samples()] == [(i, None) for i in range(12)]


MEAN = torch.zeros(5)


def test_a_function_that_names_a_global_tensor(heard):
    next(iter(DataLoader(Points(), 3, collate_fn=lambda samples: padded(samples) - MEAN)))
    assert heard.indices() == [0, 1, 2]


@pytest.mark.parametrize("count", [0, 1])
def test_samples_are_saved_only_for_a_batch_without_rows_and_go_with_it(heard, count):
    list(DataLoader(Ragged(), 4, collate_fn=padded, **workers(count)))
    assert [delivery.records() for delivery in heard.deliveries] == [None] * 6
    list(DataLoader(Ragged(), 4, collate_fn=packed, **workers(count)))
    assert torch.equal(packed(heard.last.records()), heard.last.batch)
    budget = Budget(1 << 20)
    budget.hold(batch := Batch(heard.last), heard.last.held())
    assert budget.bytes >= 2 * heard.last.batch.nbytes
    budget.release(batch)
    assert heard.last.records() is None


def test_the_functions_own_error_comes_through(heard):
    with pytest.raises(ZeroDivisionError):
        next(iter(DataLoader(Points(), 4, collate_fn=lambda samples: 1 / 0)))


def test_a_parcel_survives_pickling_and_pinning():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    notes = pickle.loads(pickle.dumps(Notes(2, [1, 0])))
    parcel = pin_memory(CollateResult({"x": Pinnable()}, notes))
    assert type(parcel) is CollateResult and parcel == ({"x": "pinned"}, Notes(2, [1, 0]))
