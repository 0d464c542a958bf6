"""A project's `.covey/` directory: its runs, their resume checks and the export cache."""
