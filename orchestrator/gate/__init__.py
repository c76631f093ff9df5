"""Holds a result against earlier ones, and says whether it is a regression."""
