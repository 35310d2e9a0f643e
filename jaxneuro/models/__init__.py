"""The model protocol, and the models that follow it."""
