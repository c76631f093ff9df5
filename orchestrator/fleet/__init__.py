"""Starts the clients, supplies them with the plan, and collects their records."""
