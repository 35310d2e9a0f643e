"""Priors over discrete states."""
