"""What is due when: the datasets, the arrivals, and each client's share of them."""
