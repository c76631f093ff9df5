"""Ray: joining or embedding a cluster, and placing actors on it."""
