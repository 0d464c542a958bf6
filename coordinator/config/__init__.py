"""The schema of `covey.toml`, with each setting's default and bounds."""
