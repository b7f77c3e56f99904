"""Call language models: choose a provider, speak its wire format, retry, and count the cost."""
