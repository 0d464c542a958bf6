"""Names the data that a device discloses only with its owner's consent, which `--share NAME` gives.

A job that returns a vector with one of these names also requires that consent.
"""

from collections.abc import Collection, Iterable

CLASS_SCORES = "class-scores"
FEATURE_MOMENTS = "feature-sums"
CLASS_COUNTS = "class-counts"
LAYER_INPUTS = "layer-inputs"
PUBLIC_OUTPUTS = "public-outputs"

DISCLOSURE_DESCRIPTIONS = {
    CLASS_SCORES: "how it scores on each class",
    FEATURE_MOMENTS: "the mean and deviation of each feature",
    CLASS_COUNTS: "how many samples of each class it holds",
    LAYER_INPUTS: "the covariance of each layer's inputs, its raw features among them",
    PUBLIC_OUTPUTS: "its own model's outputs on the public set",
}
DISCLOSURE_NAMES = tuple(DISCLOSURE_DESCRIPTIONS)


def describe_missing_consent(requested_disclosures: Iterable[str], allowed_disclosures: Collection[str]) -> str | None:
    """Return a reason that lists the missing `--share` flags, or `None` if every requested disclosure is allowed."""
    missing = [
        name for name in requested_disclosures if name in DISCLOSURE_DESCRIPTIONS and name not in allowed_disclosures
    ]
    flags = " ".join(f"--share {name}" for name in missing)
    return f"the method needs {flags}" if missing else None
