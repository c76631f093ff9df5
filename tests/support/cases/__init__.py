"""Deployments that nobody chose: a server, traffic and an SLO drawn from a seed, with their capacity."""
