"""Suites that run simulated fleets in virtual time."""
