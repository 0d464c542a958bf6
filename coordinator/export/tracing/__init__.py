"""Traces the ATen operators that a model calls."""
