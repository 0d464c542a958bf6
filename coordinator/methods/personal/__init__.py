"""Methods that give each device a personalised model."""
