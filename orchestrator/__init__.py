"""The driver: it plans a scenario, directs the clients, and reduces their records."""
