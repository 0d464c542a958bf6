"""Checks that a model can be exported, and that its graphs match torch."""
