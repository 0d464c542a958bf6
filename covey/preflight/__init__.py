"""Implements `covey check`. This module imports nothing, so the profiled process uses no more memory than an agent."""
