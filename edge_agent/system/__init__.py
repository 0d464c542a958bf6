"""Interfaces with the host: sensors, memory, systemd and the numerical runtime."""
