"""A real training step, judged one operator at a time. Each starts from its own real inputs, so errors cannot pile up."""
