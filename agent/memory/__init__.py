"""Keep what each user has said, apart from the journals, so that forgetting can rewrite it."""
