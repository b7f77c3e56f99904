"""Run commands that outlive the runner, here or under a batch scheduler."""
