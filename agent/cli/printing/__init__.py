"""Output and prompts that several actions share."""
