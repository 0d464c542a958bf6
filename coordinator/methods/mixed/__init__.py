"""Methods that train a different architecture on each class of board."""
