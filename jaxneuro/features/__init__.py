"""From signals and events to a GLM's inputs: bases, terms and designs."""
