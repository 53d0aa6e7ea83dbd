"""Gradients that are huge but finite."""

import pytest
import torch.nn.functional as F

from tests.support.jobs import (
    ROWS,
    WRAPPERS,
    Job,
    assert_same_bits,
    huge_input,
    indices,
    rank,
    regress,
    watch,
)

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_norm_that_overflows_is_skipped(wrapper):
    result = assert_same_bits(2, huge_input, wrapper, 1e23, 2, leave_out=[2])[0]
    culprit = result.culprit
    assert (result.incidents[0].kind, culprit.rank, indices(culprit), culprit.parameters) == (
        "overflow",
        1,
        [8],
        ["0.weight"],
    )


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_spike_names_its_rank_and_shows_its_run_up(wrapper):
    result = assert_same_bits(3, huge_input, wrapper, 1e6, 12, "skip", leave_out=[12])[0]
    (incident,), culprit = result.incidents, result.culprit
    assert (incident.kind, culprit.rank, culprit.parameters, indices(culprit)) == ("spike", 1, ["0.weight"], [48])
    assert incident.history["steps"] == list(range(13)) and len(incident.history["loss"]) == 13
    assert [norms[-1] > 1e4 for norms in incident.history["norms"].values()] == [False, True, False]
    assert incident.parameter_norms["0.weight"] == pytest.approx(culprit.gradient_norm / 3, rel=0.01)


@pytest.mark.parametrize(("spikes", "actions"), [("observe", ["observed"]), ("off", []), ("halt", ["halted"])])
def test_the_spikes_option(spikes, actions):
    assert [incident.action for incident in watch(2, huge_input, "ddp", 1e6, 12, spikes).incidents()] == actions


def outlier(where, accumulate=1, **options):
    """One sample stands some tens of standard deviations out, which is far under `spike_factor`."""

    def edit(x, y):
        y[:, 0] = 0
        if rank() == 1:
            y[(40 * accumulate + accumulate - 1) * ROWS + 2, 0 if where == "loss" else 1] = 300
        return x, y

    def loss(model, batch):
        return (F.mse_loss(model(batch[0])[:, 1:], batch[1][:, 1:]) + batch[1][:, 0].mean()) / accumulate

    return Job(edit_data=edit, loss=loss, steps=44, accumulate=accumulate, options=options)


def by_sigma(where, accumulate):
    return outlier(where, accumulate, spike_sigma=6, spikes="skip")


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_spike_sigma_names_the_rank_and_the_sample(where, accumulate):
    results = assert_same_bits(2, by_sigma, where, accumulate, leave_out=[40])
    culprit = results[0].culprit
    assert (culprit.rank, culprit.verdict, indices(culprit)) == (1, "data", [(41 * accumulate - 1) * ROWS + 2])
    assert f"{where} spike on rank 1" in results.log and results[0].metrics.spikes == 1


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_such_spikes_are_counted_while_the_option_is_off(where):
    assert [result.metrics.spikes for result in assert_same_bits(2, outlier, where)] == [1, 1]


def shifted(wrapper):
    def edit(x, y):
        y[40 * ROWS :] += 20
        return x, y

    return Job(wrapper, edit_data=edit, steps=50, options={"spike_sigma": 6, "spikes": "skip"})


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_shift_in_all_the_data_blames_no_sample_and_is_soon_accepted(wrapper):
    incidents = watch(2, shifted, wrapper)[0].incidents
    assert 1 <= len(incidents) <= 5 and incidents[0].step == 40
    assert {(c.verdict, len(c.samples)) for incident in incidents for c in incident.culprits} == {("unknown", 0)}
    assert all("every rank's step has spiked" in culprit.reason for culprit in incidents[0].culprits)


def over_the_limit(wrapper, by):
    def loss(model, batch):
        return regress(model, batch) / 1000 + batch[1][:, 0].mean()

    def edit(x, y):
        y[:, 0] = 1
        y[40 * ROWS : 41 * ROWS, 0] += by[rank()]
        return x, y

    return Job(wrapper, loss=loss, edit_data=edit, steps=42, options={"spike_sigma": 30, "spikes": "skip"})


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_spike_near_its_limit_blames_no_sample_and_says_why(wrapper):
    culprit = assert_same_bits(2, over_the_limit, wrapper, (0, 0.5), leave_out=[40])[0].culprit
    assert (culprit.rank, culprit.samples) == (1, []) and culprit.reason.startswith("the spike is too near its limit")


def test_a_loss_that_is_over_its_limit_with_another_ranks_samples_too_is_not_put_down_to_numerics():
    culprit = watch(2, over_the_limit, "ddp", (0.5, 12))[0].culprit
    assert (culprit.rank, culprit.verdict) == (1, "unknown") and "with other samples too" in culprit.reason
