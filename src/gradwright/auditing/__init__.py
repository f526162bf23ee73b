"""A training step, judged operator by operator. Each starts from its own real inputs, so errors cannot pile up."""
