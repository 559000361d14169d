"""Problem files, verification and worker processes."""
