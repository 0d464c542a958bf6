"""Checks that an emulated fleet has enough devices to fill a private method's update buffer.

A real coordinator would wait for more devices instead.
"""

import math

from coordinator.state.summary import RunSummary
from covey.fleet.cast import Cast
from covey.fleet.sample_count_checks import find_devices_with_insufficient_samples
from fleet_protocol.errors import CoveyError
from fleet_protocol.masking import MIN_BUFFER_SIZE


def check_private_buffer_can_fill(fleet: Cast, summary: RunSummary | None = None) -> None:
    """Raise `CoveyError` if too few devices remain. `summary` is None before the run starts."""
    if summary and (not summary.waiting or fleet.settings.stop.seconds):
        return
    buffering = fleet.settings.build_recipe().buffering
    if buffering is None:
        return
    buffer_size = buffering.size or MIN_BUFFER_SIZE
    elapsed_s = summary.seconds if summary else -math.inf
    undersized_names = find_devices_with_insufficient_samples(summary) if summary else set()
    remaining_count = sum(
        elapsed_s < (device.conditions.leaves_at or math.inf)
        for device in fleet.devices
        if device.has_phases or device.name not in undersized_names
    )
    if remaining_count < buffer_size:
        can_shrink = buffer_size > MIN_BUFFER_SIZE
        raise CoveyError(
            f"The method {fleet.settings.method.name} needs updates from {buffer_size} different devices, and this "
            f"fleet has {remaining_count}{' left' if summary else ''}.",
            hint="Use more devices, or lower [method] buffer_size." if can_shrink else "Use more devices.",
        )
