"""The programs of the measured processes. Each is started by its path, because Flower's environment has no Covey."""
