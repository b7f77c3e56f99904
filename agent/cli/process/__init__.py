"""The process itself: its signals, its standard streams and its exit."""
