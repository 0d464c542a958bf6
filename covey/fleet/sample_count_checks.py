"""Detects emulated devices with fewer than `min_samples` samples. Like real ones, they neither train nor evaluate."""

import logging
from collections.abc import Sequence

from coordinator.config.settings import Settings
from coordinator.state.summary import RunSummary
from covey.fleet.emulated_device import EmulatedDevice
from fleet_protocol.errors import CoveyError
from fleet_protocol.reasons import Reason, decode_reason

logger = logging.getLogger("covey")

_MIN_SAMPLES_HINT = "Give each device more data, or lower [fleet] min_samples"
_SAFETY_FACTOR = 4
"""A device's data is not loaded for counting if it should hold out at least this many times its `min_samples`.

If nothing is held out, the data is not loaded if it has at least `min_samples` samples.
"""


def warn_about_insufficient_samples(devices: Sequence[EmulatedDevice], settings: Settings) -> None:
    held_out_fraction = settings.held_out_fraction
    idle_names = []
    unscored_names = []
    for device in devices:
        if len(device.data) * (held_out_fraction or _SAFETY_FACTOR) >= _SAFETY_FACTOR * device.min_samples:
            continue
        training, held_out = device.data.load_samples().split_held_out(held_out_fraction)
        if len(training) < device.min_samples:
            idle_names.append(device.name)
        elif held_out_fraction and len(held_out or ()) < device.min_samples:
            unscored_names.append(device.name)
    for names, consequence in ((idle_names, "train"), (unscored_names, "report a held-out score")):
        if names:
            listed_names = ", ".join(names if len(names) <= 3 else [*names[:3], "..."])
            message = "%d of %d devices have too few samples to %s (%s). %s."
            logger.warning(message, len(names), len(devices), consequence, listed_names, _MIN_SAMPLES_HINT)


def find_devices_with_insufficient_samples(summary: RunSummary) -> set[str]:
    """Return the names of the devices that report too few samples to train."""
    return {device.name for device in summary.devices if decode_reason(device.unavailable) is Reason.TOO_FEW_SAMPLES}


def check_sufficient_samples(devices: Sequence[EmulatedDevice], settings: Settings, summary: RunSummary) -> None:
    """Raise `CoveyError` if no device will ever train, or if the only stop rule needs a score that none will give."""
    if len(summary.devices) < len(devices) or any(device.has_phases for device in devices):
        return
    undersized_names = find_devices_with_insufficient_samples(summary)
    if len(undersized_names) == len(devices):
        device = summary.devices[0]
        raise CoveyError(
            f"No device can train. {device.name} reports: {device.unavailable}.", hint=f"{_MIN_SAMPLES_HINT}."
        )
    stop = settings.stop
    needs_score = not (settings.data.test or stop.seconds or stop.versions or stop.steps)
    training_devices = [device for device in summary.devices if device.name not in undersized_names]
    if needs_score and all(
        device.samples and device.stock and not device.stock.held_out for device in training_devices
    ):
        raise CoveyError(
            "No device holds out enough samples to report a score, so the run would not stop.",
            hint=f"{_MIN_SAMPLES_HINT}, or set [data] test.",
        )
