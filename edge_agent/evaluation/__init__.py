"""Personalises model snapshots and scores them on held-out samples."""
