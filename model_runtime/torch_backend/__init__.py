"""Loads, verifies and trains the user's model in torch. No other part of `model_runtime` imports torch."""
