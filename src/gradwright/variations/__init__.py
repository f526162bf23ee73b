"""Other cases made from a case. They judge nothing."""
