"""Methods that reduce catastrophic forgetting when the devices' data changes."""
