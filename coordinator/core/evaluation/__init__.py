"""Evaluation scheduling, metric aggregation, stop rules and model deployment."""
