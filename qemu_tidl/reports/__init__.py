"""Records to terminal text, JSON and HTML."""
