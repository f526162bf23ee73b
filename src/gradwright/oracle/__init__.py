"""The true derivative and its uncertainty."""
