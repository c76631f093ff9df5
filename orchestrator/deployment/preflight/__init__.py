"""The checks before any engine starts. A model takes minutes to load, and these take seconds.

A problem is something that would make the start fail. Where we cannot tell, we say so and go on.
"""
