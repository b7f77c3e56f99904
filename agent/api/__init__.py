"""The library's entry point: `Agent`, `Outcome`, and the checking of options."""
