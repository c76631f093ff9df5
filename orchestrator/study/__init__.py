"""Many runs to one answer: sweeps and searches."""
