"""Reads the kernel's counters of a process's CPU time and TCP traffic, which adds no overhead to that process."""

import contextlib
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

# The constants and layouts of netlink(7) and sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST_AND_DUMP = 0x301
_INET_DIAG_INFO = 2
_TCPF_ESTABLISHED = 1 << 1
_MESSAGE_HEADER = struct.Struct("=IHHII")
_DIAG_REQUEST = struct.Struct("=BBBxI48x")
_DIAG_MESSAGE_INODE = struct.Struct("=68xI")
_ATTRIBUTE_HEADER = struct.Struct("=HH")
_TCP_INFO_BYTES_ACKED_AND_RECEIVED = struct.Struct("=120xQQ")


def read_cpu_s(pids: Iterable[int]) -> float:
    # The clock ID is what clock_getcpuclockid(3) returns. /proc counts in 10 ms ticks, too coarse for an idle agent.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def read_cpu_s_with_exited_children(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return read_cpu_s([pid]) + times.children_user + times.children_system


class TrafficCounter:
    """Counts the TCP payload that the processes `pids` have sent and received since they started."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._pids = list(pids)
        self._is_tracked_by_inode: dict[int, bool] = {}
        self._bytes_by_inode: dict[int, int] = {}

    def read_total_bytes(self) -> int:
        """Return the total. A closed connection contributes the count that was last read from it."""
        byte_counts = dict(_list_connections())
        if new_inodes := byte_counts.keys() - self._is_tracked_by_inode.keys():
            open_files = {name for pid in self._pids for name in _list_open_files(pid)}
            self._is_tracked_by_inode |= {inode: f"socket:[{inode}]" in open_files for inode in new_inodes}
        self._bytes_by_inode |= {
            inode: byte_count for inode, byte_count in byte_counts.items() if self._is_tracked_by_inode[inode]
        }
        return sum(self._bytes_by_inode.values())


def _list_open_files(pid: int) -> Iterator[str]:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield str(descriptor.readlink())


def _list_connections() -> Iterator[tuple[int, int]]:
    """Yield each established connection's inode and byte count. gRPC reaches IPv4 addresses from IPv6 sockets."""
    extensions = 1 << (_INET_DIAG_INFO - 1)
    for family in (socket.AF_INET, socket.AF_INET6):
        for message in _query_sock_diag(_DIAG_REQUEST.pack(family, socket.IPPROTO_TCP, extensions, _TCPF_ESTABLISHED)):
            (inode,) = _DIAG_MESSAGE_INODE.unpack_from(message)
            offset = _DIAG_MESSAGE_INODE.size
            while offset < len(message):
                length, attribute_type = _ATTRIBUTE_HEADER.unpack_from(message, offset)
                if attribute_type == _INET_DIAG_INFO:
                    counts = _TCP_INFO_BYTES_ACKED_AND_RECEIVED.unpack_from(message, offset + _ATTRIBUTE_HEADER.size)
                    yield inode, sum(counts)
                offset += (length + 3) & ~3


def _query_sock_diag(request: bytes) -> Iterator[bytes]:
    request_length = _MESSAGE_HEADER.size + len(request)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(
            _MESSAGE_HEADER.pack(request_length, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST_AND_DUMP, 0, 0) + request
        )
        while messages := netlink.recv(65_536):
            while messages:
                length, message_type, *_ = _MESSAGE_HEADER.unpack_from(messages)
                if message_type != _SOCK_DIAG_BY_FAMILY:
                    return
                yield messages[_MESSAGE_HEADER.size : length]
                messages = messages[length:]
