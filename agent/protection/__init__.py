"""The files that the agent may not change, or not in silence: finding them, and hashing them."""
