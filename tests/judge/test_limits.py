import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kernelwright.base.errors import BadInput
from kernelwright.judge.job import Limits
from kernelwright.judge.shapes import Shape
from kernelwright.judge.source import LARGEST_FILE
from tests.judge.pool_jobs import HEARING_CTRL_C, is_gone

CASES = Path(__file__).parent / "cases"
PROBLEM = CASES / "problems" / "gain_leaky.py"
COMMAND = [sys.executable, "-m", "kernelwright", "check", "--device", "cpu", "--json"]
# It leaves its session and its parent, as a daemon does.
HANGS_WITH_A_DAEMON = """
import os, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        open({0!r} + '.new', 'w').write(str(os.getpid()))
        os.rename({0!r} + '.new', {0!r})
        time.sleep(600)
    os._exit(0)
time.sleep(600)
"""


def test_a_flood_of_output_ends_the_candidate(judge_code):
    verdict = judge_code("return x", "while True: print('spam' * 999)")
    assert verdict.fault == "limit" and "printed more than 16 MiB" in verdict.reason
    assert "spam" in verdict.log and len(verdict.log) <= 2**13


def test_memory_is_limited(judge_code):
    hoards = "kept = torch.ones(2**27)\ntime.sleep(60)"
    verdict = judge_code("return x", hoards, limits=Limits(memory_bytes=2**29))
    assert verdict.fault == "limit" and "0.5 GiB of host memory" in verdict.reason


def test_a_huge_output_is_refused_without_being_read(judge_code):
    verdict = judge_code("return x", "return torch.empty(2**24)")
    assert verdict.fault == "shape" and "16777216" in verdict.reason
    assert judge_code("return x", "return 'text' * 2**23").fault == "limit"
    with pytest.raises(BadInput, match="outputs of one call"):
        judge_code("return x", limits=Limits(output_bytes=999))


def test_a_timeout_leaves_no_process(judge_code, tmp_path):
    pid_file = tmp_path / "pid"
    hangs = HANGS_WITH_A_DAEMON.format(str(pid_file))
    verdict = judge_code("return x", before=hangs, limits=Limits(seconds=2))
    assert (verdict.stage, verdict.fault) == ("compile", "timeout")
    assert not psutil.pid_exists(int(pid_file.read_text()))


def test_ctrl_c_leaves_no_process(tmp_path):
    pid_file, candidate = tmp_path / "pid", tmp_path / "hangs.py"
    candidate.write_text(HANGS_WITH_A_DAEMON.format(str(pid_file)))
    with subprocess.Popen([*HEARING_CTRL_C, *COMMAND, PROBLEM, candidate]) as command:
        while not pid_file.exists():
            assert command.poll() is None
            time.sleep(0.05)
        started = psutil.Process(command.pid).children(recursive=True)
        os.kill(command.pid, signal.SIGINT)
    assert command.returncode == 130
    assert int(pid_file.read_text()) in [process.pid for process in started]
    assert all(map(is_gone, started))


def run(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


def test_the_command_reads_files_as_people_save_them(tmp_path):
    saved = tmp_path / "my kernel.py"
    source = (CASES / "candidates" / "scalar_arguments.py").read_text()
    saved.write_text(f"{source}\n\nprint('chatter')\n", encoding="utf-8-sig", newline="\r\n")
    status, verdict = run(PROBLEM, saved, "--shape", "9x9")
    assert (status, verdict["verdict"]) == (0, "accepted") and verdict["speedup"] > 0


def test_what_the_files_alone_show_is_refused_at_once(tmp_path):
    large = tmp_path / "large.py"
    large.write_text("#" * (LARGEST_FILE + 1))
    status, verdict = run(PROBLEM, large)
    assert (status, verdict["fault"], verdict["speedup"]) == (1, "limit", None)
    for arguments, cause in [
        ((PROBLEM, tmp_path / "absent.py"), "cannot read"),
        ((large, PROBLEM), "larger than 4 MiB"),
        ((PROBLEM, PROBLEM, "--timeout", "nan"), "timeout must be"),
        ((PROBLEM, PROBLEM, "--shape", "wide"), "neither like"),
    ]:
        status, reply = run(*arguments)
        assert status == 2 and cause in reply["error"]


@pytest.mark.parametrize(
    "text", ["0x4", "a=b", "a=print(1)", "a=1)(b=2", "**x", "4x", "a=" + "(" * 999]
)
def test_a_shape_is_never_code(text):
    with pytest.raises(BadInput):
        Shape.parse(text)
