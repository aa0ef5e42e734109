"""What only TIDL 1.x has: a stand-in for its import tool, and probes for a board."""
