"""Suites that measure one command, reader, codec or training step at a time."""
