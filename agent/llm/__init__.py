"""Models: which one, how to speak to it, and what to do when it does not answer."""
