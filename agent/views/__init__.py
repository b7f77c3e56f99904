"""Views show an agent to a person. They only read its records, so they work while it runs."""
