"""The `triton` backend. Each primitive is one to four launches, with no atomics and no wait for the device."""
