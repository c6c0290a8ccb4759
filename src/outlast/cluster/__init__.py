"""Several networks under a judge."""
