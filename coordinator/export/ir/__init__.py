"""Defines the intermediate representation: traced programs, graph values and the graph builder."""
