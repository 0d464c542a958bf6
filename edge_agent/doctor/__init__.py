"""Implements the diagnostic checks of `covey-agent doctor`."""
