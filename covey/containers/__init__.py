"""Runs an emulated fleet in containers, with Compose or Kubernetes."""
