"""What each user has said. It is kept apart from journals, so that forgetting can rewrite it."""
