"""Models the fleet that `[fleet]` configures: its devices, links and failures. Simulation and emulation share this."""
