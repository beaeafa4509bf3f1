"""Threads that cannot start, and threads that must not outlive the library."""

import resource
import subprocess
import sys

import pytest
from support import BUILD, DATA, TINY_MODEL, ggkit

FAULTS = BUILD / "tests" / "faults.so"
pytestmark = pytest.mark.skipif(not FAULTS.exists(), reason="this build cannot have faults preloaded or memory limited")

TEXT = ["-f", DATA / "measure" / "text.txt", "-c", 32, "--chunks", 2]
COMMANDS = {
    "run": ["run", TINY_MODEL, "The king", "-n", 8, "--seed", 1],
    "scalar": ["run", TINY_MODEL, "The king", "-n", 8, "--seed", 1, "--device", "scalar"],
    "quantize": ["quantize", TINY_MODEL, "out", "Q5_0", "--allow-requantize", "--force"],
    "imatrix": ["imatrix", TINY_MODEL, *TEXT, "-o", "out", "--force"],
}


def outcome(command, threads, folder, **options):
    (folder / "out").unlink(missing_ok=True)
    result = ggkit(*COMMANDS[command], "-t", threads, cwd=folder, **options)
    return (folder / "out").read_bytes() if "out" in COMMANDS[command] else result.stdout


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("failing", [1, 3])
def test_the_threads_that_start_do_all_the_work(command, failing, tmp_path):
    env = {"LD_PRELOAD": str(FAULTS), "FAULT": f"thread:{failing}", "FAULT_MARK": str(tmp_path / "mark")}
    assert outcome(command, 8, tmp_path, env=env) == outcome(command, 1, tmp_path)
    assert (tmp_path / "mark").exists() or command == "run"  # That takes no more threads than there are processors.


@pytest.mark.parametrize("command", ["run", "quantize"])
@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA], ids=["-v", "-d"])
def test_threads_leave_memory_for_the_work(command, limit, tmp_path):
    limited = outcome(command, 1024, tmp_path, preexec_fn=lambda: resource.setrlimit(limit, (300 << 20, 300 << 20)))
    assert limited == outcome(command, 1, tmp_path)


UNLOAD = """
import _ctypes, ctypes, os, sys, time
library = ctypes.CDLL(sys.argv[1])
model, context, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t
assert library.gk_model_load(sys.argv[2].encode(), (ctypes.c_char_p * 16)(b"scalar"), ctypes.byref(model), None) == 0
assert library.gk_context_create(model, (ctypes.c_int * 20)(0, 0, 4), ctypes.byref(context), None) == 0
assert library.gk_context_eval(context, (ctypes.c_int * 2)(1, 5), size(2), None, None) == 0
print(len(os.listdir("/proc/self/task")))
library.gk_context_free(context)
library.gk_model_free(model)
_ctypes.dlclose(library._handle)
time.sleep(0.2)
print(len(os.listdir("/proc/self/task")), "libggkit" in open("/proc/self/maps").read(), flush=True)
os.fork()
"""


def test_unloading_the_library_ends_its_threads():
    command = [sys.executable, "-c", UNLOAD, BUILD / "libggkit.so", TINY_MODEL]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["4", "1", "False"]
