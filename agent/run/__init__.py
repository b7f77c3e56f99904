"""The run itself: from options to a stop, one recorded step at a time."""
