"""Many runs to one answer: sweeps, searches, comparisons and histories."""
