"""Five steps for a coding agent that is not ours: profile, next, skills, submit and export."""
