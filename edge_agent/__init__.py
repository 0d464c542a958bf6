"""Implements the device agent, which downloads a job, trains on local data and uploads the update."""
