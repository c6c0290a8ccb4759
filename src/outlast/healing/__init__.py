"""Repairs that keep a model working while it serves."""
