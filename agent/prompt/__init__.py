"""The text that a model is sent, made from state with no I/O."""
