"""The core: the coordinator's state machine, which maps events to actions and performs no I/O."""
