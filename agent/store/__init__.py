"""Keep an agent on disk, as its journal, checkpoints, lease and inbox."""
