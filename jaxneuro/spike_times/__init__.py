"""Spike times on the host: one validation for every source, and exact binning."""
