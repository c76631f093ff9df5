"""Records as arrays of numbers, with exact percentiles in bounded memory."""
