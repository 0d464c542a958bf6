"""Measures forgetting: the loss of recall on classes that the model had learned.

A run has no notion of tasks, so each class is treated as one task.
"""

from pydantic import Field

from fleet_protocol.data_model import DataModel

RECALL_WINDOW_SIZE = 3
MIN_REPORTED_FORGETTING = 0.05
"""Forgetting below this value is recorded but not displayed."""
_MIN_RECALL_DROP = 0.2
"""Smaller drops are ignored, because the recalls of similar classes fluctuate that much in normal training."""

Recalls = tuple[float | None, ...]


def should_report_forgetting(forgetting: float | None) -> bool:
    return (forgetting or 0.0) >= MIN_REPORTED_FORGETTING


class ForgettingTracker(DataModel):
    """Computes the mean drop from each class's peak recall, over successive served versions."""

    recent_recalls: tuple[Recalls, ...] = Field(default=(), alias="recent")
    peak_recalls: dict[int, float] = Field(default={}, alias="peaks")
    """The highest recall that each class has sustained through `RECALL_WINDOW_SIZE` evaluations."""

    def with_recalls(self, recalls: Recalls) -> ForgettingTracker:
        if not recalls:
            return self
        tracker = ForgettingTracker(
            recent_recalls=(*self.recent_recalls, recalls)[-RECALL_WINDOW_SIZE:], peak_recalls=self.peak_recalls
        )
        # The recalls of any guessing strategy sum to 1, so a class's peak is limited to the excess over that.
        excess_recall = min(sum(filter(None, row)) - 1 for row in tracker.recent_recalls)
        for class_index, window in tracker._get_recall_windows().items():
            tracker.peak_recalls[class_index] = max(
                tracker.peak_recalls.get(class_index, 0.0), round(min(excess_recall, *window), 4)
            )
        return tracker

    @property
    def forgetting(self) -> float | None:
        drops = [
            self.peak_recalls[class_index] - max(window) for class_index, window in self._get_recall_windows().items()
        ]
        return round(sum(drop for drop in drops if drop >= _MIN_RECALL_DROP) / len(drops), 4) if drops else None

    def _get_recall_windows(self) -> dict[int, list[float]]:
        """Return the recent recalls of each class that has one in every evaluation of the window."""
        windows = (
            [recall for recall in column if recall is not None] for column in zip(*self.recent_recalls, strict=False)
        )
        return {class_index: window for class_index, window in enumerate(windows) if len(window) == RECALL_WINDOW_SIZE}
