"""A save is atomic and flushed, and neither it nor a load copies the state."""

import errno
import os
import signal
import stat
import sys

import pytest

import optimcore as oc
from optimcore import lr_scheduler
from tests.checkpoints.helpers import everything, model, train
from tests.processes import CHECKOUT, output_of

PRELUDE = """
import os, resource, signal, sys, numpy as np, optimcore as oc
path = sys.argv[1]
"""


def child_says(script, path):
    return output_of(sys.executable, "-c", PRELUDE + script, path, cwd=CHECKOUT).split()


@pytest.fixture
def optimizer():
    return oc.Adam(model())


@pytest.fixture
def previous(path, optimizer):
    oc.save(path, optimizer, "previous")
    return path.read_bytes()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_in_the_middle_of_the_file(number, previous, path, optimizer):
    # The kernel tells when the file has reached a megabyte, so nothing rests on timing.
    script = f"""
optimizer = oc.Adam(np.ones(2**18))
if not os.fork():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), {int(number)}))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    oc.save(path, optimizer)
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert child_says(script, path) == [str(-number)]
    assert path.read_bytes() == previous
    left = [file.stat().st_size for file in path.parent.glob(".*.partial")]
    assert left == ([2**20] if number == signal.SIGKILL else [])
    oc.save(path, optimizer, "next")
    assert oc.load(path, optimizer) == "next"


def test_ctrl_c_waits_for_a_load_to_finish(path):
    class Interrupting(lr_scheduler.ConstantLR):
        def load_state_dict(self, state_dict):
            signal.raise_signal(signal.SIGINT)
            super().load_state_dict(state_dict)

    first, second = model(0), model(1)
    source, target = (Interrupting(oc.Adam(params, fused=False)) for params in (first, second))
    oc.save(path, train(source.optimizer, first, range(2)))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            oc.load(path, target.optimizer)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert everything(target.optimizer, second) == everything(source.optimizer, first)


def test_a_full_disk(previous, path):
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
try:
    oc.save(path, oc.Adam(np.ones(2**18)))
except OSError as error:
    print(error.errno)
"""
    assert child_says(script, path) == [str(errno.EFBIG)]
    assert path.read_bytes() == previous
    assert list(path.parent.iterdir()) == [path]


def test_the_file_is_flushed_before_it_is_renamed_and_the_directory_after(
    path, optimizer, monkeypatch
):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append((os.fstat(file), path.exists())))
    oc.save(path, optimizer)
    assert [(status.st_ino, renamed) for status, renamed in flushed] == [
        (path.stat().st_ino, False),
        (path.parent.stat().st_ino, True),
    ]
    assert flushed[0][0].st_size == path.stat().st_size


def test_a_failed_flush_keeps_the_previous_file(previous, path, optimizer, monkeypatch):
    def fail(file):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        oc.save(path, optimizer)
    assert path.read_bytes() == previous


def test_a_file_system_that_cannot_flush_a_directory(path, optimizer, monkeypatch):
    def flush(file):
        if stat.S_ISDIR(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", flush)
    oc.save(path, optimizer, 1)
    assert oc.load(path, optimizer) == 1


def test_permissions_follow_the_umask_and_then_the_old_file(path, optimizer):
    before = os.umask(0o027)
    try:
        oc.save(path, optimizer)
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o604)
    oc.save(path, optimizer)
    assert stat.S_IMODE(path.stat().st_mode) == 0o604


def test_a_link_stays_a_link(path, optimizer):
    target = path.with_name("é" * 127)
    path.symlink_to(target)
    oc.save(path, optimizer, 1)
    assert path.is_symlink()
    assert oc.load(target, optimizer) == 1


def test_extra_memory_is_about_one_tensor(path):
    """Resident memory, because the library allocates outside Python. There are 12 tensors."""
    script = """
def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))

oc.save(path, small := oc.Adam(np.ones(2)))
oc.load(path, small)
params = [np.ones((1024, 2048), np.float32).T for _ in range(4)]
optimizer = oc.Adam(params)
optimizer.step([param.copy() for param in params])  # State is resident only once it is written.
for action in (oc.save, oc.load):
    if not os.fork():  # A new process starts its peak from what it holds.
        before = peak()
        action(path, optimizer)
        print((peak() - before) / params[0].nbytes, flush=True)
        os._exit(0)
    os.wait()
"""
    saving, loading = map(float, child_says(script, path))
    assert 0.5 < saving < 1.9
    assert 0.5 < loading < 1.9
