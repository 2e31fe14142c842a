"""Host memory that has been registered with the driver.

A device sees it at another address, so a launch that is given the host's fails. Forked children do not inherit it.
"""

import ctypes
import mmap

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mremap.restype = _libc.mmap.restype = ctypes.c_void_p
_MAY_MOVE, _FIXED = 1, 0x10

aliases = {}  # by the host's address: the device's, and the length


def _span(address, length):
    return ctypes.c_void_p(address), ctypes.c_size_t(length)


def register(address, length):
    """False for memory that is not a shared mapping, or not whole pages."""
    alias = _libc.mremap(*_span(address, 0), ctypes.c_size_t(length), _MAY_MOVE)
    if length % mmap.PAGESIZE or alias == ctypes.c_void_p(-1).value:
        return False
    aliases[address] = alias, length
    for start in (address, alias):
        _libc.madvise(*_span(start, length), mmap.MADV_DONTFORK)
    return True


def unregister(address):
    """The device's addresses stay taken, so that a later use of them is caught."""
    _libc.mmap(*_span(*aliases.pop(address)), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _FIXED, -1, ctypes.c_long(0))


def holds(address):
    return any(alias <= address < alias + length for alias, length in list(aliases.values()))
