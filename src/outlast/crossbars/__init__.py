"""Models as an analog chip holds them."""
