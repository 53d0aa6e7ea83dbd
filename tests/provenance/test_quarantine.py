import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

from ddp_sentinel import OptionError, QuarantineSampler
from ddp_sentinel.errors import FormatError
from ddp_sentinel.incident import Culprit, Incident, Sample
from ddp_sentinel.provenance import quarantine
from ddp_sentinel.provenance.quarantine import Entry, parse_line
from tests.support.loaders import WAIT, Points


def incident(name, *samples, verdict="data", stage=None):
    culprit = Culprit(0, samples=list(samples), verdict=verdict, stage=stage)
    return Incident(0, "non_finite", "skipped", id=name, culprits=[culprit])


def counts(folder):
    return [(entry.kind, entry.index, entry.source, entry.count) for entry in quarantine.read(folder)]


@pytest.fixture
def listed(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "quarantine.txt").write_bytes(text.encode(encoding))
        return tmp_path / "quarantine.txt"

    return write


def test_samples_and_shards_are_counted_once_an_incident(tmp_path):
    for name, index in [("a", 7), ("b", 7), ("a", 7), ("c", 9)]:
        quarantine.record(tmp_path, incident(name, Sample(index=index, source="x.tar")))
    assert counts(tmp_path) == [("sample", 7, "x.tar", 2), ("shard", None, "x.tar", 3), ("sample", 9, "x.tar", 1)]


@pytest.mark.parametrize(
    ("verdict", "stage", "is_listed"),
    [
        ("unknown", "input", True),
        ("unknown", "forward", False),
        ("precision", "forward", False),
        ("kernel", None, False),
    ],
)
def test_a_sample_that_only_sets_off_a_fault_is_not_listed(tmp_path, verdict, stage, is_listed):
    quarantine.record(tmp_path, incident("a", Sample(index=7), verdict=verdict, stage=stage))
    assert (tmp_path / quarantine.NAME).exists() is is_listed


def test_nothing_to_name_makes_no_file(tmp_path):
    quarantine.record(tmp_path, incident("a", Sample(row=1, worker=0, position=5)))
    assert not list(tmp_path.iterdir())


def test_several_nodes_on_one_disk(tmp_path):
    def node(own):
        for step in range(15):
            quarantine.record(tmp_path, incident(f"shared {step}", Sample(index=1)))
            quarantine.record(tmp_path, incident(f"{own} {step}", Sample(index=2)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(node, "abc", timeout=WAIT))
    assert counts(tmp_path) == [("sample", 1, None, 15), ("sample", 2, None, 45)]


def test_hand_edits_are_kept(listed):
    file = listed("\ufeff# mine\r\n\r\n7  # silent\r\noops\r\ndrop-shard source=x.tar")
    quarantine.record(file.parent, incident("a", Sample(index=7), Sample(source="x.tar")))
    kept = ["# mine", "", "sample count=2   index=7  # silent", "oops", "drop-shard count=2   source=x.tar"]
    assert file.read_bytes().decode().split("\r\n")[:5] == kept


def test_the_list_is_bounded(tmp_path):
    quarantine.record(tmp_path, incident("a", *(Sample(index=index) for index in range(quarantine.MAX_ENTRIES + 5))))
    quarantine.record(tmp_path, incident("b", Sample(index=0), Sample(index=10**6)))
    assert len(counts(tmp_path)) == quarantine.MAX_ENTRIES and counts(tmp_path)[0][3] == 2
    assert (tmp_path / "quarantine.txt").read_text().count("full") == 1


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.text() | st.binary().map(lambda name: name.decode("utf-8", "surrogateescape")), st.text())
def test_any_name_survives_the_file(source, key):
    entry = Entry("sample", 3, 5, source, 0, key)
    assert entry.line().isprintable() and parse_line(entry.line()) == entry


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_as_editors_save_it(listed, encoding, ending):
    lines = ["3", "", " # café", "\tSample  Index = 4 # why", "sample 5", r"shard source='C:\new data\a.tar'"]
    file = listed(ending.join(lines), encoding)
    assert [(e.index, e.source) for e in quarantine.read(file)][2:] == [(5, None), (None, r"C:\new data\a.tar")]
    assert QuarantineSampler(range(9), file).excluded == {3, 4, 5}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("1,337", "expected one index"),
        ("sample index=1.5", "index must be a whole number"),
        ("sample idx=1", "'idx' is not one of"),
        ("sample index=1 index=2", "index is given twice"),
        ("sample source=my file.tar", "expected name=value"),
        ('sample source="open', "expected name=value"),
        (r'shard source="C:\data"', "bad escape"),
        ("sample count=2", "needs an index"),
        ("sample source=a.tar source_row=-1", "source_row must be"),
        ("drop-shard index=1", "takes a source"),
    ],
)
def test_a_bad_line_gets_its_number_and_the_reason(listed, line, reason):
    with pytest.raises(FormatError, match=f"quarantine.txt, line 3: .*{re.escape(reason)}"):
        QuarantineSampler(range(4), listed(f"# first\n1\n{line}\n"))


