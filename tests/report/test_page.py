"""The HTML report, in a real browser."""

import math

import pytest

from ddp_sentinel.cli.main import main
from ddp_sentinel.incident import Culprit, Origin, Sample
from ddp_sentinel.report import timeline
from ddp_sentinel.report.page import layer_norms
from tests.support import servers
from tests.support.browser import Browser
from tests.support.incidents import culprit, history, incident, store

pytestmark = pytest.mark.servers

RED_CELLS = """(async () => {
  const image = new Image();
  image.src = document.querySelector("image").getAttribute("href");
  await image.decode();
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  const { data } = context.getImageData(0, 0, image.width, image.height);
  const red = [...Array(data.length / 4).keys()].filter((i) => data[4 * i] === 220 && data[4 * i + 1] === 38);
  return red.map((i) => [Math.floor(i / image.width), i % image.width]);
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    running = Browser(servers.require("chromium"), tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


def report(folder, *incidents):
    store(folder / "runs", *incidents)
    assert main(["report", str(folder / "runs"), "-o", str(folder / "report.html")]) == 0
    return folder / "report.html"


def test_the_page_shows_a_run_and_fetches_nothing(browser, tmp_path):
    norms = {"body.weight": 3.0, "body.bias": 4.0, "head.weight": math.nan}
    first = incident(9, history=history(9, 4), parameter_norms=norms)
    page = report(tmp_path, first, incident(29, kind="overflow", history=history(29, 4, length=10, bad_rank=0)))
    browser.open(page)
    text = browser.evaluate("document.body.innerText")
    for expected in ("Loss scale", "losses.sum(1) / tokens.sum(1)", "div got 0 / 0", "per_sample.mean()", "1337"):
        assert expected in text
    assert browser.evaluate("document.querySelector('.layers tbody').innerText.split(/\\s+/)") == [
        "body",
        "5",
        "head",
        "nan",
    ]
    assert browser.evaluate(RED_CELLS) == [[0, 19], [2, 9]]
    assert browser.evaluate("document.querySelectorAll('.loss .marker, .loss .gap').length") == 3

    browser.point_at(".norms .area", across=9.5 / 20, down=2.5 / 4)
    assert browser.evaluate("readout.innerText") == "step 9, rank 2: nan"
    browser.point_at(".loss .area", across=0.01)
    assert browser.evaluate("readout.innerText") == "step 0: loss 5"
    assert not browser.evaluate("document.getElementById('incident-1').open")
    browser.point_at(".loss a[href='#incident-1'] .marker", click=True)
    assert browser.evaluate("document.getElementById('incident-1').open")
    assert not browser.complaints()
    assert [url for url in browser.requests() if not url.startswith("data:")] == [page.as_uri()]


def test_users_text_stays_text(browser, tmp_path):
    text = "</script></title></style>\"'><blink id=x>&amp;\udc80"
    sample = Sample(source=text, key=text, fields=[text], tags={text: text})
    origin = Origin(text, text, text, 1, text, text, text, text)
    named = dict.fromkeys(("host", "device", "stage", "verdict", "reason", "advice", "capsule"), text)
    listed = {"parameters": [text], "buffers": [text], "samples": [sample], "batch": [sample], "candidates": [[sample]]}
    guilty = culprit(origin=origin, chain=[origin], **named, **listed)
    fields = dict.fromkeys(("kind", "action", "summary", "model", "halt_reason"), text)
    run_up = {"steps": [1, text], "loss": [1.0, text], "norms": {text: [text], "2": [text, 1.0]}}
    strange = incident(1, culprits=[guilty], parameter_norms={text: 1.0}, history=run_up, run="<blink>", **fields)
    browser.open(report(tmp_path, strange, incident(2, run="<blink>")))
    assert browser.evaluate("document.querySelectorAll('blink, #x').length") == 0
    assert browser.evaluate("document.querySelector('.chain pre').textContent") == text.replace("\udc80", "\\udc80")
    assert not browser.complaints()


def test_one_bad_rank_of_1024_stays_visible_on_a_small_page(browser, tmp_path):
    page = report(tmp_path, incident(127, world_size=1024, history=history(127, 1024, bad_rank=700)))
    browser.open(page)
    assert page.stat().st_size < 200_000 and browser.evaluate("document.querySelectorAll('*').length") < 500
    assert browser.evaluate(RED_CELLS) == [[700 // 16, 127]]
    browser.point_at(".norms .area", across=127.5 / 128, down=700 / 1024)
    assert browser.evaluate("readout.innerText") == "step 127, ranks 688-703: nan on rank 700"


def test_the_whole_run_is_drawn_with_its_rate_and_its_layers(browser, tmp_path):
    sizes = {"weights": [0.1, 9], "update": [0, 2], "gradient": [1, 1e30]}
    run_up = {"steps": [0, 500, 501], "loss": [3, 1, 80], "norm": [1, 1, 9], "rate": [0.1, 0.35, 0.4], "last_good": 500}
    run_up |= {"events": [[500, "<i>load"]], "layer_steps": [0, 501], "layers": {"<b>mlp": sizes, "head": sizes}}
    browser.open(report(tmp_path, incident(502, history={"run_up": run_up})))
    text = browser.evaluate("document.body.innerText")
    for expected in ("Learning rate", "Update by layer", "cut off at", "<b>mlp", "step 500: <i>load, last good step"):
        assert expected in text
    browser.point_at(".rate .area", across=0.3)
    assert browser.evaluate("readout.innerText") == "step 500: rate 0.35" and not browser.complaints()


def texts(browser, selector):
    return browser.evaluate(f"[...document.querySelectorAll({selector!r})].map((each) => each.innerText)")


def test_a_rollback_is_opened_and_drawn_back_to_its_copy(browser, tmp_path):
    diverged = [culprit(verdict="divergence", samples=[])]
    first = incident(45, action="observed", kind="spike", culprits=diverged)
    rollback = incident(50, action="rolled_back", restored_step=40, culprits=diverged, history=history(50, 4))
    # The run-up of a later incident no longer holds the steps that were undone.
    steps = [*range(40), *range(51, 60)]
    later = incident(60, history={"run_up": {"steps": steps, "loss": [1.0] * len(steps)}})
    browser.open(report(tmp_path, first, rollback, later))
    assert texts(browser, ".tiles li")[:3] == ["3\nincidents", "2\nsteps skipped", "1\nrollback"]
    (opened,) = texts(browser, ".incident[open]")
    assert opened.startswith("rolled back step 50 rolled back to step 40") and "before the update of step 40" in opened
    assert "step 40: restored at step 50" in texts(browser, ".loss figcaption")[1]
    for panel in (".plots", ".plots ~ .plots"):
        for across, step in ((0.01, 40), (0.99, 50)):
            browser.point_at(f"{panel} .loss rect.undone", across)
            assert browser.evaluate("readout.innerText").startswith(f"step {step}:")
    assert not browser.complaints()


@pytest.mark.parametrize("restored", [-(10**30), 9, 10**30])
def test_an_odd_restored_step_draws_no_broken_band(restored, tmp_path):
    run_up = history(9, 4) | {"run_up": {"steps": [0, 1], "loss": [1, 2]}}
    text = report(tmp_path, incident(9, action="rolled_back", restored_step=restored, history=run_up)).read_text()
    assert 'width="-' not in text and ('<rect class="undone"' in text) == (restored < 9)


def test_a_step_that_drops_twice_counts_once(browser, tmp_path):
    def drop(step, name):
        dropped = {"micro_batches": 1, "of": 8}
        return incident(step, id=name, action="dropped", dropped=dropped, parameter_norms={"head.weight": math.nan})

    browser.open(report(tmp_path, drop(3, "a"), drop(3, "b"), drop(5, "c"), incident(5, skip_reason="a hook")))
    assert texts(browser, ".tiles li")[:3] == ["4\nincidents", "1\nstep skipped", "1\nstep with a drop"]
    (opened,) = texts(browser, ".incident[open]")
    assert "1 of 8 micro-batches" in opened and "BEFORE THE DROP" in opened


def test_a_drift_has_a_cause_and_no_verdict(browser, tmp_path):
    odd = Culprit(1, parameters=["head.weight"], reason="learning rates differ: 0.2 here, 0.1 on rank 0")
    browser.open(report(tmp_path, incident(100, kind="drift", action="observed", culprits=[odd])))
    assert texts(browser, ".listing td")[-1] == f"head.weight; {odd.reason}"
    text = browser.evaluate("document.body.innerText")
    assert "Odd weights" in text and "Verdict" not in text and "unknown" not in text


@pytest.mark.parametrize("junk", [None, "x", [], [[1]], [10**400, "nan"], {"a": 1}, {"a": {"weights": [None, -1]}}])
def test_a_damaged_run_up_is_left_out(tmp_path, junk):
    sound = {"steps": [0, 1], "loss": [1, 2], "rate": [1, 2], "layer_steps": [0, 1], "layers": {}, "events": []}
    for key in (*sound, "last_good"):
        assert (
            "<h2>Incidents" in report(tmp_path / key, incident(2, history={"run_up": sound | {key: junk}})).read_text()
        )


def test_many_incidents_give_a_bounded_page_that_keeps_the_halt(tmp_path):
    incidents = [
        incident(20 * n, history=history(20 * n, 4, 8), action="halted" if n == 200 else "skipped") for n in range(300)
    ]
    for each in incidents:
        each.culprits[0].samples[0].index = each.step
    text = report(tmp_path, *incidents).read_text()
    assert text.count('class="incident"') == 51 and 'id="incident-200" open' in text and len(text) < 700_000


@pytest.mark.parametrize(
    "run_up",
    [
        {},
        {"steps": [], "loss": [], "norms": {}},
        {"steps": [3], "loss": [None], "scale": [0.0], "norms": {"2": [0.0]}},
        {
            "steps": [2, 3],
            "loss": [-1.7e308, 1.7e308],
            "scale": [2.0**-140, math.inf],
            "norms": {"0": [5e-324, 1.7e308]},
        },
        {"steps": [1, 2, 3], "loss": "text", "scale": [1], "norms": {"0": None}},
    ],
)
def test_odd_histories_draw_no_broken_coordinate(run_up, tmp_path):
    text = report(tmp_path, incident(3, history=run_up)).read_text()
    assert "div got 0 / 0" in text
    assert not any(broken in text for broken in ('="nan', '="inf', " nanh", " infh", "NaN,", "Infinity"))


def test_pooling_keeps_the_worst_of_a_long_run():
    steps = list(range(4000))
    norms, scale = [1.0] * 4000, [8.0] * 4000
    norms[11], norms[25], norms[26], scale[3] = 9.0, math.nan, 7.0, 2.0
    merged = timeline.merge([incident(3999, history={"steps": steps, "scale": scale, "norms": {"0": norms}})])
    assert merged.columns[:2] == [(0, 9), (10, 19)] and merged.scale[:2] == [2.0, 8.0]
    assert list(map(str, merged.norms[0][:4])) == ["1.0", "9.0", "nan", "1.0"]


def test_a_deep_model_is_summed_by_block():
    norms = {f"blocks.{block}.{part}.weight": 1.0 for block in range(30) for part in "qkvo"}
    assert layer_norms(norms) == {f"blocks.{block}": 2.0 for block in range(30)}
