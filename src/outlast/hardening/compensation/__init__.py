"""Choosing what to write into a chip whose faults are known."""
