"""Real ranks, the one-process oracle, and the strict transport."""
