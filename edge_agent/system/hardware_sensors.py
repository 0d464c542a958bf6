"""Reads the board's model, temperature and power supply status from sysfs."""

import contextlib
import os
import platform
from pathlib import Path

from fleet_protocol.messages import TEMPERATURE_RANGE_C

_HYSTERESIS_C = 5
"""After overheating, a board must cool by this much, or it would complete only one step per job."""
_PI_THROTTLE_TEMPERATURE_C = 80


class HardwareSensors:
    def __init__(self, max_temperature_c: float = _PI_THROTTLE_TEMPERATURE_C, sysfs_root: Path = Path("/sys")) -> None:
        self.board_model = read_board_model(sysfs_root)
        self._max_temperature_c = max_temperature_c
        self._is_hot = False
        # Boards name their processor's zone cpu-thermal or CPU-therm. A PC's zones have other names and are ignored.
        zones = sysfs_root.glob("class/thermal/thermal_zone*")
        self._temperature_paths = [
            zone / "temp" for zone in zones if _read_text(zone / "type").lower().startswith("cpu")
        ]
        monitors = sysfs_root.glob("class/hwmon/hwmon*")
        self._voltage_alarm_paths = [
            monitor / "in0_lcrit_alarm" for monitor in monitors if _read_text(monitor / "name") == "rpi_volt"
        ]
        # Fans are cooling devices too, but do not throttle.
        cooling_devices = sysfs_root.glob("class/thermal/cooling_device*")
        self._throttle_state_paths = [
            device / "cur_state"
            for device in cooling_devices
            if any(keyword in _read_text(device / "type") for keyword in ("cpufreq", "throttle-alert"))
        ]

    def read_temperature_c(self) -> float | None:
        """Return the highest valid CPU temperature, or None. A Jetson's disabled sensor reads -256 C."""
        min_c, max_c = TEMPERATURE_RANGE_C
        readings = (_read_integer(path) for path in self._temperature_paths)
        temperatures_c = (reading / 1000 for reading in readings if reading is not None)
        return max((value for value in temperatures_c if min_c <= value <= max_c), default=None)

    def has_undervoltage(self) -> bool:
        return any(_read_integer(path) for path in self._voltage_alarm_paths)

    def is_throttled(self) -> bool:
        # A Pi's firmware throttles without notifying Linux, and querying it needs a device file that a hardened
        # service cannot open. Throttling is therefore inferred from its two causes: heat and undervoltage.
        is_pi_hot = (
            self.board_model.startswith("Raspberry Pi")
            and (self.read_temperature_c() or 0) >= _PI_THROTTLE_TEMPERATURE_C
        )
        return is_pi_hot or self.has_undervoltage() or any(_read_integer(path) for path in self._throttle_state_paths)

    def get_stop_reason(self) -> str | None:
        temperature_c = self.read_temperature_c() or 0.0
        threshold_c = self._max_temperature_c - _HYSTERESIS_C if self._is_hot else self._max_temperature_c
        self._is_hot = temperature_c >= threshold_c
        if self._is_hot:
            return f"it is too hot, at {temperature_c:.0f} C"
        return "its supply voltage is too low" if self.has_undervoltage() else None


def read_board_model(sysfs_root: Path) -> str:
    """Return the model name from the device tree of an Arm board, or from the DMI tables of a PC."""
    return (
        _read_text(sysfs_root / "firmware/devicetree/base/model")
        or _read_text(sysfs_root / "class/dmi/id/product_name")
        or platform.machine()
    )


def _read_integer(path: Path) -> int | None:
    try:
        return int(_read_text(path))
    except ValueError:
        return None


def _read_text(path: Path) -> str:
    # A suspended sensor fails to read, which does not indicate a problem. Some return EAGAIN, which a buffered read
    # would treat as no data yet.
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        return os.read(file.fileno(), 256).decode(errors="replace").strip("\0 \n")
    return ""
