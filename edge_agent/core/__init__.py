"""Implements the agent's state machine, which performs no I/O."""
