"""From a scenario to its plan: which requests are due when, and what they say."""
