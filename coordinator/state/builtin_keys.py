"""The keys under which the built-in parts of a recipe store their state.

Built-in state is separate from `run.notes`, `run.memory` and `device.notes`, which only a user's parts write. Each
built-in part reserves its keys when its module is imported, so a collision between two parts fails at import.
The keys are stored in checkpoints: changing one needs a step in `coordinator.methods.state_migration`.
"""


class KeyRegistry:
    """The reserved keys of one mapping. A key that ends with `/` or `_` reserves every key that starts with it."""

    def __init__(self) -> None:
        self._keys: list[str] = []

    def reserve(self, key: str) -> str:
        """Return `key`. Raise `ValueError` if it overlaps a key that is already reserved."""
        for reserved_key in self._keys:
            if _matches(key, reserved_key) or _matches(reserved_key, key):
                raise ValueError(f"state key {key!r} overlaps the reserved key {reserved_key!r}")
        self._keys.append(key)
        return key

    def __contains__(self, key: str) -> bool:
        return any(_matches(key, reserved_key) for reserved_key in self._keys)


def _matches(key: str, reserved_key: str) -> bool:
    return key.startswith(reserved_key) if reserved_key.endswith(("/", "_")) else key == reserved_key


RUN_NOTE_KEYS = KeyRegistry()
"""The keys of `run.builtin_notes`."""
ARRAY_KEYS = KeyRegistry()
"""The keys of `run.builtin_arrays`."""
TABLE_KEYS = KeyRegistry()
"""The keys of `run.tables`."""
DEVICE_NOTE_KEYS = KeyRegistry()
"""The keys of `device.builtin_notes`."""

# Each of these is written by one package and read by another.
DELTA_SUM_KEY = ARRAY_KEYS.reserve("sum")
"""The weighted sum of the buffered deltas."""
STATISTICS_SUM_KEY = ARRAY_KEYS.reserve("statistics")
"""The weighted sum of the buffered updates' normalization statistics."""
REJOIN_ROUND_KEY = RUN_NOTE_KEYS.reserve("returned_at")
"""The round in which an excluded device last rejoined."""
AGE_AT_RESTART_KEY = RUN_NOTE_KEYS.reserve("age_at_restart")
"""The age of the learning-rate schedule, in rounds, when it last restarted."""
MISSED_ROUNDS_KEY = DEVICE_NOTE_KEYS.reserve("missed_rounds")
"""The number of rounds that a boosted device missed before it joined."""
ANOMALY_REASON_KEY = DEVICE_NOTE_KEYS.reserve("distrust")
"""The reason why the device's last update was discounted."""
GROUP_ID_KEY = DEVICE_NOTE_KEYS.reserve("group")
"""The index of the device's group under the method `specialists`."""
