"""The floor study: transformers and our engines, beside the time that a step's bytes must take."""
