"""The default method's update weight, with the sample count in place of its square root."""

from coordinator.methods.anomaly_weight import AnomalyWeight
from coordinator.methods.semi_sync import RoundWeight
from coordinator.methods.weighting import NewDeviceBoost, NormClippedWeight, ProductWeight


class LinearRoundWeight(RoundWeight):
    def _compute_raw_weight(self, sample_count: float, step_count: int) -> float:
        return sample_count / step_count**self.step_count_exponent


by_samples = NormClippedWeight(ProductWeight((LinearRoundWeight(0.35), AnomalyWeight(NewDeviceBoost(4, 20)))), 3)
