"""Bound the bytes that paho has queued but not yet written on one connection, because paho sets no limit."""

from collections import Counter, deque

import paho.mqtt.client as mqtt

_MAX_UNSENT_BYTES = 128 * 2**20
_MAX_UNSENT_BYTES_PER_TOPIC = 16 * 2**20


class PublishBacklog:
    def __init__(self) -> None:
        self._messages: deque[tuple[mqtt.MQTTMessageInfo, str, int]] = deque()
        self._total_bytes = 0
        self._bytes_by_topic = Counter[str]()

    def add_message(self, message: mqtt.MQTTMessageInfo, topic: str, size_bytes: int) -> None:
        self._messages.append((message, topic, size_bytes))
        self._add_bytes(topic, size_bytes)

    def is_full(self, topic: str) -> bool:
        while self._messages and self._messages[0][0].is_published():
            _, published_topic, size_bytes = self._messages.popleft()
            self._add_bytes(published_topic, -size_bytes)
        return self._total_bytes > _MAX_UNSENT_BYTES or self._bytes_by_topic[topic] > _MAX_UNSENT_BYTES_PER_TOPIC

    def _add_bytes(self, topic: str, size_bytes: int) -> None:
        self._total_bytes += size_bytes
        self._bytes_by_topic[topic] += size_bytes
