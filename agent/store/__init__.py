"""An agent on disk: its journal, checkpoints, lease and inbox."""
