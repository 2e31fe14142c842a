import errno
import os
import stat
import struct
import subprocess
import sys

import numpy as np
import pytest

from syncbn_adapters._native import extension
from syncbn_adapters._sync.transports import segment
from syncbn_adapters._sync.transports.segment import create_segment, unlink_segment
from syncbn_adapters._sync.transports.shared_memory import SharedMemory
from syncbn_core import SyncError
from syncbn_core.collective import UnequalSizes, Wait


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(segment, "DIRECTORY", str(tmp_path))
    return tmp_path


def wait(timeout=60):
    return Wait("the test", 0, range(2), timeout)


def descriptors_into(directory):
    paths = (os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in os.listdir("/proc/self/fd"))
    return [path for path in paths if path.startswith(str(directory))]


def attach_elsewhere(directory, name, index):
    code = (
        "import sys; from syncbn_adapters._sync.transports.shared_memory import SharedMemory;"
        "from syncbn_adapters._sync.transports import segment; segment.DIRECTORY = sys.argv[1];"
        "SharedMemory(sys.argv[2], int(sys.argv[3]), 2)"
    )
    return subprocess.run([sys.executable, "-c", code, directory, name, str(index)], capture_output=True, text=True)


def test_a_segment_is_private_and_its_space_reserved(directory):
    name = create_segment(4)
    status = (directory / name).stat()
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert status.st_blocks * 512 >= status.st_size > 8 * extension.SLOT_BYTES
    assert name.isascii() and len(name) <= 48 and name != create_segment(4)


def test_unlinking_twice_is_fine_and_members_go_on(directory):
    name = create_segment(1)
    memory = SharedMemory(name, 0, 1)
    unlink_segment(name)
    unlink_segment(name)
    assert not os.listdir(directory)
    assert memory.allgather(np.arange(3), wait()).tolist() == [[0, 1, 2]]


def test_a_missing_directory(directory):
    directory.rmdir()
    with pytest.raises(FileNotFoundError):
        create_segment(2)


def test_a_full_directory_leaves_nothing_behind(directory, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", no_space)
    with pytest.raises(OSError, match=r"cannot reserve \d+ bytes.*No space"):
        create_segment(2)
    assert not os.listdir(directory) and not descriptors_into(directory)


def test_a_platform_that_cannot_reserve_space(monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate")
    with pytest.raises(OSError, match="platform lacks"):
        create_segment(2)


@pytest.mark.parametrize("name", ["", "other", "../syncbn-" + "0" * 32, "syncbn-" + "0" * 32 + "\n"])
def test_foreign_names_are_refused(name):
    with pytest.raises(OSError, match="not the name"):
        SharedMemory(name, 0, 2)
    with pytest.raises(OSError, match="not the name"):
        unlink_segment(name)


def test_attaching_checks_the_file(directory, monkeypatch):
    name, link = create_segment(2), "syncbn-" + "0" * 32
    with pytest.raises(FileNotFoundError):
        SharedMemory(link, 0, 2)
    (directory / link).symlink_to(name)
    with pytest.raises(OSError):
        SharedMemory(link, 0, 2)
    with pytest.raises(OSError, match="3 members need"):
        SharedMemory(name, 0, 3)
    for index, size in [(2, 2), (-1, 2), (0, 0), (0, 2**40)]:
        with pytest.raises(ValueError):
            SharedMemory(name, index, size)
    (directory / name).chmod(0o660)
    with pytest.raises(PermissionError, match="private"):
        SharedMemory(name, 0, 2)
    (directory / name).chmod(0o600)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="private"):
        SharedMemory(name, 0, 2)
    assert not descriptors_into(directory)


def test_an_index_and_a_process_join_once(directory):
    name = create_segment(2)
    memory = SharedMemory(name, 0, 2)
    with pytest.raises(OSError, match="only one member"):
        SharedMemory(name, 1, 2)
    assert os.strerror(errno.EBUSY) in attach_elsewhere(directory, name, 0).stderr
    memory.close()
    assert os.strerror(errno.EBUSY) in attach_elsewhere(directory, name, 0).stderr


def test_a_member_that_is_yet_to_attach_is_late_and_not_lost():
    with pytest.raises(SyncError, match="has waited"):
        SharedMemory(create_segment(2), 0, 2).allgather(np.zeros(1), wait(timeout=0))


def test_closing_and_collection_release_the_descriptor(directory):
    closed, collected = SharedMemory(create_segment(1), 0, 1), SharedMemory(create_segment(1), 0, 1)
    assert len(descriptors_into(directory)) == 2
    closed.close()
    closed.close()
    del collected
    assert not descriptors_into(directory)
    with pytest.raises(SyncError, match="closed"):
        closed.allgather(np.zeros(1), wait())


def test_bad_arrays_are_refused_and_the_member_goes_on():
    memory = SharedMemory(create_segment(1), 0, 1)
    for vector in [np.zeros((2, 2)), np.zeros(()), np.zeros(4)[::2], np.array([None])]:
        with pytest.raises(ValueError):
            memory.allgather(vector, wait())
    with pytest.raises(ValueError, match="out has 8 bytes"):
        extension.allgather(memory.member, np.zeros(2), np.zeros(1), wait())
    assert memory.allgather(np.ones(1), wait()).tolist() == [[1]]


def test_a_length_in_the_segment_is_not_trusted(directory):
    """The test plays member 1: it copies what member 0 posted, with an absurd length."""
    name = create_segment(2)

    class Impostor:
        def check(self, missing):
            with open(directory / name, "r+b") as file:
                mailbox = file.read(extension.segment_bytes(1))
                file.write(mailbox.replace(struct.pack("Q", 777), struct.pack("Q", 2**64 - 1)))

    with pytest.raises(UnequalSizes) as caught:
        SharedMemory(name, 0, 2).allgather(np.ones(777, np.uint8), Impostor())
    assert caught.value.sizes == [777, 2**64 - 1]
    assert caught.value.heads == [b"\1" * 512] * 2
