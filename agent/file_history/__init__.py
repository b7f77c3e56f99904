"""Snapshots of the workspace: taking and storing them, comparing them, and putting files back."""
