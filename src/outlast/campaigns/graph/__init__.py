"""The graph route: recording a model's operators, and rerunning only what a fault changes."""
