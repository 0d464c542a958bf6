"""Methods that reduce client drift."""
