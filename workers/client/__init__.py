"""The load client: it paces its share of the plan and turns each request into a record."""
