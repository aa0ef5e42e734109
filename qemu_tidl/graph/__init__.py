"""The one IR: ops with their shape rules, layers, and the passes that merge them."""
