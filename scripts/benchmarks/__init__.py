"""The suites that `scripts/benchmark` runs. docs/benchmarks.md describes each one and shows its results."""
