"""Saved fits: named arrays and a JSON header in one zip archive, with nothing pickled."""
