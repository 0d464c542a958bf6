"""Methods that learn which devices to select."""
