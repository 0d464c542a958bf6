"""Splits a device's samples according to the data configuration, and limits what is disclosed about them."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from edge_agent.config.options import DEFAULT_MIN_SAMPLES
from edge_agent.core.events import DatasetLoaded
from fleet_protocol.disclosures import CLASS_SCORES, FEATURE_MOMENTS, describe_missing_consent
from fleet_protocol.messages import DatasetStats, FeatureMoments, HeldOutScore
from fleet_protocol.reasons import Reason, describe_sample_shortage
from model_runtime.data import NO_LABELLED_SAMPLES_SUMMARY, DataError, Samples
from model_runtime.data_config import (
    DataConfig,
    TrainValidationSplit,
    compute_feature_statistics,
    encode_feature_moments,
)
from model_runtime.evaluator import GraphEvaluator
from model_runtime.event_stats import describe_classes_without_windows
from model_runtime.names import format_name_list
from model_runtime.readers.file_samples import SkipReason
from model_runtime.scaling import FeatureStatistics
from model_runtime.spec import DataSpec, Vector

MIN_SAMPLES_FOR_MOMENTS = 50
"""The mean of fewer samples would reveal too much about each of them."""
_MAX_SCALED_MEAN = 3.0
_MIN_SCALED_DEVIATION = 0.2
_MAX_SCALED_DEVIATION = 10.0
"""Beyond these limits, SGD on a small MLP lost 10 percentage points of accuracy or more on at least one table."""
_MAX_CHECKED_SAMPLES = 512
_CHECK_BATCH_SIZE = 16


@dataclass(frozen=True)
class PreparedDataset:
    status: DatasetLoaded
    split: TrainValidationSplit | None = None
    warnings: tuple[str, ...] = ()
    """Warnings for the device's log only, because they name labels. The coordinator receives only counts."""


def prepare_dataset(
    samples: Samples,
    data_config: DataConfig,
    data_config_tag: str | None,
    allowed_disclosures: Collection[str],
    era: int = 0,
    min_samples: int = DEFAULT_MIN_SAMPLES,
) -> PreparedDataset:
    """Split `samples`. A part with fewer than `min_samples` is not used for training, scores or feature moments."""
    if data_config.needs_feature_moments and data_config.data_spec:
        required_count = max(MIN_SAMPLES_FOR_MOMENTS, min_samples)
        if FEATURE_MOMENTS not in allowed_disclosures:
            moments = FeatureMoments()
        elif len(samples) < required_count:
            moments = FeatureMoments(required_sample_count=required_count)
        else:
            moments = encode_feature_moments(compute_feature_statistics(samples, data_config.data_spec))
        stats = DatasetStats(skipped=dict(samples.skipped), era=era)
        return PreparedDataset(DatasetLoaded(0, data_config_tag, stats, Reason.AWAITING_SCALING.value, moments))
    if reason := describe_missing_consent(data_config.disclosures, allowed_disclosures):
        status = DatasetLoaded(0, data_config_tag, DatasetStats(era=era), reason, is_consent_missing=True)
        return PreparedDataset(status)
    split = TrainValidationSplit.from_samples(samples, data_config)
    skipped = Counter(samples.skipped) + Counter({SkipReason.IGNORED_LABELS: split.unlabelled_count})
    warnings = []
    if samples.unknown_label_counts:
        labels = format_name_list(sorted(samples.unknown_label_counts))
        warnings.append(f"These labels are not in the project's [data] classes: {labels}.")
    has_classes = data_config.data_spec and data_config.data_spec.class_count
    if has_classes and (windowless := samples.find_classes_without_windows()):
        skipped[SkipReason.SHORT_EVENTS] = sum(stats.event_count for stats in windowless.values())
        warnings.append(describe_classes_without_windows(windowless, samples.source, data_config.layout))
    if len(split.training) < min_samples:
        reason = describe_sample_shortage(len(split.training), min_samples)
        if split.unlabelled_count and not len(split.training):
            reason = NO_LABELLED_SAMPLES_SUMMARY
        stats = DatasetStats(skipped=dict(skipped), era=era)
        return PreparedDataset(DatasetLoaded(0, data_config_tag, stats, reason), None, tuple(warnings))
    if split.held_out and len(split.held_out) < min_samples:
        # These samples stay excluded from training, because they will be used for scoring once there are enough.
        skipped[SkipReason.TOO_FEW_HELD_OUT] = len(split.held_out)
        split = replace(split, held_out=None)
    stats = DatasetStats(held_out=len(split.held_out or ()), skipped=dict(skipped), era=era)
    fits_scaling = None
    if data_config.scaling and data_config.data_spec:
        fits_scaling = is_trainable_range(_estimate_feature_statistics(split.training, data_config.data_spec))
    status = DatasetLoaded(len(split.training), data_config_tag, stats, fits_scaling=fits_scaling)
    return PreparedDataset(status, split, tuple(warnings))


def is_trainable_range(statistics: FeatureStatistics) -> bool:
    """Return whether scaled features with `statistics` are close enough to mean 0 and standard deviation 1.

    Large values make training diverge, so the upper limits apply to the root mean square over the features. Small
    values make it converge slowly, so the lower limit applies to the median of the features that are not constant.
    """
    mean_squares = np.square(statistics.mean)
    variances = statistics.variance
    if mean_squares.mean() > _MAX_SCALED_MEAN**2 or variances.mean() > _MAX_SCALED_DEVIATION**2:
        return False
    nonzero_variances = variances[variances > 0]
    return not nonzero_variances.size or bool(np.median(nonzero_variances) >= _MIN_SCALED_DEVIATION**2)


def _estimate_feature_statistics(samples: Samples, data_spec: DataSpec) -> FeatureStatistics:
    """Return statistics of a random subset of `samples`, since this runs whenever the device's data changes."""
    indices = np.random.default_rng(0).choice(len(samples), min(len(samples), _MAX_CHECKED_SAMPLES), replace=False)
    batches = np.array_split(indices, math.ceil(len(indices) / _CHECK_BATCH_SIZE))
    return FeatureStatistics.from_parts(
        FeatureStatistics.from_batch(samples.get_batch(batch_indices, data_spec)[0]) for batch_indices in batches
    )


def create_unavailable_dataset(error: DataError, data_config_tag: str | None, era: int) -> PreparedDataset:
    skipped = {SkipReason.UNKNOWN_LABELS: error.unknown_label_count} if error.unknown_label_count else {}
    return PreparedDataset(DatasetLoaded(0, data_config_tag, DatasetStats(skipped=skipped, era=era), error.summary))


def score_held_out(
    scorer: GraphEvaluator,
    version: int,
    weights: Vector,
    held_out_samples: Samples,
    allowed_disclosures: Collection[str],
) -> HeldOutScore:
    score = scorer.compute_metrics(weights, held_out_samples)
    recalls_and_counts = zip(score.recalls, score.class_counts, strict=True)
    class_scores = tuple((round((recall or 0) * count), count) for recall, count in recalls_and_counts)
    return HeldOutScore(
        version=version,
        samples=len(held_out_samples),
        loss=score.loss if math.isfinite(score.loss) else None,
        accuracy=score.accuracy,
        classes=class_scores if class_scores and CLASS_SCORES in allowed_disclosures else None,
        labelled_fraction=score.labelled_fraction if score.labelled_fraction < 1 else None,
    )
