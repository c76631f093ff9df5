"""What all parts share: the session, the record, and what a client is told."""
