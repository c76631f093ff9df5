"""A sweep with a budget: it chooses each setting from the results so far."""
