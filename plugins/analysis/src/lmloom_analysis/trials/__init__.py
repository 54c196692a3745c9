"""A fair test of whether an idea is better: tuned rates, equal FLOPs, paired seeds, three sizes."""
