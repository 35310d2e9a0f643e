"""`Trials`, and what builds, checks and cuts them."""
