"""Damaging, predicting and scoring: the one way in which every call measures a model."""
