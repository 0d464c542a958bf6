"""Persists the agent's state, job checkpoints and served model."""
