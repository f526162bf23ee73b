"""A callable with its example, and the one way to run it."""
