"""Each operator's arguments, its definition and its derivative, for every backend."""
