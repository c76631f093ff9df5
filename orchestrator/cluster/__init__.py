"""Ray: joining or embedding a cluster, and placing clients and servers on it."""
