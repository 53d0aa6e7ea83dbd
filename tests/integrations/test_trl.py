"""TRL's trainers, on two ranks under `sentinel-run` and in one process under `ddp-sentinel exec`."""

import pytest

from tests.support.stacks import jobs
from tests.support.stacks.scenario import BAD_INDEX, MARK

pytestmark = [pytest.mark.launcher, pytest.mark.frameworks, pytest.mark.timeout(2 * jobs.LAUNCH_SECONDS)]

TRAINERS = {
    2: ["sft_packed", "sft_masked", "dpo_lora", "dpo_precomputed", "grpo", "grpo_reused"],
    1: ["sft_packed", "dpo", "grpo_reused"],
}
LAUNCHERS = {2: ("sentinel-run", "torchrun"), 1: ("ddp-sentinel", "python")}
RUNS = [(ranks, name) for ranks, names in TRAINERS.items() for name in names]
RARE_TOKEN = 4


@pytest.fixture(scope="module")
def outcomes(start):
    """`outcomes(ranks, name, mode, mode)` gives the watched job and its unwatched twin."""
    launches = {}

    def pair(ranks, name, *modes):
        if ranks not in launches:
            stacks = [f"post_training.{name}" for name in TRAINERS[ranks]]
            lists = jobs.watched_jobs(stacks), jobs.unwatched_jobs(stacks)
            launches[ranks] = [start(program, ranks, own) for program, own in zip(LAUNCHERS[ranks], lists, strict=True)]
        return [launch[f"post_training.{name}:{mode}"] for launch, mode in zip(launches[ranks], modes, strict=False)]

    return pair


def culprits(outcomes, ranks, name):
    (watched,) = outcomes(ranks, name, "faulty")
    found = [culprit for incident in watched.incidents for culprit in incident.culprits]
    assert len(found) == len(watched.incidents) and {culprit.verdict for culprit in found} == {"data"}, watched.log
    return found


@pytest.mark.parametrize(("ranks", "name"), RUNS)
def test_a_healthy_run_has_the_same_bits(outcomes, ranks, name):
    watched, reference = outcomes(ranks, name, "healthy", "healthy")
    jobs.assert_unharmed(watched, reference)
    assert "ddp-sentinel: watching" in watched.log and watched.ranks[0]["notes"]["evaluations"]


@pytest.mark.parametrize(("ranks", "name"), RUNS)
def test_a_skip_leaves_no_trace(outcomes, ranks, name):
    watched, reference = outcomes(ranks, name, "faulty", "rolled-back")
    jobs.assert_same_end(watched, reference)
    skipped = [incident.step for incident in watched.incidents if incident.action == "skipped"]
    assert skipped == reference.ranks[0]["rolled_back"] != []


@pytest.mark.parametrize("ranks", TRAINERS)
def test_a_pack_names_its_row_the_token_and_the_record_in_the_file(outcomes, ranks):
    (culprit,), (watched,) = culprits(outcomes, ranks, "sft_packed"), outcomes(ranks, "sft_packed", "faulty")
    (sample,) = culprit.samples
    position = watched.ranks[0]["notes"]["packs"]["input_ids"][sample.index].index(RARE_TOKEN)
    assert sample.token_positions == [(position, position)]
    assert (sample.source, sample.source_row) == (str(watched.folder / "train.jsonl"), BAD_INDEX)
    assert culprit.origin.file.endswith("modeling_llama.py") and "pow(2)" in culprit.origin.source


def test_a_record_with_no_label_keeps_its_number_though_an_earlier_one_was_dropped(outcomes):
    (culprit,) = culprits(outcomes, 2, "sft_masked")
    assert [(sample.index, sample.tags["table_row"]) for sample in culprit.samples] == [(BAD_INDEX - 1, BAD_INDEX)]
    assert MARK in culprit.origin.source


@pytest.mark.parametrize(("ranks", "name", "record"), [(2, "dpo_lora", None), (1, "dpo", BAD_INDEX)])
def test_a_preference_pair_is_one_sample(outcomes, ranks, name, record):
    (culprit,) = culprits(outcomes, ranks, name)
    assert {(sample.index, sample.source_row) for sample in culprit.samples} == {(BAD_INDEX, record)}
    assert culprit.origin.file.endswith("modeling_llama.py") and "pow(2)" in culprit.origin.source


def test_a_reference_log_probability_of_minus_inf(outcomes):
    (culprit,) = culprits(outcomes, 2, "dpo_precomputed")
    assert [(sample.index, sample.fields) for sample in culprit.samples] == [(BAD_INDEX, ["ref_rejected_logps"])]
    link = next(link for link in culprit.chain if link.file.endswith("dpo_trainer.py"))
    assert "- ref_rejected_logps" in link.source and f"dpo_trainer.py:{link.line}" in culprit.advice


@pytest.mark.parametrize(("ranks", "name", "uses"), [(2, "grpo", 1), (2, "grpo_reused", 2), (1, "grpo_reused", 2)])
def test_an_infinite_reward_names_its_prompt_each_time_it_is_used(outcomes, ranks, name, uses):
    found = culprits(outcomes, ranks, name)
    assert [[sample.index for sample in culprit.samples] for culprit in found] == [[BAD_INDEX]] * uses
    for culprit in found:
        assert culprit.origin.file.endswith("grpo_trainer.py") and "per_token_loss" in culprit.origin.source
