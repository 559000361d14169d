"""The language model that is trained: its tokens, its probabilities and its samples."""
