"""Each script has a process of its own. These tests start real ones, on Keras code."""

import gc
import io
import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr, suppress
from pathlib import Path

import forked_workers
import pytest
from support import process

import convcalc
from convcalc.core.spec.build import build
from convcalc.diagnostics import SpecError, UsageError
from convcalc.importers.scripts import places

HEAD = "import os, time, keras\n"
MODEL = "model = keras.Sequential([keras.Input((4,)), keras.layers.Dense({})])\n"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture(autouse=True)
def started(monkeypatch, tmp_path, cheap_workers):
    """The processes that this test has started."""
    monkeypatch.chdir(tmp_path)
    processes = []

    def start(*args):
        processes.append(forked_workers.start_new_python(*args))
        return processes[-1]

    monkeypatch.setattr("convcalc.importers.scripts.process.start_worker", start)
    return processes


def test_a_script_leaves_its_caller_alone_and_its_process_ends_with_the_network(started):
    Path("a.py").write_text(
        HEAD + "os.environ['UNITS'] = '3'\n" + MODEL.format("int(os.getenv('UNITS'))")
    )
    network = convcalc.load("a.py", set={"dense.units": 7})
    assert (convcalc.analyze(network).totals.params, os.getenv("UNITS")) == (5 * 7, None)
    del network
    gc.collect()
    assert [each.poll() is None for each in started] == [False]


def test_a_script_that_failed_leaves_no_worker_for_the_garbage_collector(started):
    Path("a.py").write_text(HEAD + MODEL.format("1 / 0"))
    gc.disable()
    try:
        with suppress(SpecError):
            convcalc.load("a.py")
        assert [each.poll() is None for each in started] == [False]
    finally:
        gc.enable()


def test_a_worker_that_made_room_for_others_starts_again(started, monkeypatch):
    monkeypatch.setattr("convcalc.importers.scripts.process._MOST_WORKERS", 2)
    Path("a.py").write_text(HEAD + MODEL.format(2))
    first, *_others = [convcalc.load("a.py") for _ in range(3)]
    assert [each.poll() is None for each in started] == [False, True, True]
    document = first.document.model.read_with_input([9])
    assert (convcalc.analyze(build(document)).totals.params, len(started)) == (10 * 2, 4)


@pytest.mark.parametrize("edited", ["a.py", "sizes.py", "units.txt"])
def test_a_worker_does_not_start_again_on_files_that_have_changed(started, edited):
    Path("units.txt").write_text("2")
    Path("sizes.py").write_text("units = int(open('units.txt').read()) * 2")
    Path("a.py").write_text(HEAD + "import sizes\n" + MODEL.format("sizes.units * 2"))
    network = convcalc.load("a.py")
    started[0].kill()
    started[0].wait()
    Path(edited).write_text(Path(edited).read_text().replace("2", "3"))
    with pytest.raises(UsageError, match=f"{edited} has changed since"):
        network.document.model.read_with_input([9])


def test_prints_go_to_the_callers_stderr_as_a_notebook_replaces_it():
    units = "def units():\n    print('é' * 5000)\n    return 2\n"
    Path("a.py").write_text(HEAD + units + MODEL.format("units()"), "utf-8")
    with redirect_stderr(io.StringIO()) as cell:
        convcalc.load("a.py")
    assert cell.getvalue() == "é" * 5000 + "\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a forked worker")
def test_a_librarys_model_is_tried_again_once_the_library_is_installed(monkeypatch):
    asked = []
    monkeypatch.setattr(forked_workers, "_can_fork", lambda: True)
    monkeypatch.setattr("convcalc.importers.scripts.process.start_worker", forked_workers.start)

    def needs_timm(source, args):
        asked.append(source)
        raise UsageError(f"try {len(asked)}")

    monkeypatch.setattr("convcalc.importers.scripts.session.Script", needs_timm)
    for attempt in ("try 1", "try 2"):
        with pytest.raises(UsageError, match=attempt):
            convcalc.load("timm:resnet18")


@pytest.mark.parametrize("order", ["a.py b.py", "b.py a.py"])
def test_one_script_cannot_reach_the_next(order):
    uses = MODEL.format("int(os.getenv('UNITS', 2))")
    Path("a.py").write_text(HEAD + "os.environ['UNITS'] = '3'\n" + uses)
    Path("b.py").write_text(HEAD + uses)
    rows = process("compare", *order.split(), "--format", "csv").out.splitlines()[1:]
    totals = {"a.py": f",{5 * 3},", "b.py": f",{5 * 2},"}
    assert [totals[name] in row for name, row in zip(order.split(), rows, strict=True)] == [
        True
    ] * 2


def test_an_argument_that_cannot_be_sent_is_named():
    Path("a.py").write_text(HEAD + MODEL.format(2))
    with pytest.raises(UsageError, match="build the model yourself"):
        convcalc.load("a.py", args={"activation": lambda x: x})


def test_a_script_that_ends_its_process_is_an_error():
    Path("a.py").write_text(HEAD + MODEL.format("os._exit(0)"))
    with pytest.raises(SpecError, match="ended the process"):
        convcalc.load("a.py")


NEVER_ENDS = HEAD + "def units():\n    print(os.getpid(), flush=True)\n    while True: {}\n"


@pytest.mark.parametrize("body", ["pass", pytest.param("time.sleep(99)", marks=posix_only)])
def test_a_script_that_never_ends_is_stopped_at_its_line(monkeypatch, body):
    monkeypatch.setenv("CONVCALC_TIME_LIMIT", "1")
    Path("a.py").write_text(NEVER_ENDS.format(body) + MODEL.format("units()"))
    [error] = process("a.py:model", "--json").errors
    assert (error["code"], error["line"]) == ("limit", 4)
    with pytest.raises(SpecError, match="did not finish within 1 s"):
        convcalc.load("a.py:model")


@posix_only
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_no_worker_outlives_its_caller(ending):
    Path("a.py").write_text(NEVER_ENDS.format("pass") + MODEL.format("units()"))
    code = "import convcalc, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", code + "convcalc.load('a.py:model')"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as caller:
        assert int(caller.stderr.readline()) != caller.pid
        caller.send_signal(getattr(signal, ending))
        # The worker holds the pipe too, so it closes only once both have ended.
        caller.communicate(timeout=30)


@posix_only
def test_the_standard_library_is_known_through_a_link(tmp_path):
    (tmp_path / "opt").symlink_to(Path(os.__file__).parent)
    assert places.is_library(str(tmp_path / "opt" / "argparse.py"))


def test_a_process_that_reads_many_models_does_not_pile_up_patches():
    code = """
import argparse, weakref
from convcalc.importers.scripts.run.patches import RequiredOptions, prepare_process
for _ in range(1200):
    prepare_process("timm", RequiredOptions())
weakref.finalize(argparse.ArgumentParser().parse_args(), int)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
