"""Whether a design meets a requirement under upsets."""
