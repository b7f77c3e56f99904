"""Language models: choosing a provider, wire formats, retries and prices."""
