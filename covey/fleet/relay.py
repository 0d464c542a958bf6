"""Emulates a device's link with a TCP relay to the broker that limits the rate, adds latency and injects outages."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from coordinator.config.fleet_settings import DeviceConditions

_SEGMENT_DURATION_S = 0.02
"""Bytes are forwarded in segments that take about this long at the link's rate."""
_MAX_SEGMENTS_IN_FLIGHT = 512

type _SegmentQueue = asyncio.Queue[tuple[float, bytes]]
"""Each item is a segment's arrival time and its content. Empty content marks the end of the stream."""


class LinkRelay:
    def __init__(self, conditions: DeviceConditions, broker_address: tuple[str, int]) -> None:
        self._broker_address = broker_address
        self._latency_s = conditions.latency_ms / 1000
        self._bytes_per_s = conditions.rate_mbit * 125_000 if conditions.rate_mbit else None
        self._writers: set[asyncio.StreamWriter] = set()
        self._is_down = False
        self.transferred_bytes: Counter[str] = Counter()
        """The number of delivered bytes by direction, `up` or `down`."""

    async def start_server(self, host: str, port: int = 0) -> asyncio.Server:
        return await asyncio.start_server(self._relay_connection, host, port)

    async def set_link_down(self, is_down: bool) -> None:
        """If `is_down`, abort the connections, dropping data in flight, and close new ones until the link is up."""
        self._is_down = is_down
        for writer in self._writers if is_down else ():
            writer.transport.abort()

    async def _relay_connection(self, device_reader: asyncio.StreamReader, device_writer: asyncio.StreamWriter) -> None:
        writers = {device_writer}
        tasks: list[asyncio.Task[None]] = []
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                if self._is_down:
                    return
                broker_reader, broker_writer = await asyncio.open_connection(*self._broker_address)
                writers.add(broker_writer)
                if self._is_down:
                    return
                self._writers |= writers
                uplink: _SegmentQueue = asyncio.Queue(_MAX_SEGMENTS_IN_FLIGHT)
                downlink: _SegmentQueue = asyncio.Queue(_MAX_SEGMENTS_IN_FLIGHT)
                write_tasks = [
                    asyncio.create_task(self._write_segments(uplink, broker_writer, "up")),
                    asyncio.create_task(self._write_segments(downlink, device_writer, "down")),
                ]
                tasks = [
                    asyncio.create_task(self._read_segments(device_reader, uplink)),
                    asyncio.create_task(self._read_segments(broker_reader, downlink)),
                    *write_tasks,
                ]
                await asyncio.wait(write_tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._writers -= writers
            for writer in writers:
                writer.close()

    async def _read_segments(self, reader: asyncio.StreamReader, in_flight: _SegmentQueue) -> None:
        segment_bytes = (
            max(64, min(65_536, int(self._bytes_per_s * _SEGMENT_DURATION_S))) if self._bytes_per_s else 65_536
        )
        sent_at = 0.0
        with contextlib.suppress(OSError):
            while segment := await reader.read(segment_bytes):
                transfer_s = len(segment) / self._bytes_per_s if self._bytes_per_s else 0
                sent_at = max(sent_at, time.monotonic()) + transfer_s
                await in_flight.put((sent_at + self._latency_s, segment))
                # Reading no faster than the link's rate applies backpressure to the sender, as a real link does.
                await asyncio.sleep(sent_at - _SEGMENT_DURATION_S - time.monotonic())
        await in_flight.put((0.0, b""))

    async def _write_segments(self, in_flight: _SegmentQueue, writer: asyncio.StreamWriter, direction: str) -> None:
        with contextlib.suppress(OSError):
            while True:
                arrives_at, segment = await in_flight.get()
                await asyncio.sleep(arrives_at - time.monotonic())
                if not segment or writer.is_closing():
                    return
                writer.write(segment)
                self.transferred_bytes[direction] += len(segment)
                await writer.drain()


class LinkRelayPool:
    """Runs relays, on loopback by default, on a dedicated thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relays")
        self._relays: dict[str, LinkRelay] = {}
        self._servers: list[asyncio.Server] = []

    def __enter__(self) -> LinkRelayPool:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._run_coroutine(self._close_connections())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def add_relay(
        self,
        device_name: str,
        conditions: DeviceConditions,
        broker_address: tuple[str, int],
        listen_address: tuple[str, int] = ("127.0.0.1", 0),
    ) -> int:
        """Start a relay for `device_name`, and return the port that the device must connect to."""
        self._relays[device_name] = LinkRelay(conditions, broker_address)
        self._servers.append(self._run_coroutine(self._relays[device_name].start_server(*listen_address)))
        return int(self._servers[-1].sockets[0].getsockname()[1])

    def set_link_down(self, device_name: str, is_down: bool) -> None:
        self._run_coroutine(self._relays[device_name].set_link_down(is_down))

    def get_transferred_bytes(self, device_name: str) -> Counter[str]:
        return self._relays[device_name].transferred_bytes

    def _run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _close_connections(self) -> None:
        for server in self._servers:
            server.close()
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in other_tasks:
            task.cancel()
        await asyncio.gather(*other_tasks, return_exceptions=True)
