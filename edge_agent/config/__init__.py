"""Defines the agent's options, without importing a numerical library."""
