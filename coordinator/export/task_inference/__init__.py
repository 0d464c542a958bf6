"""Infers the learning task from the model and the sample data."""
