"""What `exec` does around its command. The ranks here are scripts that import no torch, so each test takes a moment."""

import os
import pty
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from ddp_sentinel.cli import execute as command
from tests.support.launch import BIN
from tests.support.pages import until
from tests.support.scripts import FOLDER

pytestmark = pytest.mark.launcher

EXEC = [str(BIN / "ddp-sentinel"), "exec", "--metrics-port", "off"]
ACT = f"{sys.executable} {FOLDER / 'act.py'}"
HALTS = f"{sys.executable} {FOLDER / 'halts.py'}"
RANK = {"RANK": 0, "WORLD_SIZE": 1, "TORCHELASTIC_RESTART_COUNT": 0, "DDP_SENTINEL_RUN_ID": "run"}
COUNTS_SIGNALS = """
import os, signal, sys, time
got = []
for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
    signal.signal(signal.Signals[name], lambda number, _: got.append(signal.Signals(number).name))
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(f"got {got}"))
print("ready", os.getpid(), flush=True)
time.sleep(60)
"""


@pytest.fixture
def execute(launch):
    return lambda *line, **variables: launch("exec", *line, program="ddp-sentinel", **variables)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "there is no command to run"),
        ("--policy halt --", "there is no command to run"),
        ("-- no-such-program", "cannot run no-such-program: it is not an executable file, nor on PATH"),
        ("train.py", "use python train.py"),
        ("--polcy halt -- touch started", "did you mean --policy?"),
        ("--policy hlt -- touch started", "--policy must be one of"),
        ("--nproc 2 -- touch started", "there is no flag --nproc"),
        ("--max-skips -- touch started", "--max-skips: expected one argument"),
    ],
)
def test_bad_input_gets_one_message_and_nothing_starts(execute, tmp_path, line, message):
    (said,) = execute(*line.split()).ends_with(2).log.splitlines()
    assert said.startswith("ddp-sentinel: error: ") and message in said and not (tmp_path / "started").exists()


def test_a_wrong_variable_and_a_file_that_is_no_program_are_refused_too(execute, tmp_path):
    assert "DDP_SENTINEL_SPIKES must be" in execute("true", DDP_SENTINEL_SPIKES="loud").ends_with(2).log
    (tmp_path / "text").write_text("#!/no/such/interpreter\n")
    (tmp_path / "text").chmod(0o755)
    assert "cannot run ./text: No such file" in execute("./text").ends_with(2).log


@pytest.mark.parametrize("start", ["--strict --", "--strict", "--strict on"])
def test_the_commands_words_are_its_own(start):
    words = ["sh", "--", "--policy", "", "--help", "--strict"]
    arguments, line = command.parse([*start.split(), *words])
    assert (arguments.strict, arguments.policy, line) == ("on", None, words)


def test_input_output_descriptors_and_the_exit_code_pass_through(tmp_path):
    with open(tmp_path / "passed", "w") as passed:
        script = f"import os, sys; os.write({passed.fileno()}, b'ok'); print(sys.stdin.read().upper()); sys.exit(7)"
        line = [*EXEC, "--", sys.executable, "-c", script]
        done = subprocess.run(line, input=b"text", capture_output=True, pass_fds=[passed.fileno()], timeout=60)
    assert (done.returncode, done.stdout, (tmp_path / "passed").read_text()) == (7, b"TEXT\n", "ok")


def test_a_death_by_signal_is_128_and_its_number(execute):
    assert "sh was killed by SIGKILL" in execute("sh", "-c", "kill -9 $$").ends_with(137).log


def test_neither_exec_nor_a_helper_imports_torch_and_nothing_is_left_behind(launch, tmp_path):
    check = "import sys; assert not {'torch', 'ddp_sentinel.api'} & set(sys.modules)"
    script = f"from ddp_sentinel.cli.main import main; code = main(); {check}; sys.exit(code)"
    job = launch("-c", script, "exec", sys.executable, "-c", check, program=sys.executable).ends_with(0)
    assert "nothing was watched" in job.log and [path.name for path in tmp_path.iterdir()] == ["log0"]


def test_strict_fails_a_command_that_trains_nothing(execute):
    execute("--strict", "--", "true").ends_with(78)


def read_until(descriptor, text):
    os.set_blocking(descriptor, False)
    seen = bytearray()
    until(lambda: seen.extend(os.read(descriptor, 4096)) or text.encode() in seen, 60)
    return seen.decode()


@pytest.fixture
def counter(tmp_path):
    """`exec` as a shell starts it: in the foreground of a terminal, where its command counts the signals."""
    terminal, inside = pty.openpty()
    take_terminal = "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execv(sys.argv[1], sys.argv[1:])"
    # A suite that runs in a shell's background would hand down an ignored SIGINT.
    take_terminal = "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); " + take_terminal
    script = "print('read', input().upper())" + COUNTS_SIGNALS
    line = [sys.executable, "-c", take_terminal, *EXEC, "--", sys.executable, "-c", script]
    process = subprocess.Popen(line, cwd=tmp_path, stdin=inside, stdout=inside, stderr=inside, start_new_session=True)
    try:
        os.write(terminal, b"typed\n")
        assert "read TYPED" in read_until(terminal, "ready")
        yield process, terminal
    finally:
        process.kill()
        process.wait(30)
        os.close(terminal)
        os.close(inside)


