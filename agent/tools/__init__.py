"""What a model can do: built-in tools, the user's own, and commands."""
