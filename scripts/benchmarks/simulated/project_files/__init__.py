"""Modules that suites copy into a project, where its settings name them."""
