"""From a user's files to sessions."""
