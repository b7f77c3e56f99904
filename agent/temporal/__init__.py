"""The Temporal client, and the workflow that schedules one agent."""
