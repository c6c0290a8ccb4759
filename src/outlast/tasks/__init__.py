"""What a model's outputs mean: how to get them, score them, compare them and train on them."""
