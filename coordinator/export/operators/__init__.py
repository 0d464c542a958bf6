"""Translates ATen operators to ONNX nodes."""
