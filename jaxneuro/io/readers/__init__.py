"""Readers. Each extracts what its format states, and `validation.validated` checks it."""
