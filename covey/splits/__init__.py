"""Splits one dataset among emulated devices. The `skew_*` modules measure and present its heterogeneity."""

from covey.splits.distribution_shifts import DistributionShift
from covey.splits.sharding import Shard, ShardedDataset, split_dataset

__all__ = ["DistributionShift", "Shard", "ShardedDataset", "split_dataset"]
