"""Builds and verifies the ONNX graphs of an export."""
