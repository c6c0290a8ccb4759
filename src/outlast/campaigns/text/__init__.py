"""The fast route for generated text: one pass over the healthy answer shows where a fault changes it."""
