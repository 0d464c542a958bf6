"""Loads pretrained weights into a model, and freezes its layers."""
