"""Device liveness and membership, job delivery and update reception."""