@pytest.mark.parametrize(
    ("send", "name"),
    [
        (lambda process, terminal: os.write(terminal, b"\x03"), "SIGINT"),
        (lambda process, terminal: process.send_signal(signal.SIGINT), "SIGINT"),
        (lambda process, terminal: process.send_signal(signal.SIGTERM), "SIGTERM"),
        (lambda process, terminal: process.send_signal(signal.SIGHUP), "SIGHUP"),
        (lambda process, terminal: os.killpg(process.pid, signal.SIGUSR1), "SIGUSR1"),
    ],
    ids=["Ctrl-C", "INT", "TERM", "HUP", "the whole group"],
)
def test_a_signal_reaches_the_command_once(counter, send, name):
    process, terminal = counter
    send(process, terminal)
    with pytest.raises(subprocess.TimeoutExpired):  # The command survives it, so exec does too.
        process.wait(0.5)
    process.send_signal(signal.SIGUSR2)
    assert process.wait(60) == 1 and f"got ['{name}']" in read_until(terminal, "exit 1")


def test_the_command_does_not_outlive_an_exec_that_is_killed(execute):
    job = execute(sys.executable, "-c", COUNTS_SIGNALS)
    job.await_log("ready")
    children = psutil.Process(job.process.pid).children()
    job.process.kill()

    def has_ended(child):
        return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE

    assert children and until(lambda: all(map(has_ended, children)), 30)


def test_a_signal_that_nohup_ignores_stays_ignored(launch):
    script = "import signal; assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN"
    launch(*EXEC, sys.executable, "-c", script, program="nohup").ends_with(0)


FAR = "DDP_SENTINEL_LAUNCHER=far-$$ DDP_SENTINEL_METRICS_PORT=off"


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (f"{ACT} halt:data", 65),
        (f"{ACT} halt:device; exit 3", 75),
        (f"{HALTS} data | cat", 65),
        (f"{ACT} quit", 65),
        (f"{ACT} caught:data", 0),
        (f"{HALTS} device || {ACT} ok", 0),
        (f"{HALTS} device || {ACT} exit:9", 9),
        (f"{FAR} {HALTS} data; exit 143", 65),
    ],
    ids=["1", "3", "piped", "quit", "caught", "restarted", "fails anew", "on another node"],
)
def test_a_halt_decides_the_code_whatever_the_command_makes_of_it(execute, tmp_path, script, code):
    job = execute("sh", "-c", script, **RANK).ends_with(code)
    assert ("exit 65: " in job.log or "exit 75: " in job.log) == (code in (65, 75))
    assert not (tmp_path / "sentinel-runs").exists()


def test_each_task_of_a_node_exits_with_the_halt_that_one_of_them_saw(execute, tmp_path, port):
    slurm = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "HOME": tmp_path, "DDP_SENTINEL_METRICS_PORT": port}
    script = f"RANK=$SLURM_PROCID WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=0 {ACT} halt:device"
    jobs = [execute("sh", "-c", script, SLURM_PROCID=task, DDP_SENTINEL_RUN_ID="run", **slurm) for task in range(2)]
    log = "".join(job.ends_with(75).log for job in jobs)
    assert log.count("metrics at") == log.count("summary") == 1 and "warning" not in log


def test_two_commands_of_one_batch_script_are_two_jobs(execute, tmp_path):
    slurm = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "SLURM_PROCID": 0, "HOME": tmp_path}
    first = execute("sleep", 60, **slurm)
    first.await_log("metrics at")
    assert "metrics at" in execute("true", **slurm).ends_with(0).log


def test_enable_imports_no_torch_and_works_in_an_interactive_session(tmp_path):
    session = """
        import sys, ddp_sentinel
        ddp_sentinel.enable(policy="halt", on_incident=lambda incident: print("heard", incident.action))
        print("torch is loaded:", "torch" in sys.modules)
        from ddp_sentinel import of
        import torch
        model = torch.nn.Linear(2, 2); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.full((1, 2), torch.nan)).sum().backward()
        print("the session goes on at step", of(model).last_incident.step)
    """
    line, typed = [sys.executable, "-i"], textwrap.dedent(session)
    done = subprocess.run(line, input=typed, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout.split("\n")[:3] == ["torch is loaded: False", "heard halted", "the session goes on at step 0"]
    assert "TrainingHalted" in done.stderr and "warning" not in done.stderr, done.stderr


def test_a_script_with_no_first_line_runs_as_in_a_shell(execute, tmp_path):
    (script := tmp_path / "job").write_text("exit $1\n")
    script.chmod(0o755)
    execute(script, 7).ends_with(7)


def test_the_summary_of_a_process_that_was_cut_short_says_so(execute):
    script = "import os, torch; m = torch.nn.Linear(1, 1); o = torch.optim.SGD(m.parameters())"
    script += "; m(torch.ones(1)).backward(); o.step(); os._exit(0)"
    assert "summary: at least" in execute(sys.executable, "-c", script).ends_with(0).log
