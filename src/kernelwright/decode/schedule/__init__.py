"""A decode step as tasks in queues, and the proof that they can run together."""
