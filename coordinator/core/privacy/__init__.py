"""Masking and differential privacy, on the coordinator's side."""
