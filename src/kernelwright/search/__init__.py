"""The one tuner: it proposes candidates for a region, and has workers compile and time them."""
