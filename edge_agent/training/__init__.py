"""Runs training jobs and encodes their updates."""
