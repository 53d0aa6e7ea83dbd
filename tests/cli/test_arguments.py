"""The command line and the exit code, with no job."""

import os

import pytest
from torch.distributed import run as torchrun

from ddp_sentinel import config, console
from ddp_sentinel.cli import run, run_agent, run_arguments, supervise
from ddp_sentinel.cli.run import Failure


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "_said", set())
    (tmp_path / "train.py").touch()
    (tmp_path / "package" / "inner").mkdir(parents=True)
    (tmp_path / "package" / "__init__.py").write_text("raise SystemExit('the launcher ran me')")
    (tmp_path / "package" / "main.py").touch()
    (tmp_path / "package" / "inner" / "main.py").touch()


def options_of(line, **environ):
    variables = run_arguments.worker_variables(run_arguments.parse(line.split()), environ)
    return config.resolve({}, environ | variables)


@pytest.mark.parametrize(
    "line",
    [
        "train.py",
        "--nproc_per_node=2 --stand -r3 --tee 0:1 train.py a --lr 3 -m",
        "--role train.py --max-restarts 2 -m package.main --policy halt --help",
        "--no-python -- env a",
        "train.py -- a -- b",
    ],
)
def test_a_torchrun_line_means_the_same(line):
    theirs, ours = vars(torchrun.parse_args(line.split())), vars(run_arguments.parse(line.split()))
    assert {name: ours[name] for name in theirs} == theirs
    assert ours["policy"] is None


def test_the_scripts_flags_are_its_own_even_where_torchrun_finds_them_ambiguous():
    arguments = run_arguments.parse(["--nproc", "2", "train.py", "--log", "x", "--max", "--nproc", "9", ""])
    assert (arguments.nproc_per_node, arguments.training_script) == ("2", "train.py")
    assert arguments.training_script_args == ["--log", "x", "--max", "--nproc", "9", ""]


def test_pet_variables_apply_unless_a_flag_beats_them(monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "3")
    assert run_arguments.parse(["train.py"]).nproc_per_node == "3"
    assert run_arguments.parse(["--nproc=5", "train.py"]).nproc_per_node == "5"


def test_flag_beats_variable_beats_default(tmp_path):
    options = options_of("--policy halt --max_skips=2 train.py", DDP_SENTINEL_POLICY="?", DDP_SENTINEL_SPIKES="off")
    assert (options.policy, options.max_skips, options.spikes, options.diagnose) == ("halt", 2, "off", "auto")
    assert options.out_dir == str(tmp_path / "sentinel-runs")


@pytest.mark.parametrize(
    ("flags", "variable", "port"),
    [("", "", 29600), ("", "7", 7), ("", "off", None), ("--metrics-port off", "7", None), ("", "tcp://a:80", 29600)],
)
def test_the_port(flags, variable, port):
    assert options_of(f"{flags} train.py", DDP_SENTINEL_METRICS_PORT=variable).metrics_port == port


@pytest.mark.parametrize(("flags", "value"), [("--check-eval", True), ("--check-eval off", False), ("", False)])
def test_a_switch_needs_no_value(flags, value):
    assert options_of(f"{flags} train.py").check_eval is value


def test_only_a_misspelt_variable_gets_a_warning(capsys):
    others = {f"DDP_SENTINEL_{name}": "1" for name in ("RUN_ID", "DEBUG", "SERVICE_HOST", "METRICS_PORT_80_TCP")}
    options_of("train.py", DDP_SENTINEL_POLCY="halt", **others)
    assert capsys.readouterr().err.splitlines() == [
        "ddp-sentinel: warning: DDP_SENTINEL_POLCY is no option: did you mean DDP_SENTINEL_POLICY?"
    ]


def test_help_lists_every_option_before_torchruns_flags(capsys):
    with pytest.raises(SystemExit) as stop:
        run.main(["--help"])
    ours, _, theirs = capsys.readouterr().out.partition("--nnodes")
    assert stop.value.code == 0 and "--rdzv-backend" in theirs
    assert all(run_arguments.flag(name) in ours for name in config.FIELDS)


@pytest.mark.parametrize(
    ("line", "variable", "message"),
    [
        ("", "", "no script to run"),
        ("--nproc 2", "", "no script to run"),
        ("--policy", "", "no script to run"),
        ("--max-restarts", "", "--max-restarts needs a value"),
        ("--policy sometimes train.py", "", "--policy must be one of skip, drop, halt, observe, not 'sometimes'"),
        ("--polcy halt train.py", "", "did you mean --policy?"),
        ("--metrics-port 70000 train.py", "", "--metrics-port must be a whole number from 0 to 65535"),
        ("train.py", "DDP_SENTINEL_MAX_SKIPS=-1", "DDP_SENTINEL_MAX_SKIPS must be"),
        ("train.py", "PET_STANDALONE=yes", "must be 0 or 1"),
        ("train.py", "PET_NODE_RANK=first", "invalid int value: 'first'"),
        ("--nproc 0 train.py", "", "at least 1"),
        ("missing\x1b.py", "", "there is no script missing\\x1b.py"),
        ("package", "", "no __main__.py"),
        ("-m train.py", "", "leave out -m"),
        ("-m package.missing", "", "there is no module package.missing"),
        ("-m .main", "", "there is no module .main"),
        ("--no-python ./train.py", "", "not an executable file"),
    ],
)
def test_bad_input_gets_one_line(line, variable, message, capsys, monkeypatch):
    if variable:
        monkeypatch.setenv(*variable.split("="))
    assert run.main(line.split()) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert said.startswith("ddp-sentinel: error: ") and message in said


@pytest.mark.parametrize(
    "line", ["-m package.main", "-m package.inner.main", "-m json.tool", "--no-python env", "rank${local_rank}.py"]
)
def test_what_can_run_is_not_refused(line):
    run_arguments.check_target(run_arguments.parse(line.split()))


@pytest.mark.parametrize(
    ("codes", "expected"),
    [([-15, 3], 3), ([1, 7, -15], 7), ([-6, 1], 1), ([1, -9], 137), ([143, 1], 1), ([-15], 143), ([-64], 192)],
)
def test_the_exit_code_is_that_of_the_worker_that_failed_first_hand(codes, expected):
    assert run.after_failures(Failure(rank, code, 100) for rank, code in enumerate(codes)).code == expected


def test_a_worker_that_torchrun_had_to_kill_later_is_not_the_cause():
    assert run.after_failures([Failure(0, -9, 130), Failure(1, 1, 100)]).code == 1


def test_a_termination_log_that_cannot_be_written_is_a_warning(capsys):
    supervise.write_termination_log(os.path.join("train.py", "log"), "halted")
    assert "cannot write the termination log" in capsys.readouterr().err


def test_torchs_agent_has_the_private_names_that_we_steer():
    assert run_agent.can_steer_agent()
