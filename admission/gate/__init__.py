"""A body to a verdict, and nothing else."""
