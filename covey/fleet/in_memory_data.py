"""Holds a device's samples in memory, so that they need no file."""

from dataclasses import dataclass

from model_runtime.data import Samples


@dataclass(frozen=True)
class InMemoryDeviceData:
    samples: Samples

    def __len__(self) -> int:
        return len(self.samples)

    def load_samples(self) -> Samples:
        return self.samples
