"""Spike times, binned trials and file readers."""
