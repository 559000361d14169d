"""The search over schedules, and what it leaves in the store."""
