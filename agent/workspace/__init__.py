"""Say what an agent may touch in its workspace, and keep the history of the files there."""
