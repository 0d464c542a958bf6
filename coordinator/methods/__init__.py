"""Federated learning methods. Each is a named `Preset` that builds a `Recipe` for the shared training loop."""
