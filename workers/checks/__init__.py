"""Whether an answer is right: it fits what its request asked for, and passes the user's own test."""
