"""Many runs at once: sweeps, the tables of their results, and their timing."""
