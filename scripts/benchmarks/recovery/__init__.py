"""Suites that inject failures into real processes, and measure the cost of recovery."""
