"""Figures. They are built without pyplot, so the user's backend is never chosen or changed."""
