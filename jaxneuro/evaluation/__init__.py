"""Scores, splits and cross-validation."""
