"""An allgather between the processes of one node, through shared memory. It needs no framework.

The members agree through their runtime: member 0 calls `create_segment`, all attach with `SharedMemory` and report,
and member 0 calls `unlink_segment`. From then on the segment has no name, and goes with the last process.
"""

from .segment import create_segment, unlink_segment
from .shared_memory import SharedMemory

__all__ = ["SharedMemory", "create_segment", "unlink_segment"]
