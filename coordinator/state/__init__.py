"""The records of a run that are checkpointed or reported."""
