"""Ways to maximise an objective. None knows any particular model."""
