"""All that depends on what torch keeps private, or changes torch."""
