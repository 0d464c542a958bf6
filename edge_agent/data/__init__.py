"""Loads the device's dataset, prepares it for training and detects changes to it."""
