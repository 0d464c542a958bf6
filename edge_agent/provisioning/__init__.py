"""Handles enrolment, credential renewal and agent upgrades."""
