"""Computes predictions with the served model."""
