"""Real runs that diverge, and real runs that only look as if they might."""
