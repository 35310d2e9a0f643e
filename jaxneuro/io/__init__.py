"""Readers of recordings, and saved fits."""