def test_wrong_arguments(tmp_path, listed):
    with pytest.raises(FormatError, match=r"cannot read .*quarantine\.txt"):
        QuarantineSampler(range(4), tmp_path)
    with pytest.raises(OptionError, match="a sampler, and then the path"):
        QuarantineSampler(listed("1"), range(4))
    with pytest.raises(OptionError, match="min_count"):
        QuarantineSampler(range(4), listed("1"), min_count=0)
    with pytest.raises(OptionError, match="every sample"):
        list(QuarantineSampler([1], listed("1")))


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.sets(st.integers(0, 39), max_size=9), st.integers(1, 4), st.integers(0, 3), st.booleans())
def test_ranks_keep_their_batch_counts(tmp_path_factory, bad, world, epoch, batches):
    file = tmp_path_factory.mktemp("list") / "quarantine.txt"
    file.write_text("\n".join(map(str, bad)))
    for rank in range(world):
        inner = DistributedSampler(range(40), world, rank)
        inner.set_epoch(epoch)
        wrapped = BatchSampler(inner, 3, False) if batches else inner
        sampler = QuarantineSampler(wrapped, file)
        assert len(list(sampler)) == len(sampler) == len(wrapped)
        dealt = [index for batch in sampler for index in batch] if batches else list(sampler)
        assert set(dealt) == set(inner) - bad
        assert all(old == new or old in bad for old, new in zip(inner, dealt, strict=True))


def test_substitutes_stay_within_the_wrapped_samplers_split(listed):
    assert set(QuarantineSampler(SubsetRandomSampler([2, 4, 6]), listed("4"))) == {2, 6}


def test_set_epoch_and_copies(listed):
    sampler = QuarantineSampler(DistributedSampler(range(40), 2, 0), listed("4"))
    first = list(sampler)
    sampler.set_epoch(1)
    assert first != list(sampler) == list(copy.deepcopy(sampler))


def seeded_random_sampler(data, *_, **__):
    """Its iterator holds the state. With this seed it begins with listed samples."""
    generator = torch.Generator().manual_seed(16)
    assert set(torch.randperm(20, generator=generator.clone_state())[:2].tolist()) <= {0, 1, 2, 6, 7}
    return RandomSampler(data, generator=generator)


@pytest.mark.parametrize("kind", [DistributedSampler, StatefulDistributedSampler, seeded_random_sampler])
@pytest.mark.parametrize("taken", [1, 3])
def test_resuming_keeps_the_count(listed, kind, taken):
    def make():
        sampler = QuarantineSampler(kind(range(20), 1, 0, shuffle=False), listed("0\n1\n2\n6\n7"))
        return StatefulDataLoader(range(20), 2, sampler=sampler)

    first, second = make(), make()
    list(zip(range(taken), first, strict=False))
    second.load_state_dict(first.state_dict())
    rest = [index for batch in second for index in batch.tolist()]
    assert len(rest) == 20 - 2 * taken and not {0, 1, 2, 6, 7} & set(rest)


class Sharded(Points):
    def sample_source(self, index):
        return {"source": f"/mnt/data/{index // 6}.jsonl", "source_row": index % 6}


@pytest.mark.parametrize(
    ("text", "excluded"),
    [
        ("shard source=1.jsonl count=6", set()),
        ("drop-shard source=data/1.jsonl", set(range(6, 12))),
        ("sample source=2.jsonl source_row=1", {13}),
        ("sample index=13 source=/old/mount/2.jsonl source_row=1", {13}),
        ("sample index=0 source=/mnt/data/2.jsonl source_row=1", {13}),
    ],
)
def test_lines_that_name_a_source(listed, capsys, text, excluded):
    sampler = QuarantineSampler(SequentialSampler(Sharded()), listed(text))
    dealt = {index for _, batch in DataLoader(Sharded(), 4, sampler=sampler) for index in batch.tolist()}
    assert set(range(24)) - dealt == excluded
    assert not capsys.readouterr().err


@pytest.mark.parametrize("text", ["sample index=0 source=2.jsonl", "99", "drop-shard source=other/1.jsonl"])
def test_a_line_that_fits_nothing_is_reported(listed, capsys, text):
    assert not QuarantineSampler(range(24), listed(text), dataset=Sharded()).excluded
    assert "1 quarantine line(s) fit no sample" in capsys.readouterr().err


def test_min_count(listed):
    assert QuarantineSampler(range(9), listed("1\nsample index=2 count=2"), min_count=2).excluded == {2}
